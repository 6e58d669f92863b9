"""LayerNorm's gradient is its derivative, and the default biases keep that finite on silence."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from tests.support import oracle
from tests.support.helpers import KEY, LAYERS, assert_close, normal, parts, random_params


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("cell", "implementation"), [("lstm", None), ("gru", "xla"), ("tanh", "reference")])
def test_the_gradient_at_a_zero_frame_and_a_zero_state_is_the_derivative(cell, implementation):
    rnn = LAYERS[cell](4, layer_norm=True, param_dtype=np.float64, implementation=implementation)
    params, state = random_params(rnn, 3), jax.device_get(parts(rnn.initialize_carry(1)))
    xs, flags = normal(0, 1, 3, 3, dtype=np.float64) * [[[1], [0], [1]]], np.ones((1, 3), bool)

    def ours(xs, h):
        return jnp.sin(rnn.apply(params, xs, initial_carry=rnn.initialize_carry(1, h=h))[1]).sum()

    def theirs(xs, h):
        return np.sin(oracle.run(cell, params, xs, state | {"h": h}, state, flags, ~flags)[1]).sum()

    def slopes(function, at):
        return np.reshape(
            [oracle.slope(function, at, d.reshape(at.shape)) for d in np.eye(at.size)], at.shape
        )

    expected = slopes(lambda xs: theirs(xs, state["h"]), xs), slopes(lambda h: theirs(xs, h), state["h"])
    assert_close(jax.jit(jax.grad(ours, (0, 1)))(xs, state["h"]), expected, 1e-9)


@pytest.mark.parametrize(
    ("cell", "padded"),
    [("lstm", False), ("gru", False), ("gru_before", False), ("tanh", False), ("lstm", True)],
)
def test_gradients_stay_finite_over_silence_and_without_biases_over_padding(cell, padded):
    rnn = LAYERS[cell](16, layer_norm=True, use_bias=not padded)
    xs = np.concatenate([np.zeros((200, 3), "f"), normal(0, 5, 3)])
    mask = xs.any(-1) if padded else None
    gradient = jax.jit(jax.grad(lambda params, xs: rnn.apply(params, xs, mask=mask)[1][:, 0].sum(), (0, 1)))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient(rnn.init(KEY, 3), xs)))


@pytest.mark.parametrize("interface", ["functional", "linen", "nnx"])
def test_only_the_default_bias_of_a_normalizing_layer_is_noisy(interface):
    def bias(**options):
        if interface == "functional":
            params = rnnkit.Elman(16, **options).init(KEY, 3)
        elif interface == "linen":
            params = rnnkit.linen.Elman(16).clone(**options).init(KEY, np.ones((1, 3), "f"))["params"]
        else:
            nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
            params = rnnkit.nnx.Elman(3, 16, rngs=nnx.Rngs(0), **options).params
        return np.asarray(params["layer_0"]["forward"]["bias"])

    assert 0.25 < bias(layer_norm=True).std() < 0.75
    assert not bias(layer_norm=True, bias_init=jax.nn.initializers.zeros).any()
    assert not bias().any()
