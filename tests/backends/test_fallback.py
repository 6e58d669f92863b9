"""Which programs stay on the CPU kernels, which take the portable scan, and that `explain` says so."""

import dataclasses
import functools
import re
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import rnnkit
from rnnkit.backends import native
from rnnkit.backends.native import calls, host
from rnnkit.backends.native.codegen import compiler
from tests.support.helpers import (
    KEY,
    assert_close,
    assert_equal,
    normal,
    random_params,
    score,
    with_gradients,
)
from tests.support.programs import kernel_calls, loops

RNN = rnnkit.GRU(4)
PARAMS, XS = random_params(RNN, 3), normal(0, 2, 6, 3)


def on(implementation, rnn=RNN):
    return dataclasses.replace(rnn, implementation=implementation)


def loss(params, xs, rnn=RNN):
    return score(rnn.apply(params, xs))


def twice(tree):
    return jax.tree.map(lambda leaf: jnp.stack([leaf, -leaf]), tree)


@pytest.mark.parametrize(
    ("function", "kernels", "outer_loops"),
    [
        (loss, 2, 0),
        (lambda p, xs: jax.vmap(loss, (None, 0))(p, twice(xs)).sum(), 2, 0),
        (lambda p, xs: jax.vmap(loss, (0, None))(twice(p), xs).sum(), 2, 0),
        (jax.checkpoint(loss), 3, 0),
        (lambda p, xs: jax.lax.map(lambda xs: loss(p, xs), twice(xs)).sum(), 2, 2),
        (lambda p, xs: score(RNN.step(p, RNN.initialize_carry(2), xs[:, 0])), 2, 0),
    ],
    ids=["plain", "vmap over inputs", "vmap over parameters", "checkpoint", "scan", "step"],
)
def test_both_passes_stay_on_the_kernels(function, kernels, outer_loops):
    lowered = jax.jit(jax.value_and_grad(function)).lower(PARAMS, XS)
    assert (len(kernel_calls(lowered)), loops(lowered)) == (kernels, outer_loops)


def test_an_unwanted_gradient_is_not_computed():
    def results(*argnums):
        backward = kernel_calls(jax.jit(jax.grad(loss, argnums)).lower(PARAMS, XS))[-1]
        return [f"tensor<1x{shape}xf32>" in backward.split("->")[-1] for shape in ("3x12", "4x12", "2x6x3")]

    assert results(0, 1) == [True, True, True]
    assert results(0) == [True, True, False]
    assert results(1) == [False, False, True]


def test_a_new_length_or_batch_size_compiles_no_new_kernel():
    def lower(*shape):
        for function in (loss, jax.grad(loss)):
            assert kernel_calls(jax.jit(function).lower(PARAMS, normal(0, *shape, 3)))
        return set(compiler.HANDLERS)

    assert lower(2, 6) == lower(2, 700) == lower(300, 41) == lower(1, 1) == lower(9) == lower(2, 3, 5)


@pytest.mark.parametrize(
    ("shape", "platforms"),
    [("2, 6, 3", None), ("2, 6, 3", ("cuda", "cpu", "tpu")), ("b, 6, 3", None), ("b, t, 3", None)],
)
def test_an_export_holds_no_kernel(shape, platforms):
    def export(rnn):  # Under vmap the layer does not see that the batch size is symbolic.
        function = jax.jit(lambda xs: jax.vmap(lambda row: loss(PARAMS, row, rnn))(xs).sum())
        types = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
        return jax.export.export(function, platforms=platforms)(types)

    exported = export(RNN)
    assert not kernel_calls(exported.mlir_module()) + kernel_calls(exported.vjp().mlir_module())
    assert_close(jax.value_and_grad(exported.call)(XS), jax.value_and_grad(loss, 1)(PARAMS, XS))
    with pytest.raises(ValueError, match="'native' cannot run this call: an exported function"):
        export(on("native"))


def test_a_program_for_another_platform_holds_no_kernel():
    def lower(rnn):
        return with_gradients(rnn.apply).trace(PARAMS, XS).lower(lowering_platforms=("tpu",))

    assert not kernel_calls(lower(RNN))
    with pytest.raises(ValueError, match="compiled for tpu"):
        lower(on("native"))


