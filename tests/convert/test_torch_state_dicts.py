"""Conversion with no other framework installed: state dicts of NumPy arrays, in and out."""

import functools
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from rnnkit.convert import from_flax, from_keras, from_torch, to_onnx, to_torch
from rnnkit.layers import keywords_of
from tests.support.convert_helpers import IN, XS, OwnCell, dtypes, random_layer, run
from tests.support.helpers import KEY, LAYERS, assert_close, assert_equal, normal, random_like, random_params

IN_TRAINING = {
    "dropout_rate": 0.5,
    "input_dropout_rate": 0.5,
    "recurrent_dropout_rate": 0.5,
    "weight_dropout_rate": 0.5,
    "dropout_mode": "sequence",
    "truncate_every": 2,
    "checkpoint_every": 2,
}


def state_dict(rnn, prefix=""):
    return to_torch(rnn, random_params(rnn, IN), prefix, as_numpy=True)


def zeros(gates):
    shapes = {"weight_ih": (gates, 1), "weight_hh": (gates, 1), "bias_ih": gates, "bias_hh": gates}
    return {f"{stem}_l0": np.zeros(shape, np.float32) for stem, shape in shapes.items()}


def test_a_grus_recurrent_candidate_bias_sits_inside_the_reset_product():
    weights = zeros(3)
    weights["bias_hh_l0"][2] = 2
    rnn, params = from_torch(weights)
    np.testing.assert_allclose(rnn.apply(params, np.zeros((1, 1)))[0].h, [[0.380797]], atol=1e-6)


def test_both_of_an_lstms_biases_count_and_no_forget_bias_is_added():
    weights = zeros(4)
    weights["bias_ih_l0"][2] = weights["bias_hh_l0"][2] = 0.5
    rnn, params = from_torch(weights)
    carry, _ = rnn.apply(params, np.zeros((1, 1)))
    np.testing.assert_allclose([carry.c.item(), carry.h.item()], [0.380797, 0.181700], atol=1e-6)
    assert params["layer_0"]["forward"]["bias"].tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize("seed", range(20))
def test_a_round_trip_gives_the_same_layer_and_the_same_bits(seed):
    cells = [LAYERS[name] for name in ("lstm", "gru", "tanh", "relu")]
    cells.append(functools.partial(rnnkit.LSTM, projection_features=1))
    rnn, in_features = random_layer(seed, cells, [{}, {"bidirectional": True}])
    shapes = jax.tree.map(lambda weight: np.zeros(weight.shape, np.float32), rnn.layout(in_features))
    params = random_like(shapes, seed)
    back = from_torch(to_torch(rnn, params, as_numpy=True), activation=getattr(rnn.cell, "activation", None))
    assert back[0] == rnn
    assert_equal(back[1], params)


def test_an_elman_state_dict_needs_its_activation():
    weights = state_dict(rnnkit.Elman(4))
    with pytest.raises(ValueError, match="activation='relu'"):
        from_torch(weights)
    with pytest.raises(ValueError, match="gelu"):
        from_torch(weights, activation="gelu")
    with pytest.raises(ValueError, match=r"activation='relu' is for an nn\.RNN"):
        from_torch(state_dict(rnnkit.GRU(4)), activation="relu")


def test_dropout_can_be_given_for_a_state_dict():
    rnn, _ = from_torch(state_dict(rnnkit.GRU(4, num_layers=2)), dropout_rate=0.25)
    assert rnn == rnnkit.GRU(4, num_layers=2, dropout_rate=0.25)


def test_more_than_ten_layers_keep_their_order():
    rnn = rnnkit.GRU(2, num_layers=12)
    params = random_like(jax.tree.map(lambda weight: np.zeros(weight.shape, np.float32), rnn.layout(IN)))
    assert_equal(from_torch(dict(sorted(to_torch(rnn, params, as_numpy=True).items())))[1], params)


CHECKPOINT = (
    state_dict(rnnkit.LSTM(4), "encoder.rnn")
    | state_dict(rnnkit.GRU(2), "encoder.rnn2")
    | state_dict(rnnkit.GRU(6), "decoder.rnn")
    | {"decoder.head.weight": normal(0, 2, 6)}
)


@pytest.mark.parametrize("wrapper", ["", "module.", "_orig_mod.", "module._orig_mod."])
@pytest.mark.parametrize("prefix", ["encoder.rnn", "encoder.rnn."])
def test_a_prefix_picks_one_layer_from_a_checkpoint(wrapper, prefix):
    checkpoint = {wrapper + key: value for key, value in CHECKPOINT.items()}
    for given in (prefix, wrapper + prefix):
        rnn, params = from_torch(checkpoint, given)
        assert rnn == rnnkit.LSTM(4)
        assert_equal(params, random_params(rnn, IN))


