"""On one CPU device the tuned scan becomes calls, threads and whole-loop kernels. Nothing here is timed."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from rnnkit.backends.xla import calls, tuning
from tests.support import cells, conformance
from tests.support.helpers import (
    KEY,
    LAYERS,
    REGULARIZED,
    assert_close,
    assert_equal,
    normal,
    random_params,
    score,
)


@pytest.fixture
def _threads_at_any_size(monkeypatch):
    monkeypatch.setattr(tuning, "_WORTH_A_THREAD", 0)
    monkeypatch.setattr(tuning, "_FEWEST_OVERLAPPED", 2)
    monkeypatch.setattr(tuning, "_UNTAPED_ELEMENTS", 0)
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    jax.clear_caches()
    yield
    jax.clear_caches()


def training(rnn, **arrays):
    return jax.jit(jax.value_and_grad(lambda *args: score(rnn.apply(*args, key=KEY, **arrays)), (0, 1)))


def compiled(function, rnn, shape):
    params = jax.eval_shape(lambda: rnn.init(KEY, shape[-1]))
    return function.lower(params, jax.ShapeDtypeStruct(shape, "float32")).compile().as_text()


@pytest.mark.usefixtures("_threads_at_any_size")
@pytest.mark.parametrize(
    ("cell", "batch", "steps"), [("lstm", 16, 43), ("gru", 1, 601), ("gru_before", 64, 8)]
)
def test_two_threads_match_the_oracle_and_repeat_their_bits(cell, batch, steps):
    lengths = np.random.default_rng(0).integers(steps // 3, 2 * steps // 3, batch)
    again = conformance.compare(
        cell, LAYERS[cell](4, bidirectional=True), normal(0, batch, steps, 3), None, None, lengths
    )
    expected = again()
    for _ in range(50):
        assert_equal(again(), expected)


def test_two_threads_at_a_size_that_gets_them(monkeypatch):
    forks, fork = [], calls.side_by_side
    monkeypatch.setattr(calls, "side_by_side", lambda *parts: forks.append(len(parts)) or fork(*parts))
    ours, plain = (rnnkit.LSTM(128, reverse=True, implementation=name) for name in ("xla", "reference"))
    params, xs = random_params(ours, 128), normal(0, 16, 79, 128)
    training(ours).lower(params, xs)
    assert forks == [2, 2]
    assert_close(training(ours)(params, xs), training(plain)(params, xs))
    assert_close(ours.apply(params, xs), plain.apply(params, xs))


@pytest.mark.parametrize(
    "rnn",
    [
        rnnkit.LSTM(32, layer_norm=True),
        rnnkit.GRU(32, dtype="bfloat16", recurrent_dropout_rate=0.1, zoneout_rate=0.1),
    ],
    ids=["more than eight arrays on the tape", "regularised"],
)
@pytest.mark.usefixtures("_threads_at_any_size")
def test_no_loop_copies_a_whole_sequence(rnn):
    """That would make the time grow with the square of the length."""
    program = compiled(training(rnn, seq_lengths=np.arange(8) + 190), rnn, (8, 203, 5))
    inner, entry = program.split("\nENTRY ")
    assert "[203,8,32]" in inner
    assert " while(" in entry
    assert not re.findall(r"f32\[(?:203,8|8,203),\d+\]\S* copy\(", inner)


ONE_ROW = {
    "LSTM with options": lambda **kw: rnnkit.LSTM(
        6, layer_norm=True, peepholes=True, projection_features=4, **kw
    ),
    "regularised GRU": lambda **kw: rnnkit.GRU(6, truncate_every=3, **REGULARIZED, **kw),
    "no matrix": lambda **kw: rnnkit.RNN(cells.MinGRUCell(6), **kw),
    "odd cell": lambda **kw: rnnkit.RNN(cells.OddCell(6), **kw),
}


@pytest.mark.parametrize("layer", ONE_ROW)
def test_one_row_matches_the_reference(layer):
    ours, plain = (ONE_ROW[layer](implementation=name) for name in ("xla", "reference"))
    params, xs = random_params(ours, 3), normal(0, 1, 11, 3)
    flags = {"mask": normal(1, 1, 11) > -1, "resets": normal(2, 1, 11) > 1}
    assert_close(training(ours, **flags)(params, xs), training(plain, **flags)(params, xs), 1e-4)


@pytest.mark.parametrize("options", [{}, {"checkpoint_every": 10}])
def test_one_row_with_constants_in_the_loop(options):
    """XLA would fold closed-over weights and a lone window's start into the kernel, and then abort."""
    ours, plain = (rnnkit.LSTM(64, implementation=name, **options) for name in ("xla", "reference"))
    params, xs = random_params(ours, 5), normal(0, 1, 37, 5)

    def run(rnn):
        return jax.jit(jax.value_and_grad(lambda xs: (rnn.apply(params, xs)[1] ** 2).sum()))(xs)

    assert_close(run(ours), run(plain))


