"""The cuDNN wrapper, with JAX's `lstm_ref` standing in for the library."""

import dataclasses
import sys
import types

import jax
import jax.experimental.rnn as jax_rnn
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from rnnkit.backends import Refusal, machine
from rnnkit.backends.machine import Machine
from tests.support.conformance import compare
from tests.support.helpers import KEY, assert_close, normal, random_params, score

H100 = Machine("cuda", (9, 0), (9, 19, 0))
RNN = rnnkit.LSTM(4, implementation="cudnn")
PARAMS, XS = random_params(RNN, 3), normal(0, 2, 5, 3)


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The precision of each call. The stand-in is as unforgiving as cuDNN may be, in both passes."""
    calls = []

    @jax.custom_vjp
    def spoil_gradient(xs, real):
        return xs

    spoil_gradient.defvjp(lambda xs, real: (xs, real), lambda real, d: (jnp.where(real, d, jnp.nan), None))

    def lstm(xs, h, c, weights, lengths, inputs, width, layers, dropout, bidirectional, precision):
        calls.append(precision)
        assert (xs.ndim, xs.dtype, weights.dtype, dropout) == (3, np.float32, np.float32, 0)
        assert weights.shape == (jax_rnn.get_num_params_in_lstm(inputs, width, layers, bidirectional),)
        real = (jnp.arange(xs.shape[1])[None] < lengths[:, None])[..., None]
        unpacked = jax_rnn.unpack_lstm_weights(weights, inputs, width, layers, bidirectional)
        sizes = inputs, width, layers, dropout, bidirectional
        ys, h, c = jax_rnn.lstm_ref(spoil_gradient(xs, real), h, c, *unpacked, lengths, *sizes)
        return jnp.where(real & (lengths.min() > 0), ys, jnp.nan), h, c

    monkeypatch.setattr(jax_rnn, "lstm", lstm)
    monkeypatch.setattr(machine, "current", lambda: H100)
    return calls


@pytest.mark.parametrize(
    ("options", "padding"),
    [
        ({"reverse": True, "use_bias": False}, "dense"),
        ({}, "ragged"),
        ({"num_layers": 2, "bidirectional": True, "dropout_rate": 0.3}, "holes"),
    ],
    ids=["reverse", "plain", "stacked"],
)
def test_values_gradients_and_masks_match_the_oracle(options, padding, calls):
    lengths = None if padding == "dense" else np.array([6, 0, 3, 1], np.int32)
    mask = normal(1, 4, 6) < 0.5 if padding == "holes" else None
    compare(
        "lstm", rnnkit.LSTM(3, implementation="cudnn", **options), normal(0, 4, 6, 2), mask, None, lengths
    )
    assert set(calls) == {jax.lax.Precision.HIGH}


@pytest.mark.parametrize(
    ("shape", "time_major"), [((5,), False), ((2, 3, 5), False), ((5, 2, 3), True), ((2, 0), False)]
)
def test_any_batch_axes_and_nan_padding(shape, time_major):
    mask = normal(1, *shape) < 0.5
    xs = np.where(mask[..., None], normal(0, *shape, 3), np.nan)

    def run(implementation):
        rnn = rnnkit.LSTM(4, reverse=True, implementation=implementation)

        def loss(params, xs):
            result = rnn.apply(params, xs, mask=mask, time_major=time_major)
            return score(result), result

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(random_params(rnn, 3), xs)

    assert_close(run("cudnn"), run("reference"))


def test_step_jvp_checkpoint_and_scan_work():
    def run(rnn):
        def stepped(params):
            return jax.lax.scan(
                lambda c, x: rnn.step(params, c, x), rnn.initialize_carry(2), XS.swapaxes(0, 1)
            )

        def loss(xs):
            return score(rnn.apply(PARAMS, xs))

        return (
            jax.grad(lambda p: score(stepped(p)))(PARAMS),
            jax.jvp(loss, (XS,), (XS,)),
            jax.grad(jax.checkpoint(loss))(XS),
        )

    run = jax.jit(run, static_argnums=0)
    assert_close(run(RNN), run(dataclasses.replace(RNN, implementation="reference")))


def test_an_eager_pullback_can_be_called_twice():
    def gradients(rnn):
        ys, pullback = jax.vjp(lambda xs: rnn.apply(PARAMS, xs)[1], XS)
        return pullback(ys), pullback(ys + 1)

    assert_close(gradients(RNN), gradients(dataclasses.replace(RNN, implementation="reference")))


@pytest.mark.parametrize(
    ("precision", "default", "expected"),
    [
        ("default", "highest", "HIGH"),
        ("float32", None, "HIGHEST"),
        (None, "highest", "HIGHEST"),
        (("high", "highest"), None, "HIGHEST"),
    ],
)
def test_precision_reaches_cudnn(precision, default, expected, calls):
    with jax.default_matmul_precision(default):
        jax.eval_shape(dataclasses.replace(RNN, precision=precision).apply, PARAMS, XS)
    assert [call.name for call in calls] == [expected]


def total(xs):
    return RNN.apply(PARAMS, xs)[1].sum()


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: rnnkit.linen.GRU(4, implementation="cudnn").init(KEY, XS), "GRUCell"),
        (lambda: dataclasses.replace(RNN, dtype="bfloat16").apply(PARAMS, XS), "bfloat16"),
        (lambda: dataclasses.replace(RNN, precision="BF16_BF16_F32").apply(PARAMS, XS), "precision"),
        (lambda: RNN.apply(PARAMS, XS, resets=np.eye(2, 5)), "reset"),
        (lambda: jax.vmap(total)(XS), "vmap"),
        (lambda: jax.grad(lambda xs: jax.vmap(total)(xs).sum())(XS), "vmap"),
        (lambda: jax.jacrev(lambda xs: RNN.apply(PARAMS, xs)[1])(XS), "vmap"),
        (lambda: jax.grad(lambda xs: jax.grad(total)(xs).sum())(XS), "second derivatives"),
        (lambda: jax.pmap(total)(XS[:1]), "shard_map or pmap"),
        (
            lambda: jax.eval_shape(total, jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 5, 3"), "f")),
            "symbolic",
        ),
    ],
)
def test_what_it_cannot_run_is_refused_with_the_reason(call, reason):
    with pytest.raises(Refusal, match=f"implementation='cudnn' cannot run this call: .*{reason}"):
        jax.eval_shape(call)


def test_a_layer_that_has_run_outside_a_shard_map_is_still_refused_inside():
    mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))
    jax.eval_shape(lambda xs: total(xs), XS)
    with pytest.raises(Refusal, match="shard_map"):
        jax.eval_shape(jax.shard_map(total, mesh=mesh, in_specs=jax.P(), out_specs=jax.P()), XS)


def trace(rnn, *shape, **options):
    xs = jax.ShapeDtypeStruct(shape, np.float32)
    jax.eval_shape(lambda xs: rnn.apply(rnn.init(KEY, shape[-1]), xs, **options), xs)


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ((2, 70_000, 3), {}, "65535 steps.*70000"),
        ((65_536, 2, 3), {"time_major": True}, "65535 steps.*65536"),
        ((2**10, 2**10, 2**11), {}, "elements.*2147483648"),
        ((2**10, 2**10, 2**9, 1), {}, "elements.*2147483648"),  # The input fits, and the output does not.
    ],
)
def test_a_call_beyond_cudnns_sizes_is_refused(shape, options, reason):
    with pytest.raises(Refusal, match=reason):
        trace(RNN, *shape, **options)


def test_the_limit_on_steps_applies_to_one_call_and_not_to_the_batch(calls):
    trace(RNN, 2, 65_535, 3)
    trace(RNN, 70_000, 2, 3)
    trace(dataclasses.replace(RNN, checkpoint_every=35_000), 2, 70_000, 3)
    assert len(calls) >= 3


@pytest.mark.parametrize(
    ("found", "reason"),
    [
        (Machine("cpu"), "NVIDIA GPU.*cpu"),
        (Machine("cuda", (9, 0), None), "could not be read"),
        (Machine("cuda", (9, 0), (8, 9, 7)), "cuDNN 9"),
        (Machine("cuda", (7, 0), (9, 11, 0)), "compute capability"),
    ],
)
def test_a_machine_that_cannot_run_it_is_refused(found, reason, monkeypatch):
    monkeypatch.setattr(machine, "current", lambda: found)
    with pytest.raises(Refusal, match=reason):
        total(XS)


def describe(monkeypatch, versions, **attributes):
    """What is found of a GPU whose CUDA plugin has this `_versions` module, or none."""
    monkeypatch.setattr(machine, "_CUDA_PLUGINS", ("absent_plugin", "json"))
    monkeypatch.setitem(sys.modules, "json._versions", versions)
    client = types.SimpleNamespace(platform_version="PJRT C API\ncuda 13000")
    return machine.describe(type("Device", (), {"client": client, "platform": "gpu", **attributes})())


@pytest.mark.parametrize(("number", "version"), [(91902, (9, 19, 2)), (8907, (8, 9, 7))])
def test_the_version_is_the_one_loaded_and_not_the_one_built_against(number, version, monkeypatch):
    versions = types.SimpleNamespace(cudnn_get_version=lambda: number, cudnn_build_version=lambda: 90800)
    assert describe(monkeypatch, versions, compute_capability="9.0") == Machine("cuda", (9, 0), version)


@pytest.mark.parametrize(
    ("versions", "attributes"),
    [
        (None, {"compute_capability": "9.0"}),
        (types.SimpleNamespace(), {"compute_capability": "9.0"}),
        (types.SimpleNamespace(cudnn_get_version=lambda: "9.19.0"), {"compute_capability": "9.0"}),
        (types.SimpleNamespace(cudnn_get_version=lambda: 91900), {}),
    ],
    ids=["_versions", "cudnn_get_version", "its result", "compute_capability"],
)
def test_a_private_name_that_changes_leaves_the_default_path_working(versions, attributes, monkeypatch):
    found = describe(monkeypatch, versions, **attributes)
    monkeypatch.setattr(machine, "current", lambda: found)
    (choice,) = rnnkit.explain(rnnkit.LSTM(4).apply, PARAMS, XS)
    assert choice.implementation == "xla"
    with pytest.raises(Refusal, match="could not be read"):
        jax.eval_shape(total, XS)


def test_a_jax_without_the_experimental_call_is_refused(monkeypatch):
    monkeypatch.delattr(jax_rnn, "lstm")
    with pytest.raises(Refusal, match=r"jax\.experimental\.rnn"):
        trace(RNN, 7, 7, 7)  # No other test has traced this shape.


def test_it_is_not_the_default_even_where_it_can_run():
    (choice,) = rnnkit.explain(rnnkit.LSTM(4).apply, PARAMS, XS)
    assert choice.implementation == "xla"
    assert "not been verified on hardware" in choice.passed_over["cudnn"]