def test_a_nested_checkpoint_and_a_lone_wrapped_layer():
    nested = {"epoch": 3, "optimizer": {"state": {0: {"step": 1}}}, "model": CHECKPOINT}
    assert from_torch(nested, "model.decoder.rnn")[0] == rnnkit.GRU(6)
    assert from_torch(state_dict(rnnkit.GRU(4), "module.gru"))[0] == rnnkit.GRU(4)


@pytest.mark.parametrize(
    ("prefix", "message"),
    [
        ("", r"several .*'encoder\.rnn\.', 'encoder\.rnn2\.', 'decoder\.rnn\.'"),
        ("encoder", r"several .*'encoder\.rnn\.', 'encoder\.rnn2\.'\. "),
        ("decoder", r"'decoder\.head\.weight'.*prefix='decoder\.rnn\.'"),
        ("encoder.lstm", r"prefix='encoder\.lstm\.'.*'encoder\.rnn\.', 'encoder\.rnn2\.'"),
    ],
)
def test_a_wrong_prefix_lists_what_was_found(prefix, message):
    with pytest.raises(ValueError, match=message):
        from_torch(CHECKPOINT, prefix)


STACK = state_dict(rnnkit.LSTM(4, num_layers=2, bidirectional=True, projection_features=2))


@pytest.mark.parametrize("key", STACK)
def test_every_missing_or_misshapen_weight_is_named(key):
    with pytest.raises(ValueError, match=f"lacks the keys '{key}'"):
        from_torch({name: value for name, value in STACK.items() if name != key})
    for wrong in (STACK[key][None], STACK[key][:0]):
        with pytest.raises(ValueError, match=f"{key} must have"):
            from_torch(STACK | {key: wrong})
    with pytest.raises(ValueError, match=r"must have shape \(.*but has shape \("):
        from_torch(STACK | {key: STACK[key][1:]})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"norm.weight": normal(0, 4)}, ValueError, r"unknown keys 'norm\.weight'.*Found: 'weight_ih_l0'"),
        ({"weight_ih": normal(0, 12, 3)}, ValueError, "unknown keys 'weight_ih'"),
        ({"weight_ih_l2": normal(0, 12, 4)}, ValueError, "unknown keys 'weight_ih_l2'"),
        ({"weight_hh_l0_mask": normal(0, 12, 4)}, ValueError, "pass the module"),
        ({"weight_hh_l0": normal(0, 8, 4)}, ValueError, r"weight_hh_l0 must have .*\(8, 4\)"),
        ({"bias_hh_l0": np.zeros(12, np.int8)}, ValueError, "bias_hh_l0.*int8"),
        ({"bias_hh_l0": None}, TypeError, "bias_hh_l0 must be an array"),
    ],
)
def test_a_faulty_state_dict_is_refused(change, error, message):
    with pytest.raises(error, match=message):
        from_torch(state_dict(rnnkit.GRU(4)) | change)


def test_things_that_are_no_model_are_refused():
    with pytest.raises(TypeError, match="weights_only=True"):
        from_torch("model.pt")
    with pytest.raises(TypeError, match="prefix must be a string"):
        from_torch({}, None)
    with pytest.raises(ValueError, match=r"Found the keys 'fc\.0'.* and 76 more"):
        from_torch({f"fc.{number}": 0 for number in range(100)})
    with pytest.raises(TypeError, match="Keras 3 layer"):
        from_keras([])
    with pytest.raises(TypeError, match=r"from_flax\(module, variables\)"):
        from_flax({"params": {}})


def test_a_layer_of_keras_2_is_told_to_move_to_keras_3(monkeypatch):
    keras_2 = types.ModuleType("keras")
    keras_2.layers = types.SimpleNamespace(Layer=type("Layer", (), {}))
    monkeypatch.setitem(sys.modules, "keras", keras_2)
    with pytest.raises(TypeError, match=r"Keras 2.*set_weights"):
        from_keras(keras_2.layers.Layer())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_dtypes_and_their_bits_are_kept(dtype):
    rnn = rnnkit.GRU(4, param_dtype=dtype)
    params = random_like(
        jax.tree.map(lambda weight: np.zeros(weight.shape, jnp.dtype(dtype)), rnn.layout(IN))
    )
    back = from_torch(to_torch(rnn, params, as_numpy=True))
    assert (back[0], dtypes(back[1])) == (rnn, {dtype})
    assert_equal(back[1], params)
    assert_close(run(*back), run(rnnkit.GRU(4), jax.tree.map(lambda leaf: leaf.astype(np.float32), params)))


def test_parameters_share_no_memory_with_their_source():
    weights = {key: value.astype(np.float64) for key, value in state_dict(rnnkit.Elman(1)).items()}
    rnn, params = from_torch(weights, activation="tanh")
    exported = to_torch(rnn, params, as_numpy=True)
    for array in (*weights.values(), *exported.values()):
        array[...] = 0
    assert_equal(params, random_params(rnn, IN))


