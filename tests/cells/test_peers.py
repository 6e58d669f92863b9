"""The built-in cells against other people's implementations, in values and gradients.

Each peer is a function of our parameters, so that its gradients come in our layout.
"""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from tests.support.helpers import KEY, assert_close, normal, random_like

pytestmark = [pytest.mark.slow, pytest.mark.parametrize(("steps", "tolerance"), [(17, 1e-5), (4096, 1e-4)])]
LOOPS = "native", "xla", "reference"


def check(rnn, paths, peer_vjp, shape, tolerance):
    initial = rnn.init(KEY, shape[-1])["layer_0"]["forward"]
    weights = jax.tree.map(np.add, jax.device_get(initial), random_like(initial, scale=0.1))
    xs, d_ys = normal(1, *shape), normal(2, *shape[:-1], rnn.out_features)
    expected = peer_vjp(weights, xs, d_ys)
    for path in paths:
        layer = dataclasses.replace(rnn, implementation=path)
        ours = jax_vjp(lambda weights, xs, layer=layer: layer.apply({"layer_0": {"forward": weights}}, xs)[1])
        assert_close({path: ours(weights, xs, d_ys)}, {path: expected}, tolerance)


def jax_vjp(function):
    @jax.jit
    def vjp(weights, xs, d_ys):
        ys, pull = jax.vjp(function, weights, xs)
        return ys, pull(d_ys)

    return vjp


@pytest.fixture
def torch():
    """In float64: in float32, minGRU's sums of logarithms lose more than the tolerance."""
    torch = pytest.importorskip("torch")
    torch.set_default_dtype(torch.float64)
    yield torch
    torch.set_default_dtype(torch.float32)


def torch_vjp(torch, function):
    def vjp(weights, xs, d_ys):
        leaves = jax.tree.map(lambda array: torch.tensor(array).double().requires_grad_(), (weights, xs))
        ys = function(*leaves)
        ys.backward(torch.tensor(d_ys).double())
        return ys.detach().numpy(), jax.tree.map(lambda leaf: leaf.grad.numpy(), leaves)

    return vjp


def test_mingru_matches_mingru_pytorch(torch, steps, tolerance):
    module = pytest.importorskip("minGRU_pytorch").minGRU(6)

    def theirs(weights, xs):
        candidate_first = weights["kernel"].roll(6, -1).T
        return torch.func.functional_call(module, {"to_hidden_and_gate.weight": candidate_first}, (xs,))

    rnn = rnnkit.MinGRU(6, positive=True, use_bias=False)
    check(rnn, (*LOOPS, "parallel"), torch_vjp(torch, theirs), (2, steps, 6), tolerance)


def test_lru_matches_lru_pytorch(torch, steps, tolerance):
    module = pytest.importorskip("LRU_pytorch").LRU(3, 4, 7)

    def theirs(weights, xs):
        named = {name: weights[name] for name in ("nu_log", "theta_log", "gamma_log")} | {"D": weights["D"].T}
        named |= {name: torch.complex(weights[f"{name}_re"], weights[f"{name}_im"]).T for name in "BC"}
        return torch.func.functional_call(module, named, (xs,))

    rnn = rnnkit.LRU(4, state_size=7, r_min=0.5, r_max=0.99)
    check(rnn, (*LOOPS, "parallel"), torch_vjp(torch, theirs), (1, steps, 3), tolerance)


def test_slstm_matches_xlstm(torch, steps, tolerance):
    cells = pytest.importorskip("xlstm.blocks.slstm.cell")
    config = cells.sLSTMCellConfig(6, num_heads=2, backend="vanilla", dtype="float32", output_shape="BSH")
    module = cells.sLSTMCell(config)

    def theirs(weights, xs):
        blocks = weights["recurrent_kernel"].reshape(3, 4, 2, 3).permute(2, 1, 3, 0).reshape(2, 12, 3)
        named = {"_recurrent_kernel_": blocks, "_bias_": weights["bias"]}
        return torch.func.functional_call(module, named, (xs @ weights["kernel"],))[0]

    check(rnnkit.SLSTM(6, num_heads=2), LOOPS, torch_vjp(torch, theirs), (1, steps, 3), tolerance)


def test_convlstm_matches_flax(steps, tolerance):
    def theirs(weights, xs):
        def reorder(array):
            i, f, g, o = jnp.split(array, 4, axis=-1)
            return jnp.concatenate([i, g, f, o], axis=-1)

        weights = jax.tree.map(reorder, weights)
        cell = {
            "ih": {"kernel": weights["kernel"], "bias": weights["bias"]},
            "hh": {"kernel": weights["recurrent_kernel"], "bias": -np.repeat(np.float32([0, 0, 1, 0]), 2)},
        }  # Flax adds 1 to the forget gate at every step.
        return nn.RNN(nn.ConvLSTMCell(2, (3, 2))).apply({"params": {"cell": cell}}, xs)

    check(rnnkit.ConvLSTM(2, (3, 2)), LOOPS[1:], jax_vjp(theirs), (2, steps, 4, 3, 3), tolerance)


@jax.numpy_rank_promotion("allow")
def test_convlstm_matches_keras(steps, tolerance):
    layer = pytest.importorskip("keras").layers.ConvLSTM1D(2, 4, padding="same", return_sequences=True)
    layer.build(shape := (2, steps, 5, 3))

    def theirs(weights, xs):
        ordered = [weights[variable.name] for variable in layer.trainable_variables]
        return layer.stateless_call(ordered, layer.non_trainable_variables, xs)[0]

    check(rnnkit.ConvLSTM(2, (4,)), LOOPS[1:], jax_vjp(theirs), shape, tolerance)
