"""The kernels without running them: what is refused, what is lowered for CUDA, and their arithmetic."""

import functools
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from rnnkit import testing
from rnnkit.backends import Refusal, machine, pallas
from rnnkit.backends.autodiff import graph
from rnnkit.backends.machine import Machine
from rnnkit.backends.pallas import elementwise, scaling, tiling
from tests.support.helpers import KEY, LAYERS, normal, random_params, score

needs_kernels = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need JAX 0.11.2")

LSTM, GRU = (functools.partial(LAYERS[cell], implementation="pallas") for cell in ("lstm", "gru"))
XS = normal(0, 2, 5, 3)


def total(rnn, xs=XS, **options):
    return score(rnn.apply(random_params(rnn, xs.shape[-1]), xs, key=KEY, **options)[:2])


def for_cuda(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def kernels(program):
    return len(re.findall(r"custom_call @mosaic_gpu", program))


class OwnCell(rnnkit.LSTMCell):
    pass


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: total(rnnkit.Elman(4, implementation="pallas")), "ElmanCell"),
        (lambda: total(rnnkit.RNN(OwnCell(4), implementation="pallas")), "OwnCell"),
        (lambda: total(GRU(4, reset_after=False)), "reset_after=False"),
        (lambda: total(GRU(4, layer_norm=True)), "no layer_norm"),
        (
            lambda: total(LSTM(4, projection_features=2, peepholes=True)),
            "projection_features and no peepholes",
        ),
        (lambda: total(LSTM(4, recurrent_dropout_rate=0.1)), "recurrent_dropout_rate"),
        (lambda: total(LSTM(4, zoneout_rate=0.1), deterministic=True), "zoneout_rate"),
        (lambda: total(LSTM(4), return_states=True), "return_states"),
        (lambda: total(GRU(513)), "512 features.*513"),
        (lambda: total(LSTM(4, precision="highest")), "TF32.*'highest'"),
        (lambda: jax.default_matmul_precision("float32")(total)(LSTM(4)), "TF32.*'float32'"),
        (lambda: total(LSTM(4, dtype="bfloat16", precision="BF16_BF16_F32")), "precision"),
        (lambda: jax.enable_x64()(total)(LSTM(4, dtype="float64")), "float64"),
        (
            lambda: jax.eval_shape(
                functools.partial(total, LSTM(4)),
                jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 5, 3"), "f"),
            ),
            "symbolic",
        ),
    ],
)
def test_what_it_cannot_run_is_refused_with_the_reason(call, reason):
    with pytest.raises(Refusal, match=f"implementation='pallas' cannot run this call: .*{reason}"):
        call()


