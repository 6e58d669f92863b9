"""Options as attributes, static flags in the constructor, and Flax's tools."""

import jax
import numpy as np
import pytest

import rnnkit
from tests.support.helpers import KEY, assert_close, assert_equal, normal

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

XS = normal(0, 2, 5, 3)


def make(**options):
    return rnnkit.nnx.Elman(3, 4, rngs=nnx.Rngs(0), **options)


def assign(layer):
    layer.input_dropout_rate = 0.0


@pytest.mark.parametrize(
    "change",
    [
        assign,
        nnx.jit(assign),
        lambda layer: layer.set_attributes(input_dropout_rate=0.0),
        lambda layer: nnx.view(layer, input_dropout_rate=0.0),
    ],
    ids=["assignment", "under nnx.jit", "set_attributes", "view"],
)
def test_a_new_rate_takes_effect_after_a_jitted_call(change):
    layer, run = make(input_dropout_rate=0.5), nnx.jit(lambda layer: layer(XS))
    assert (run(layer) != make()(XS)).any()
    layer = change(layer) or layer
    assert layer.input_dropout_rate == 0
    assert_close(run(layer), make()(XS))


def test_a_view_leaves_the_layer_alone_and_refuses_a_typo():
    layer = make(input_dropout_rate=0.5)
    assert (nnx.view(layer, input_dropout_rate=0.1).input_dropout_rate, layer.input_dropout_rate) == (
        0.1,
        0.5,
    )
    assert "input_dropout_rate" in nnx.view_info(layer)
    with pytest.raises(ValueError, match="dropuot"):
        nnx.view(layer, dropuot=0.1)


def test_options_of_the_cell_and_new_dropout_take_effect():
    layer = make()
    layer.activation, layer.input_dropout_rate = "relu", 0.5
    assert_equal(layer(XS, key=KEY), make(activation="relu", input_dropout_rate=0.5)(XS, key=KEY))
    with pytest.raises(ValueError, match="no RNG stream"):
        layer(XS)
    with pytest.raises(ValueError, match="from 0 to 1"):
        layer.input_dropout_rate = 2


def test_an_option_that_made_the_parameters_cannot_change():
    layer = rnnkit.nnx.LSTM(3, 4, rngs=nnx.Rngs(0))
    changes = {"in_features": 5, "features": 5, "num_layers": 2, "bidirectional": True, "use_bias": False}
    changes |= {"layer_norm": True, "forget_bias": 0, "param_dtype": "bfloat16", "cell": rnnkit.GRUCell(4)}
    changes |= {"kernel_init": jax.nn.initializers.zeros, "functional": rnnkit.LSTM(5)}
    for name, value in changes.items():
        with pytest.raises(AttributeError, match=f"{name} cannot change"):
            setattr(layer, name, value)
        setattr(layer, name, getattr(layer, name))
    assert (layer.functional, layer.in_features) == (rnnkit.LSTM(4), 3)


def test_the_constructor_takes_every_static_flag_and_a_call_overrides_it():
    layer = make(time_major=True, return_carry=True, deterministic=True, input_dropout_rate=0.5)
    expected = rnnkit.Elman(4).apply(layer.params, XS, time_major=True, return_states=True)
    assert_close(nnx.remat(lambda layer: layer(XS))(layer), expected[:2])
    assert_equal(make(time_major=True, return_states=True)(XS), expected)
    assert_equal(layer(XS, time_major=False, return_carry=False), make()(XS))
    with pytest.raises(TypeError, match="time_major"):
        make(time_major=1)


@pytest.mark.parametrize("flops", [False, True])
def test_tabulate(flops):
    class Model(nnx.Module):
        def __init__(self):
            self.encoder = make(input_dropout_rate=0.5)

        def __call__(self, xs):
            return self.encoder(xs, seq_lengths=np.array([5, 2]))

    table = nnx.tabulate(Model(), XS, compute_flops=flops, console_kwargs={"width": 200})
    assert all(text in table for text in ("encoder", "Elman", "[2,5,4]", "32 "))