def assert_takes_the_portable_scan(rnn, params, xs, reason):
    (choice,) = rnnkit.explain(rnn.apply, params, xs)
    assert choice.implementation == "xla"
    assert reason in choice.passed_over["native"]
    lowered = with_gradients(rnn.apply).lower(params, xs)
    assert not kernel_calls(lowered)
    assert_close(lowered.compile()(params, xs), with_gradients(on("reference", rnn).apply)(params, xs))
    with pytest.raises(ValueError, match=f"'native' cannot run this call: .*{reason}"):
        on("native", rnn).apply(params, xs)


@pytest.mark.usefixtures("x64")
def test_float64_takes_the_portable_scan():
    assert_takes_the_portable_scan(RNN, PARAMS, XS.astype(np.float64), "float64")


@dataclasses.dataclass(frozen=True)
class CellWith(rnnkit.Cell):
    function: object = None
    gates = 1

    def update(self, state, inputs, vectors, ops):
        return {"h": self.function(ops.tanh(inputs[0] + ops.dot("recurrent_kernel", state["h"], 1)[0]))}


def layer_with(function, **options):
    rnn = rnnkit.RNN(CellWith(4, function), **options)
    return rnn, random_params(rnn, 3)


def printing(h):
    jax.debug.print("the sum is {}", h.sum())
    return h


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda h: jax.lax.lgamma(h + 2), "lgamma"),
        (lambda h: h - 0.5 * h.mean(0, keepdims=True), "rows"),
        (lambda h: h[::-1], "rows"),
        (lambda h: h + jnp.arange(len(h))[:, None], ""),
        (lambda h: h / len(h), "rows"),
        (lambda h: h * jax.random.uniform(KEY, h.shape), "key"),
        (printing, "side effect"),
    ],
    ids=["unknown primitive", "batch mean", "swapped rows", "row numbers", "batch size", "noise", "print"],
)
def test_a_cell_that_the_kernels_lack_takes_the_portable_scan(function, reason):
    assert_takes_the_portable_scan(*layer_with(function), normal(0, 3, 6, 3), reason)


def test_a_print_in_a_cell_runs_once_at_each_step(capsys):
    rnn, params = layer_with(printing)
    jax.block_until_ready(with_gradients(rnn.apply)(params, XS))
    jax.effects_barrier()
    assert capsys.readouterr().out.count("the sum is") == 6


def test_a_cell_may_close_over_a_traced_value():
    def total(scale, **options):
        rnn, params = layer_with(lambda h: scale * h, **options)
        return loss(params, XS, rnn)

    assert_close(jax.jit(total)(0.5), total(0.5, implementation="reference"))


def test_a_cell_may_read_the_size_of_a_mapped_axis():
    rnn, params = layer_with(lambda h: h / jax.lax.axis_size("lanes"))
    for xs in (XS, XS.swapaxes(0, 1)):
        layers = rnn, on("reference", rnn)
        assert_close(*(jax.vmap(layer.apply, (None, 0), axis_name="lanes")(params, xs) for layer in layers))


steeper = jax.custom_jvp(lambda h: 0.5 * h)
steeper.defjvps(lambda d_h, _, h: 0.7 * d_h)
clipped = jax.custom_vjp(lambda h: h)
clipped.defvjp(lambda h: (h, None), lambda _, d_h: (jnp.clip(d_h, -0.3, 0.3),))


@pytest.mark.parametrize("function", [steeper, clipped], ids=["custom_jvp", "custom_vjp"])
@pytest.mark.parametrize("implementation", ["native", "xla"])
def test_a_cells_own_derivative_is_used(function, implementation):
    rnn, params = layer_with(function)
    assert_close(*(with_gradients(on(name, rnn).apply)(params, XS) for name in (implementation, "reference")))