def test_an_older_jax_is_refused(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", min(jax.__version_info__, (0, 11, 1)))
    with pytest.raises(Refusal, match=r"needs JAX 0\.11\.2 or later, and this is JAX"):
        total(LSTM(4))


@needs_kernels
@pytest.mark.parametrize("capability", [(8, 0), (10, 0)])
def test_another_generation_of_gpu_is_refused(capability, monkeypatch):
    monkeypatch.setattr(machine, "current", lambda: Machine("cuda", capability))
    with pytest.raises(Refusal, match="Hopper"):
        jax.eval_shape(lambda: total(LSTM(4)))


@needs_kernels
def test_it_is_not_the_default_even_on_an_h100(monkeypatch):
    monkeypatch.setattr(machine, "current", lambda: Machine("cuda", (9, 0)))
    (choice,) = rnnkit.explain(lambda: total(rnnkit.LSTM(4)))
    assert (choice.implementation, choice.passed_over["pallas"]) == (
        "xla",
        "it has not been verified on hardware",
    )


@needs_kernels
@pytest.mark.parametrize("transform", [lambda f: f, jax.grad, jax.vmap, jax.disable_jit()])
def test_a_cpu_is_refused_when_the_program_is_lowered(transform):
    function = transform(functools.partial(total, GRU(4)))
    assert jax.eval_shape(function, XS).dtype == np.float32
    with pytest.raises(Refusal, match=r"needs an NVIDIA Hopper GPU.*compiled for cpu"):
        function(XS)


def test_a_comparison_of_all_paths_passes_over_it_on_a_cpu():
    tried = []

    def outputs(implementation):
        tried.append(implementation)
        return total(rnnkit.GRU(4, implementation=implementation))

    testing.assert_same_across_implementations(outputs)
    assert "pallas" in tried


@needs_kernels
def test_a_launch_too_large_for_cuda_is_refused():
    function = functools.partial(total, GRU(4))
    with pytest.raises(Refusal, match="the batch has 2000000"):
        jax.eval_shape(function, jax.ShapeDtypeStruct((2_000_000, 1, 3), "f"))
    with pytest.raises(Refusal, match="vmap, and this call has 90000"):
        jax.eval_shape(jax.vmap(jax.vmap(function)), jax.ShapeDtypeStruct((300, 300, 1, 3), "f"))


@needs_kernels
@pytest.mark.parametrize(("cell", "time_major"), [("lstm", False), ("gru", True)])
def test_training_is_two_kernels_with_no_loop_and_no_transposed_sequence(cell, time_major):
    rnn = LAYERS[cell](128, implementation="pallas")
    xs = normal(0, *((7, 8) if time_major else (8, 7)), 3)
    program = for_cuda(jax.grad(functools.partial(total, rnn, time_major=time_major)), xs)
    assert kernels(program) == 2
    assert "stablehlo.while" not in program
    assert not re.search(r"stablehlo\.transpose.*tensor<(7x8|8x7)x", program)
    assert "tensor<1x2x7x5x64x8xf32>" in program  # A step has five residuals.


@needs_kernels
def test_inference_keeps_no_residuals():
    program = for_cuda(functools.partial(total, LSTM(128)), XS)
    assert kernels(program) == 1
    assert "x64x8xf32>" not in program


@needs_kernels
def test_a_cluster_is_lowered_under_vmap_with_x64_and_strict_promotion(x64):
    with jax.numpy_dtype_promotion("strict"):
        gradient = jax.grad(functools.partial(total, LSTM(70), seq_lengths=[5, 2], resets=np.eye(2, 5, 1)))
        assert kernels(for_cuda(jax.vmap(gradient), np.stack([XS, XS]))) == 2


@needs_kernels
def test_a_checkpointed_layer_is_exported_for_cuda():
    gradient = jax.jit(jax.grad(jax.checkpoint(functools.partial(total, GRU(4)))))
    assert kernels(jax.export.export(gradient, platforms=["cuda"])(XS).mlir_module()) == 2


def test_importing_rnnkit_loads_no_pallas():
    program = "import sys, rnnkit; sys.exit('jax.experimental.pallas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_rows_widen_only_when_the_gpu_is_full_and_the_weights_leave_room():
    assert [tiling.choose(4, 256, batch).rows for batch in (1, 64, 512)] == [8, 8, 16]
    assert tiling.choose(4, 512, 512).rows == 8
    with pallas.tuned(wide_rows=True):
        assert tiling.choose(4, 256, 1).rows == 16
    with pytest.raises(TypeError, match="fill_registers"):
        pallas.tuned(fill_registers="yes")


def test_scaling_into_float16_keeps_the_bits_that_it_promises():
    largest = (2.0 ** np.arange(-110, 128) * np.resize([1, 1.37, 1.9999999], 238)).astype(np.float32)[:, None]
    members = (largest * 2.0 ** -np.linspace(0, 45, 200)).astype(np.float32)
    scale, inverse = (np.asarray(factor, np.float64) for factor in scaling.factors(jnp.asarray(largest)))
    error = np.abs((members * scale).astype(np.float16) * inverse - members)
    assert (
        error <= np.maximum(2.0**-11 * members.astype(np.float64), 2.0**-39 * largest.astype(np.float64))
    ).all()
    scale, inverse = scaling.factors(jnp.array([0, 1e-44, np.inf, np.nan]))
    assert (scale * inverse == 1).all()


@pytest.mark.parametrize(
    ("function", "oracle"), [(jax.lax.logistic, lambda x: 1 / (1 + np.exp(-x))), (jnp.tanh, np.tanh)]
)
def test_the_activations_are_accurate_near_zero_and_in_the_tails(function, oracle):
    magnitudes = np.r_[np.geomspace(1e-20, 30, 5000), 1e30, np.inf].astype(np.float32)
    xs = np.stack([magnitudes, -magnitudes])
    (argument,), result, _ = graph.trace(function, [np.ones(1, np.float32)], inlined=["jit"])
    ours = elementwise.walker(xs.shape, approximate_tanh=False).give(argument, jnp.asarray(xs))(result)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(ours, oracle(xs.astype(np.float64)), rtol=1e-5)
