"""What the options promise, beyond the numbers that tests/backends/test_oracle.py checks."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from tests.support.helpers import KEY, LAYERS, assert_close, assert_equal, normal, parts, random_params, score


@pytest.mark.parametrize("cell", ["lstm", "gru", "tanh"])
def test_layer_norm_of_a_long_run_of_zeros_has_finite_gradients(cell):
    rnn = LAYERS[cell](8, layer_norm=True)

    def loss(params, xs, state):
        return rnn.apply(params, xs, initial_carry=rnn.initialize_carry(2, **state))[1][..., 0].sum()

    arguments = rnn.init(KEY, 3), np.zeros((2, 300, 3), "f"), parts(rnn.initialize_carry(2))
    gradients = jax.jit(jax.grad(loss, (0, 1, 2)))(*arguments)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    assert gradients[2]["h"].any()  # A learned initial state can leave zero.


def test_the_parameters_that_options_add():
    rnn = rnnkit.LSTM(4, layer_norm=True, projection_features=2, peepholes=True)
    weights = rnn.init(KEY, 2)["layer_0"]["forward"]
    assert jax.tree.map(jnp.shape, weights) == {
        "kernel": (2, 16),
        "recurrent_kernel": (2, 16),
        "bias": (16,),
        "input_scale": (16,),
        "recurrent_scale": (16,),
        "cell_scale": (4,),
        "cell_bias": (4,),
        "projection_kernel": (4, 2),
        "peepholes": (12,),
    }
    assert all((weights[f"{name}_scale"] == 1).all() for name in ("input", "recurrent", "cell"))
    assert not weights["peepholes"].any()


@pytest.mark.parametrize("time_major", [False, True])
def test_a_sequence_resumes_from_the_state_at_any_step(time_major):
    rnn = rnnkit.LSTM(4, num_layers=1 + time_major, zoneout_rate=0.3, recurrent_dropout_rate=0.3)
    params, axis = random_params(rnn, 3), 0 if time_major else 2
    flags = {"mask": normal(1, 2, 3, 6) > -0.7, "resets": normal(2, 2, 3, 6) > 0.7}
    inputs = jax.tree.map(lambda a: np.moveaxis(a, 2, axis), {"xs": normal(0, 2, 3, 6, 3), **flags})

    def take(tree, index):
        return jax.tree.map(lambda array: np.asarray(array).take(index, axis), tree)

    carry, ys, states = rnn.apply(params, **inputs, time_major=time_major, key=KEY, return_states=True)
    assert_equal(take(states, 5), carry)
    assert_equal(
        (states.position, states.segment), (inputs["mask"].cumsum(axis), inputs["resets"].cumsum(axis))
    )
    rest = rnn.apply(
        params, **take(inputs, [3, 4, 5]), initial_carry=take(states, 2), time_major=time_major, key=KEY
    )
    assert_close(rest, (carry, take(ys, [3, 4, 5])))


def test_truncation_equals_chunks_with_the_gradient_stopped_between_them():
    rnn = rnnkit.GRU(4)
    params, xs = random_params(rnn, 3), normal(0, 2, 6, 3)

    def in_chunks(params, xs):
        carry, outputs = rnn.initialize_carry(2), []
        for chunk in jnp.split(xs, [3], axis=1):
            carry, ys = rnn.apply(params, chunk, initial_carry=jax.lax.stop_gradient(carry))
            outputs.append(ys)
        return score((carry, jnp.concatenate(outputs, axis=1)))

    def at_once(params, xs):
        return score(dataclasses.replace(rnn, truncate_every=3).apply(params, xs))

    assert_close(*(jax.jit(jax.value_and_grad(f, (0, 1)))(params, xs) for f in (at_once, in_chunks)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dropout_mode": "locked"}, ValueError, "dropout_mode must be one of 'step', 'sequence'"),
        ({"zoneout_rate": 1.5}, ValueError, "zoneout_rate is a probability"),
        ({"recurrent_dropout_rate": -1}, ValueError, "recurrent_dropout_rate is a probability"),
        ({"weight_dropout_rate": "0.1"}, TypeError, "weight_dropout_rate must be a Python number"),
        ({"checkpoint_every": 0}, ValueError, "checkpoint_every must be at least 1"),
        ({"checkpoint_every": True}, TypeError, "checkpoint_every must be an integer"),
        ({"truncate_every": 2.0}, TypeError, "truncate_every must be an integer"),
        ({"projection_features": 0}, ValueError, "projection_features must be at least 1"),
        ({"layer_norm": 1}, TypeError, "layer_norm must be True or False"),
    ],
)
def test_a_bad_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        rnnkit.LSTM(4, **options)
