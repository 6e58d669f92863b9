"""Odd sizes against the oracle, on guarded buffers, with NaN in all scratch, results and padding."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from rnnkit.backends import native
from rnnkit.backends.interface import Operands, Recurrence, StepMasks
from rnnkit.backends.native import plan
from rnnkit.core.precision import Matmul
from tests.support import mock_xla
from tests.support.cells import MemoryCell, SLSTMCell
from tests.support.conformance import compare
from tests.support.helpers import LAYERS, assert_close, assert_equal, normal, random_params, with_gradients

ALL_LAYERS = LAYERS | {"slstm": lambda features, **options: rnnkit.RNN(SLSTMCell(features), **options)}


@dataclasses.dataclass
class Rearranged:
    """A layer whose padding is NaN, and which may run time-major, or as the last of several members."""

    rnn: rnnkit.RNN
    time_major: bool
    members: int

    def __getattr__(self, name):
        return getattr(self.rnn, name)

    def apply(self, params, xs, *, mask, resets, seq_lengths, **options):
        def swap(array):
            return array.swapaxes(0, 1) if self.time_major and array is not None else array

        def run(params):
            flags = {"mask": swap(mask), "resets": swap(resets), "seq_lengths": seq_lengths}
            carry, ys = self.rnn.apply(params, swap(xs), time_major=self.time_major, **flags, **options)
            return carry, swap(ys)

        if mask is not None:
            xs += np.where(mask, 0, np.nan).astype("f")[..., None]
        if seq_lengths is not None:
            xs += np.where(np.arange(xs.shape[1]) < seq_lengths[:, None], 0, np.nan).astype("f")[..., None]
        if self.members == 1:
            return run(params)
        stacked = jax.tree.map(lambda a: jnp.stack([-a] * (self.members - 1) + [a]), params)
        return jax.tree.map(lambda a: a[-1], jax.vmap(run)(stacked))


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 9)) for seed in range(36)]
)
def test_random_sizes(seed, monkeypatch):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    cell, features = pick("lstm", "gru", "gru_before", "tanh", "slstm"), pick(1, 3, 13, 16, 17, 37, 67, 263)
    rows, steps = pick(1, 2, 3, 7, 13, 29), pick(1, 2, 5, 11, *[23] * (features < 100))
    in_features = pick(1, 2, 7, 16, 31, 257, 521)
    options = {
        "reverse": pick(False, True),
        "use_bias": pick(False, True, True),
        "recurrent_dropout_rate": pick(0, 0, 0.3),
        "zoneout_rate": pick(0, 0, 0.3),
        "truncate_every": pick(None, None, 3),
    }
    if cell != "slstm" and features > 3:
        options["layer_norm"] = pick(False, False, True)
    if cell == "lstm":
        options |= {"peepholes": pick(False, True), "projection_features": pick(None, 5)}
    rnn = ALL_LAYERS[cell](features, implementation="native", **options)
    rnn = Rearranged(rnn, time_major=pick(False, True), members=pick(1, 1, 3))
    xs = normal(seed, rows, steps, in_features) * min(1, features / in_features) ** 0.5
    mask, resets = (pick(None, rng.random((rows, steps)) < share) for share in (0.7, 0.2))
    lengths = pick(None, rng.integers(0, steps + 1, rows))
    monkeypatch.setattr(plan, "_WORTH_A_THREAD", 1)
    with mock_xla.vectors_of((4, 8, 16)[seed % 3]), mock_xla.guarded(pick(1, 2, 5, 16)):
        compare(cell, rnn, xs, mask, resets, lengths, tolerance=1e-4)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 4)) for seed in range(12)]
)
def test_general_cells_of_random_sizes(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    features, other, in_features = (int(rng.choice([1, 3, 17, 37, 67])) for _ in range(3))
    cell = [
        rnnkit.LRUCell(features, state_size=other),
        rnnkit.SLSTMCell(3 * features, num_heads=3),
        MemoryCell(features),
        rnnkit.MinGRUCell(features),
    ][seed % 4]
    rows, steps = rng.choice([1, 2, 7, 13]), rng.choice([1, 5, 40])
    mask, resets = (rng.random((rows, steps)) < share for share in (0.7, 0.2))
    sides = {name: normal(1, rows, steps, width) for name, width in cell.side_features().items()}
    inputs = jax.tree.map(
        lambda x: np.where(mask[..., None], x, np.nan), (normal(2, rows, steps, in_features), sides)
    )
    options = {"reverse": bool(rng.integers(2)), "truncate_every": 3}
    params = random_params(rnnkit.RNN(cell), in_features)
    reset_to = rnnkit.RNN(cell).initialize_carry(int(rows))

    def run(implementation):
        def apply(params, inputs, states):
            rnn, carry = (
                rnnkit.RNN(cell, implementation=implementation, **options),
                reset_to.replace(states=states),
            )
            return rnn.apply(
                params, inputs[0], side_inputs=inputs[1], mask=mask, resets=resets, reset_to=carry
            )

        return jax.block_until_ready(with_gradients(apply, (0, 1, 2))(params, inputs, reset_to.states))

    monkeypatch.setattr(plan, "_WORTH_A_THREAD", 1)
    with mock_xla.vectors_of((4, 8, 16)[seed % 3]), mock_xla.guarded(int(rng.choice([1, 2, 5]))):
        found = run("native")
    assert_close(found, run("reference"), 1e-4)


def test_a_cell_that_keeps_no_residuals_has_a_backward_kernel():
    a = normal(0, 3, 5, 7)
    with mock_xla.guarded(1) as pool:
        jax.block_until_ready(jax.grad(lambda b: rnnkit.linear_scan(a, b)[1].sum())(a))
    assert len(pool.plans) == 2


def test_the_states_of_padding_and_a_batch_with_no_real_step():
    rnn, xs = rnnkit.LSTM(13, implementation="native"), normal(0, 3, 5, 2)
    with mock_xla.guarded(2):
        for lengths in [0, 0, 0], [5, 0, 2]:
            compare("lstm", rnn, xs, None, None, np.array(lengths), return_states=True)


@pytest.mark.parametrize(
    ("half", "stored", "shape"),
    [
        (jnp.bfloat16, jnp.bfloat16, (3, 5, 7)),
        (jnp.float16, jnp.float16, (9, 2, 7)),
        (jnp.bfloat16, "f", (1, 3, 517)),
    ],
)
def test_16_bit_arrays_are_not_read_as_float32(half, stored, shape):
    def run(implementation):
        rnn = rnnkit.LSTM(71, peepholes=True, dtype=half, param_dtype=stored, implementation=implementation)
        apply = functools.partial(rnn.apply, seq_lengths=np.arange(shape[0]) % 2 + shape[1] - 1)
        return with_gradients(apply, (0, 1))(random_params(rnn, shape[-1]), normal(0, *shape, dtype=stored))

    with mock_xla.guarded(2):
        found = jax.block_until_ready(run("native"))
    assert_close(found, run("reference"), 4 * float(jnp.finfo(half).eps))


@pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    "width", [pytest.param(n, marks=[pytest.mark.slow] * (n != 17)) for n in range(17, 33)]
)
def test_a_16_bit_output_ends_with_its_row(half, width):
    def run(implementation):
        rnn = rnnkit.MinGRU(width, param_dtype=half, reverse=True, implementation=implementation)
        return rnn.apply(random_params(rnn, 2), normal(0, 2, 3, 2, dtype=half))

    assert_close(run("native"), run("reference"), 2 * float(jnp.finfo(half).eps))


def test_a_bfloat16_row_has_the_same_bits_in_place_and_packed():
    rnn = rnnkit.LSTM(
        71, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16, peepholes=True, implementation="native"
    )
    params, xs = random_params(rnn, 517), normal(0, 9, 40, 517, dtype=jnp.bfloat16)
    first = rnn.apply(params, xs, seq_lengths=np.minimum(2 + 40 * np.arange(9), 40))[0]
    assert_equal(rnn.apply(params, xs[:1, :2])[0].c, first.c[:, :1])


@pytest.mark.parametrize("shape", [(0, 5, 3), (2, 0, 3), (0, 2, 5, 3)])
def test_sizes_of_zero(shape):
    rnn = rnnkit.GRU(4, implementation="native")
    run = jax.vmap(rnn.apply, (None, 0)) if len(shape) == 4 else rnn.apply
    gradients, (carry, ys) = with_gradients(run)(random_params(rnn, 3), np.ones(shape, "f"))
    assert ys.shape == (*shape[:-1], 4)
    assert not any(leaf.any() for leaf in jax.tree.leaves((gradients, carry.h)))


@pytest.mark.parametrize(
    "wrong",
    [
        {"xs": np.ones((4, 7, 6), "f")},
        {"xs": np.ones((4, 8, 5), "f")},
        {"bias": np.ones(8, "f")},
        {"matrices": {"recurrent_kernel": np.ones((2, 9), "f")}},
    ],
    ids=["features", "rows", "bias", "matrix"],
)
def test_a_wrong_shape_raises_before_a_kernel_runs(wrong):
    """The layers check shapes too, so this calls the back end itself."""
    float32, matrices = np.dtype("f"), {"recurrent_kernel": np.ones((3, 9), "f")}
    recurrence = Recurrence(rnnkit.GRUCell(3), Matmul(float32, float32), time_axis=0)
    state, xs = {"h": np.ones((7, 3), "f")}, np.ones((4, 7, 5), "f")
    operands = Operands(np.ones((5, 9), "f"), None, matrices, {}, state, None, xs)

    def trace(operands):
        return jax.eval_shape(
            lambda operands: native.run(recurrence, operands, StepMasks(None, None)), operands
        )

    assert trace(operands)[1].shape == (4, 7, 3)
    with pytest.raises((ValueError, TypeError, native.host.Unsupported)):
        trace(operands._replace(**wrong))


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("large", ["outputs", "residuals"])
def test_an_array_of_over_two_gibibytes(large):
    """Only the last steps of the last rows are real, so the residuals of the others take no memory."""
    rows, steps = 2**11 + 8, 2**12
    rnn = rnnkit.LSTM(64, projection_features=1 if large == "residuals" else None, implementation="native")
    params, xs = random_params(rnn, 1), normal(0, 2, 3, 1)
    assert (rows - 2) * steps * 64 * 4 > 2**31

    def run(params, xs, rows, steps):
        before = (rows - 2, 0), (steps - 3, 0)
        mask = jnp.pad(np.ones((2, 3), bool), before)
        _, ys = rnn.apply(params, jnp.pad(xs, (*before, (0, 0))), mask=mask)
        return ys[-2:, -3:].sum(), ys[-2:, -3:]

    run = jax.jit(jax.grad(run, (0, 1), has_aux=True) if large == "residuals" else run, static_argnums=(2, 3))
    assert_close(run(params, xs, rows, steps), run(params, xs, 2, 3))


@pytest.mark.parametrize(
    ("cell", "width", "shape"), [("gru_before", 5, (1, 1, 1)), ("gru", 173, (7, 9, 515))], ids=["tiny", "odd"]
)
def test_bfloat16_in_pairs_agrees_with_bfloat16_in_floats(cell, width, shape):
    """Eight lanes never pair their terms, and sixteen do if the processor can."""
    rnn = LAYERS[cell](width, dtype=jnp.bfloat16, implementation="native")
    arguments = random_params(rnn, shape[-1]), normal(0, *shape)
    with mock_xla.guarded(2):
        found = jax.block_until_ready(with_gradients(rnn.apply, (0, 1))(*arguments))
    with mock_xla.vectors_of(8):
        assert_close(
            found, with_gradients(rnn.apply, (0, 1))(*arguments), 2 * float(jnp.finfo(jnp.bfloat16).eps)
        )
