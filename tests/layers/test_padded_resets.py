"""Padding around a reset changes no value and no gradient."""

import jax
import numpy as np
import pytest

import rnnkit
from tests.support import conformance
from tests.support.helpers import KEY, assert_close, normal, random_params, random_parts, score

# The real steps of each row have the resets [1, 0, 1, 0], and the second falls where truncation cuts.
MASK = np.array([[0, 1, 1, 1, 1, 0], [0, 0, 1, 1, 1, 1], [1, 1, 0, 0, 1, 1], [0, 1, 1, 0, 1, 1]], bool)
RESETS = np.array([[0, 1, 0, 1, 0, 0], [0, 1, 0, 0, 1, 0], [1, 0, 1, 0, 0, 0], [1, 0, 0, 0, 1, 0]], bool)


@pytest.mark.parametrize(
    "options",
    [{"bidirectional": True, "recurrent_dropout_rate": 0.3}, {"reverse": True, "checkpoint_every": 3}],
    ids=["bidirectional", "reverse"],
)
def test_a_padded_row_equals_its_real_steps_alone(options):
    rnn = rnnkit.Elman(4, truncate_every=2, **options)
    params, xs = random_params(rnn, 3), normal(0, 4, 6, 3)

    def loss(params, restart, xs, resets, mask):
        reset_to = rnn.initialize_carry(4, **restart)
        carry, ys = rnn.apply(params, xs, mask=mask, resets=resets, reset_to=reset_to, key=KEY)
        ys = ys if mask is None else ys[mask].reshape(4, 4, -1)
        return score((carry, ys)), (carry, ys)

    def run(*arguments):
        gradient = jax.grad(lambda *weights: loss(*weights, *arguments), (0, 1), has_aux=True)
        return jax.jit(gradient)(params, random_parts(rnn, (4,)))

    alone = run(xs[MASK].reshape(4, 4, 3), np.tile([True, False], (4, 2)), None)
    assert_close(run(xs, RESETS, MASK), alone)


def test_the_state_at_every_step_is_the_oracles():
    rnn = rnnkit.Elman(4, bidirectional=True, truncate_every=2)
    mask, resets = np.vstack([MASK, np.zeros(6, bool)]), np.vstack([RESETS, np.ones(6, bool)])
    conformance.compare("tanh", rnn, normal(0, 5, 6, 3), mask, resets, None, return_states=True)