@pytest.mark.parametrize(
    ("export", "rnn", "message"),
    [
        (to_torch, rnnkit.GRU(4, reset_after=False), "reset_after=False"),
        (to_torch, rnnkit.GRU(4, reverse=True), "reverse=True"),
        (to_torch, rnnkit.LSTM(4, peepholes=True), "peepholes=True"),
        (to_torch, rnnkit.LSTM(4, activation="relu"), "activation='relu'"),
        (to_torch, rnnkit.Elman(4, activation="elu"), "activation='elu'"),
        (to_torch, rnnkit.GRU(4, gate_activation="hard_sigmoid"), "gate_activation='hard_sigmoid'"),
        (to_torch, rnnkit.LSTM(4, output_activation="relu"), "output_activation='relu'"),
        (to_torch, rnnkit.Elman(4, clip=3), "clip=3"),
        (to_torch, rnnkit.GRU(4, bidirectional=True, merge="sum"), "merge='sum'"),
        (to_torch, rnnkit.GRU(4, num_layers=2, residual=True), "residual=True"),
        (to_torch, rnnkit.LSTM([4, 2]), "a stack whose layers differ"),
        (to_torch, rnnkit.LSTM(4, projection_features=4), "projection_features below features=4"),
        (to_onnx, rnnkit.LSTM(4, projection_features=2), "projection_features=2"),
        *(
            (export, rnn, message)
            for export in (to_torch, to_onnx)
            for rnn, message in [
                (rnnkit.Elman(4, layer_norm=True), "layer_norm=True"),
                (rnnkit.GRU(4, zoneout_rate=0.1), "zoneout_rate=0.1"),
                (rnnkit.RNN(OwnCell(4)), "OwnCell"),
                (rnnkit.RNN([rnnkit.GRUCell(4), rnnkit.MinGRUCell(4)]), "MinGRUCell"),
                (rnnkit.ConvLSTM(4, (3,)), "ConvLSTMCell"),
            ]
        ),
    ],
)
def test_what_the_target_cannot_run_is_refused(export, rnn, message):
    with pytest.raises(ValueError, match=message):
        export(rnn, random_params(rnn, IN))


def test_every_option_is_exported_refused_or_without_effect_on_a_deterministic_call():
    """A new option has to be sorted into one of these before the exporters can be trusted with it."""
    exported = {"num_layers", "bidirectional", "use_bias", "dtype", "param_dtype", "activation"}
    refused_somewhere = {"reverse", "zoneout_rate", "layer_norm", "reset_after", "peepholes"}
    refused_somewhere |= {"projection_features", "gate_activation", "output_activation", "clip"}
    refused_somewhere |= {"merge", "residual"}
    not_in_the_maths = {
        "kernel_init",
        "recurrent_kernel_init",
        "bias_init",
        "forget_bias",
        "precision",
        "implementation",
    }
    classes = rnnkit.RNN, rnnkit.LSTMCell, rnnkit.GRUCell, rnnkit.ElmanCell
    options = {field.name for cls in classes for field in keywords_of(cls)}
    assert options == exported | refused_somewhere | not_in_the_maths | set(IN_TRAINING)
    plain = rnnkit.GRU(4, num_layers=2)
    trained, params = rnnkit.GRU(4, num_layers=2, **IN_TRAINING), random_params(plain, IN)
    assert_close(run(*from_torch(to_torch(trained, params, as_numpy=True))), run(trained, params))


def test_a_converted_layer_goes_into_linen():
    rnn, params = from_torch(STACK, dropout_rate=0.5)
    layer = rnnkit.linen.RNN.from_functional(rnn)
    assert_close(layer.apply({"params": params}, XS, key=KEY), rnn.apply(params, XS, key=KEY)[1])


def test_a_converted_layer_goes_into_nnx_and_comes_out_again():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rnn, params = from_torch(STACK, dropout_rate=0.5)
    layer = rnnkit.nnx.RNN.from_functional(rnn, params, rngs=nnx.Rngs(0))
    assert_close(layer(XS, key=KEY), rnn.apply(params, XS, key=KEY)[1])
    assert_equal(to_torch(layer.functional, layer.params, as_numpy=True), STACK)


@pytest.mark.parametrize("export", [to_torch, to_onnx])
def test_exporters_check_their_arguments(export):
    rnn = rnnkit.GRU(4)
    params = random_params(rnn, IN)
    with pytest.raises(ValueError, match="params must hold"):
        export(rnn, {"params": params})
    with pytest.raises(ValueError, match="must have shape"):
        export(rnnkit.GRU(5), params)
    with pytest.raises(TypeError, match=r"layer\.functional\(\)"):
        export(rnnkit.linen.GRU(4), params)


def test_numpy_state_dicts_load_no_other_framework():
    program = """if True:
        import sys, numpy, rnnkit.convert
        weights = {"weight_ih": numpy.ones((3, 2)), "weight_hh": numpy.ones((3, 1))}
        rnnkit.convert.to_torch(*rnnkit.convert.from_torch(weights), as_numpy=True)
        print({"flax", "torch", "keras", "onnx"} & sys.modules.keys())
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