class CellByWidth(rnnkit.Cell):
    """It has one more weight where the input is as wide as the state. The kernels lack what it does then."""

    gates = 1

    def weights(self, in_features):
        more = {"shift": rnnkit.Weight("ones", (self.features,))} if in_features >= self.features else {}
        return super().weights(in_features) | more

    def update(self, state, inputs, vectors, ops):
        h = ops.tanh(inputs[0] + ops.dot("recurrent_kernel", state["h"], 1)[0])
        return {"h": jax.lax.lgamma(h + 3 + vectors["shift"]) if "shift" in vectors else h}


def test_only_the_layer_that_the_kernels_lack_takes_the_portable_scan():
    stack = rnnkit.RNN(CellByWidth(4), num_layers=2)
    params = random_params(stack, 3)
    first, second = rnnkit.explain(stack.apply, params, XS)
    assert (first.implementation, second.implementation) == ("native", "xla")
    assert "lgamma" in second.passed_over["native"]
    assert_close(*(with_gradients(rnn.apply)(params, XS) for rnn in (stack, on("reference", stack))))
    with pytest.raises(ValueError, match=r"'native' cannot run this call: .*lgamma"):
        on("native", stack).apply(params, XS)


def raising(error):
    def function(*_):
        raise error

    return function


@pytest.mark.parametrize(
    ("module", "name", "replacement", "reason"),
    [
        (host, "ffi_version", lambda: (1, 0), "version 1.0 of XLA's FFI"),
        (native, "known_answer", lambda: "0123", "wrong answer"),
        (calls, "_compile", raising(AttributeError("another llvmlite")), "another llvmlite"),
        (compiler, "host", raising(RuntimeError("no target")), "no target"),
    ],
    ids=["unknown FFI", "wrong answer", "llvmlite fails to compile", "llvmlite fails to start"],
)
def test_a_process_that_cannot_run_kernels_says_why(module, name, replacement, reason, monkeypatch, capsys):
    jax.clear_caches()
    monkeypatch.setattr(module, name, replacement)
    monkeypatch.setattr(native, "unavailable", functools.cache(native.unavailable.__wrapped__))
    assert rnnkit.explain(RNN.apply, PARAMS, XS)[0].implementation == "xla"
    with pytest.raises(ValueError, match=reason):
        on("native").apply(PARAMS, XS)
    runpy.run_module("rnnkit", run_name="__main__")
    assert re.search(f"float32: default xla;.*\n.*\n.*\n  not native: .*{reason}", capsys.readouterr().out)


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["forward", "gradient"])
def test_checkify_sees_inside_the_portable_scan(transform):
    rnn, params = layer_with(jnp.log, implementation="xla")
    checked = checkify.checkify(transform(lambda p: loss(p, XS, rnn)), checkify.float_checks)
    assert "nan generated by primitive: log" in jax.jit(checked)(params)[0].get()


def test_a_check_in_a_cell_is_made_by_default():
    rnn, params = layer_with(lambda h: (checkify.check((h > 0).all(), "h is negative"), h)[1])
    assert "h is negative" in jax.jit(checkify.checkify(rnn.apply))(params, XS)[0].get()


@pytest.mark.parametrize("jit", [True, False])
def test_debug_nans_raises_only_for_a_nan_in_the_results(jit):
    gradient = jax.grad(lambda p, xs: score(RNN.apply(p, xs, seq_lengths=[6, 2])))
    expected = gradient(PARAMS, XS)
    spoiled = np.where(XS[0, 1, 0] == XS, np.float32(np.nan), XS)
    with jax.debug_nans(), jax.disable_jit(not jit):
        assert_close(gradient(PARAMS, XS), expected)
        with pytest.raises(FloatingPointError):
            gradient(PARAMS, spoiled)


def test_donated_arguments_give_the_same_results():
    def update(params, carry, xs):
        return with_gradients(lambda p, xs: RNN.apply(p, xs, initial_carry=carry), (0, 1))(params, xs)

    args = PARAMS, RNN.apply(PARAMS, XS)[0], XS
    copies = jax.tree.map(jnp.array, args)
    assert_equal(jax.jit(update, donate_argnums=(0, 1, 2))(*copies), jax.jit(update)(*args))
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(copies))
