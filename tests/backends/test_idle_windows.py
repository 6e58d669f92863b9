"""On one device, windows of nothing but padding are skipped."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from rnnkit.backends.xla import tuning
from tests.support import conformance
from tests.support.helpers import assert_close, normal, random_params, score

XS = normal(0, 16, 67, 3)  # Cut into eight windows: seven of 9 steps, and one that runs the last 4.
MASK = (normal(1, 16, 67) > -1) & np.isin(np.arange(67) // 9, [0, 4])


@pytest.fixture(autouse=True, params=[np.inf, 0], ids=["in turn", "overlapped"])
def _one_device(monkeypatch, request):
    monkeypatch.setattr(tuning, "_WORTH_A_THREAD", request.param)
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    monkeypatch.setattr(tuning, "_UNTAPED_ELEMENTS", 0)
    jax.clear_caches()


@pytest.mark.parametrize("reset_in_the_gap", [False, True])
def test_results_match_the_oracle(reset_in_the_gap):
    rnn = rnnkit.LSTM(4, num_layers=2, bidirectional=True, input_dropout_rate=0.2)
    resets = np.eye(16, 67, 20, bool) if reset_in_the_gap else None
    conformance.compare("lstm", rnn, np.where(MASK[..., None], XS, 0), MASK, resets, None)


@pytest.mark.parametrize(("reverse", "expected"), [(False, 3 * 9), (True, 5 * 9 + 4)])
def test_the_cell_does_not_run_in_them(reverse, expected):
    """A window is run if it or the next has real steps. In reverse, each stretch of them spans two."""
    steps = []

    class Counting(rnnkit.GRUCell):
        def update(self, *arguments):
            jax.debug.callback(lambda: steps.append(1))
            return super().update(*arguments)

    rnn = rnnkit.RNN(Counting(4), reverse=reverse)
    jax.block_until_ready(rnn.apply(random_params(rnn, 3), XS, mask=MASK))
    jax.effects_barrier()
    assert len(steps) == expected


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda xs: jax.vmap(jax.value_and_grad(f))(jnp.stack([xs, xs]), np.stack([MASK, ~MASK])),
        lambda f: jax.grad(
            lambda xs: (jax.grad(lambda xs: jax.lax.map(lambda x: f(x, MASK), xs[None]).sum())(xs) ** 2).sum()
        ),
    ],
    ids=["vmap over masks", "second derivative under scan"],
)
def test_it_composes_with_transforms(transform):
    def result(implementation):
        rnn = rnnkit.GRU(4, implementation=implementation)
        params = random_params(rnn, 3)
        return jax.jit(transform(lambda xs, mask: score(rnn.apply(params, xs, mask=mask))))(XS)

    assert_close(result(None), result("reference"))


def test_lanes_of_a_vmap_skip_together():
    """A branch that differed between lanes would become a select, which copies every buffer."""
    rnn = rnnkit.GRU(4)
    params = random_params(rnn, 3)
    mapped = jax.jit(jax.vmap(lambda mask: rnn.apply(params, XS, mask=mask)))
    assert " conditional(" in mapped.lower(np.stack([MASK, MASK])).compile().as_text()
