"""Cells of every shape against the NumPy oracle, with every option, on every path that runs them."""

import jax
import numpy as np
import pytest

import rnnkit
from rnnkit.cells import ConvLSTMCell, LRUCell, MinGRUCell, SLSTMCell
from tests.support import conformance, oracle
from tests.support.cells import GRUDCell, MemoryCell, MinLSTMCell
from tests.support.helpers import KEY, assert_close, normal, parts, random_params

RNG = np.random.default_rng(1)
MASK, RESETS, LENGTHS = RNG.random((3, 6)) < 0.8, RNG.random((3, 6)) < 0.25, np.array([6, 4, 6])
LINEAR = "native", "xla", "parallel", "reference"
CELLS = {  # Inputs and the outputs of two directions are 8 wide, which GRU-D needs to follow itself.
    "mingru": (MinGRUCell(4), LINEAR),
    "positive_mingru": (MinGRUCell(4, positive=True), ("native",)),
    "minlstm": (MinLSTMCell(4), ("native", "parallel")),
    "lru": (LRUCell(4, state_size=5), LINEAR),
    "memory": (MemoryCell(4), LINEAR),
    "block_slstm": (SLSTMCell(6, num_heads=3), ("native", "xla", "reference")),
    "grud": (GRUDCell(4, variables=8), ("native", "xla", "reference")),
    "convlstm": (ConvLSTMCell(2, (3, 2)), ("xla", "reference")),
}
CASES = [(name, path) for name, (_, paths) in CELLS.items() for path in paths]


def inputs_for(cell):
    return normal(0, 3, 6, *(3, 4, 2)[: cell.spatial_axes()], 8)


def regularizers(cell):
    on_matrix = (
        {"recurrent_dropout_rate": 0.25, "weight_dropout_rate": 0.2} if cell.recurrent_matrices() else {}
    )
    return {"input_dropout_rate": 0.2, "zoneout_rate": 0.15, **on_matrix}


@pytest.mark.parametrize(("name", "path"), CASES)
def test_one_layer_matches_the_oracle(name, path):
    cell = CELLS[name][0]
    rnn = rnnkit.RNN(cell, implementation=path, truncate_every=2, **regularizers(cell))
    conformance.compare(name, rnn, inputs_for(cell), MASK, RESETS, LENGTHS, return_states=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "path"),
    [*(("memory", path) for path in LINEAR[:3]), ("lru", "native"), ("grud", "xla"), ("convlstm", "xla")],
)
def test_a_checkpointed_stack_matches_the_oracle(name, path):
    cell = CELLS[name][0]
    options = {"num_layers": 2, "bidirectional": True, "dropout_rate": 0.3, "checkpoint_every": 3}
    rnn = rnnkit.RNN(
        cell, implementation=path, use_bias=False, truncate_every=2, **options, **regularizers(cell)
    )
    conformance.compare(name, rnn, inputs_for(cell), MASK, RESETS, None)


@pytest.mark.parametrize("kernel_size", [(4,), (1, 3, 2)])
def test_a_convlstm_has_one_spatial_axis_or_three(kernel_size):
    cell = ConvLSTMCell(2, kernel_size)
    conformance.compare("convlstm", rnnkit.RNN(cell), inputs_for(cell), None, None, None)


@pytest.mark.parametrize("name", ["lru", "memory", "block_slstm", "convlstm"])
def test_steps_from_the_initial_state_match_the_oracle(name):
    cell = CELLS[name][0]
    rnn, xs = rnnkit.RNN(cell), inputs_for(cell)
    sides = {side: normal(1, 3, 6, width) for side, width in cell.side_features().items()}
    params, carry, ys = random_params(rnn, 8), rnn.initialize_carry(3, like=xs), []
    start = jax.device_get(conformance.halves(parts(carry)))
    for t in range(6):
        now = {side: array[:, t] for side, array in sides.items()}
        carry, y = rnn.step(params, carry, xs[:, t], side_inputs=now, mask=MASK[:, t], reset=RESETS[:, t])
        ys.append(y)
    expected = oracle.run(name, params, xs, start, start, MASK, RESETS, sides=list(sides.values()))
    assert_close((conformance.halves(parts(carry)), np.stack(ys, 1)), expected[:2])


@pytest.mark.parametrize("name", ["memory", "convlstm"])
def test_both_flax_wrappers_run_it(name):
    cell = CELLS[name][0]
    xs, sides = inputs_for(cell), {side: normal(1, 3, 6, n) for side, n in cell.side_features().items()}
    layer = rnnkit.linen.RNN(cell)
    variables = layer.init(KEY, xs, side_inputs=sides)
    expected = rnnkit.RNN(cell).apply(variables["params"], xs, side_inputs=sides)
    assert_close(layer.apply(variables, xs, side_inputs=sides, return_carry=True), expected)
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    module = rnnkit.nnx.RNN(8, cell, rngs=nnx.Rngs(0))
    nnx.update(module, variables["params"])
    assert_close(module(xs, side_inputs=sides, return_carry=True), expected)


def test_explain_says_why_the_kernels_do_not_convolve():
    rnn = rnnkit.RNN(cell := CELLS["convlstm"][0])
    (choice,) = rnnkit.explain(rnn.apply, random_params(rnn, 8), inputs_for(cell))
    assert choice.implementation == "xla"
    assert "spatial" in choice.passed_over["native"]