class Sorting(rnnkit.GRUCell):
    def update(self, *arguments):
        return {"h": jnp.sort(super().update(*arguments)["h"])}


@pytest.mark.parametrize(
    ("rnn", "batch", "expected"),
    [
        (rnnkit.LSTM(64), 1, True),
        (rnnkit.LSTM(64, dtype="bfloat16"), 1, True),
        (rnnkit.LSTM(64), 2, False),
        (rnnkit.LSTM(512), 1, False),
        (rnnkit.RNN(Sorting(64)), 1, False),
        (rnnkit.RNN(cells.MinGRUCell(512)), 64, False),
    ],
    ids=[
        "one row",
        "bfloat16",
        "two rows",
        "a matrix for two cores",
        "a library call",
        "large and no matrix",
    ],
)
def test_which_loops_become_one_kernel(rnn, batch, expected):
    lowered = training(rnn).lower(jax.eval_shape(lambda: rnn.init(KEY, 3)), normal(0, batch, 9, 3))
    assert ("xla_cpu_small_call" in lowered.as_text()) == expected
    lowered.compile()


@pytest.mark.usefixtures("_threads_at_any_size")
def test_an_unwanted_gradient_is_not_computed():
    rnn = rnnkit.GRU(8)
    params, xs = random_params(rnn, 5), normal(0, 16, 64, 5)

    def input_matmuls(wanted):
        gradient = jax.jit(jax.grad(lambda *args: score(rnn.apply(*args)), wanted))
        return re.findall(r"dot_general.*-> tensor<8x16x5xf32>", gradient.lower(params, xs).as_text())

    assert input_matmuls((0, 1))
    assert not input_matmuls(0)


def test_only_a_program_for_one_cpu_device_has_hints():
    rnn, mesh = rnnkit.GRU(4), jax.sharding.Mesh(jax.devices(), ("rows",))
    params, xs, function = random_params(rnn, 3), normal(0, 8, 67, 3), training(rnn)
    sharded = jax.device_put(xs, jax.NamedSharding(mesh, jax.P("rows")))
    assert "inlineable" in function.lower(params, xs).as_text()
    assert "inlineable" not in function.lower(params, sharded).as_text()
    assert "inlineable" not in function.trace(params, xs).lower(lowering_platforms=("cuda",)).as_text()
    assert "inlineable" not in jax.export.export(function)(params, xs).mlir_module()


@pytest.mark.usefixtures("_threads_at_any_size")
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_mesh_of_one_device(axis_type):
    rnn = rnnkit.GRU(4)
    params, xs = random_params(rnn, 3), normal(0, 8, 67, 3)
    expected = training(rnn)(params, xs)
    with jax.set_mesh(jax.make_mesh((1,), ("rows",), (axis_type,))):
        assert_close(training(rnn)(params, jax.device_put(xs, jax.P("rows"))), expected)


@pytest.mark.usefixtures("_threads_at_any_size")
@pytest.mark.parametrize("manual", [False, True], ids=["sharded jit", "shard_map"])
def test_overlapped_windows_of_a_sharded_batch(manual):
    rnn, mesh = rnnkit.GRU(4, reverse=True), jax.sharding.Mesh(jax.devices(), ("rows",))
    params, xs = random_params(rnn, 3), normal(0, 32, 67, 3)

    def outputs(params, xs):
        return rnn.apply(params, xs)[1]

    def gradients(function):
        return jax.jit(jax.grad(lambda *args: jnp.sin(function(*args)).sum(), (0, 1)))

    mapped = jax.shard_map(outputs, mesh=mesh, in_specs=(jax.P(), jax.P("rows")), out_specs=jax.P("rows"))
    sharded = jax.device_put(xs, jax.NamedSharding(mesh, jax.P("rows")))
    assert_close(gradients(mapped if manual else outputs)(params, sharded), gradients(outputs)(params, xs))
