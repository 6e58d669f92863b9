"""Layers, parameter trees and carries as values."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from tests.support.helpers import KEY, assert_equal, normal, random_params


def test_layers_are_frozen_hashable_shorthands():
    rnn = rnnkit.GRU(4, reset_after=False, dtype="bfloat16")
    assert {rnn} == {rnnkit.RNN(rnnkit.GRUCell(4, reset_after=False), dtype=jnp.bfloat16)}
    assert pickle.loads(pickle.dumps(rnn)) == rnn
    assert rnn != rnnkit.GRU(4, dtype="bfloat16")
    with pytest.raises(AttributeError):
        rnn.num_layers = 2


def test_the_parameter_tree():
    def shapes(rnn):
        return jax.tree.map(jnp.shape, jax.eval_shape(lambda: rnn.init(KEY, 3)))

    def gru(in_features):
        weights = {
            "kernel": (in_features, 12),
            "recurrent_kernel": (4, 12),
            "bias": (12,),
            "candidate_bias": (4,),
        }
        return {"forward": weights, "backward": weights}

    assert shapes(rnnkit.GRU(4, num_layers=2, bidirectional=True)) == {"layer_0": gru(3), "layer_1": gru(8)}
    bare = {"layer_0": {"forward": {"kernel": (3, 12), "recurrent_kernel": (4, 12)}}}
    assert shapes(rnnkit.GRU(4, use_bias=False, reverse=True)) == bare
    assert "candidate_bias" not in shapes(rnnkit.GRU(4, reset_after=False))["layer_0"]["forward"]


def test_initial_values_are_drawn_gate_by_gate():
    params = rnnkit.LSTM(64, num_layers=2, bidirectional=True, forget_bias=2).init(KEY, 128)
    weights = [direction for layer in params.values() for direction in layer.values()]
    blocks = [block for w in weights for block in np.split(np.asarray(w["recurrent_kernel"]), 4, axis=1)]
    for block in blocks:
        np.testing.assert_allclose(block.T @ block, np.eye(64), atol=1e-5)
    assert len({block.tobytes() for block in blocks}) == 16
    np.testing.assert_allclose(weights[0]["kernel"].std(), 128**-0.5, rtol=0.03)
    np.testing.assert_array_equal(weights[0]["bias"], np.repeat([0, 2, 0, 0], 64))


def test_a_carry_is_no_pair_and_replace_keeps_its_counters():
    rnn = rnnkit.LSTM(4, num_layers=2)
    carry, _ = rnn.apply(
        random_params(rnn, 3), normal(0, 2, 5, 3), seq_lengths=[5, 2], resets=np.eye(2, 5, 1)
    )
    with pytest.raises(TypeError, match=r"carry\.h"):
        _h, _c = carry
    changed = carry.replace(h=carry.c)
    assert_equal((changed.h, changed.c), (carry.c, carry.c))
    assert (changed.position.tolist(), changed.segment.tolist()) == ([5, 2], [1, 0])
    assert_equal(pickle.loads(pickle.dumps(carry)), carry)
    assert not hasattr(rnnkit.GRU(4).initialize_carry(2), "c")


def test_a_state_given_in_half_precision_is_held_in_float32():
    carry = rnnkit.LSTM(4).initialize_carry(2, h=np.ones((1, 2, 4), jnp.bfloat16))
    assert carry.h.dtype == carry.replace(c=np.ones((1, 2, 4), np.float16)).c.dtype == np.float32


def test_a_carry_can_be_donated_step_after_step():
    rnn = rnnkit.LSTM(4, num_layers=2)
    params, carry, xs = random_params(rnn, 3), rnn.initialize_carry(2), normal(0, 2, 3, 3)
    step = jax.jit(rnn.step, donate_argnums=1)
    for t in range(3):
        carry, _ = step(params, carry, xs[:, t])
    np.testing.assert_allclose(carry.c, rnn.apply(params, xs)[0].c, atol=1e-6)
