"""A row's outputs and final state have the same bits however they are computed, and on every machine."""

import functools
import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from rnnkit.backends import native
from tests.support import mock_xla
from tests.support.cells import SLSTMCell
from tests.support.helpers import KEY, REGULARIZED, with_gradients

LAYERS = {
    "lstm": rnnkit.LSTM(67, implementation="native"),
    "gru with LayerNorm": rnnkit.GRU(37, layer_norm=True, reset_after=False, implementation="native"),
    "every dropout": rnnkit.LSTM(
        19, peepholes=True, projection_features=11, implementation="native", **REGULARIZED
    ),
    "a user's cell": rnnkit.RNN(SLSTMCell(21), implementation="native"),
    "newer cells": rnnkit.RNN(
        [
            rnnkit.MinGRUCell(35, positive=True),
            rnnkit.LRUCell(18, state_size=37),
            rnnkit.SLSTMCell(21, num_heads=3),
        ],
        implementation="native",
    ),
}
DIGESTS = {
    "lstm": "68618b65ae77e94d",
    "gru with LayerNorm": "f3bec54e71ca3c23",
    "every dropout": "b4b861d6cb92eb9c",
    "a user's cell": "d61c15e284a63f44",
    "newer cells": "78cf5bce7863e973",
}
ROWS, STEPS, FEATURES = 7, 9, 261


def numbers(seed, *shape):
    """Floats from -1/4 to 1/4 that need 22 bits. They are exact, so no library's rounding is in them."""
    integers = [(seed + n) ** 3 * 2654435761 % 8388593 - 2**22 for n in range(1, 1 + int(np.prod(shape)))]
    return np.array(integers, np.float32).reshape(shape) / np.float32(2**24)


XS = numbers(0, ROWS, STEPS, FEATURES)


@functools.cache
def layer_and_params(name):
    leaves, tree = jax.tree.flatten(jax.eval_shape(lambda: LAYERS[name].init(KEY, FEATURES)))
    params = [numbers(10**6 * (1 + index), *leaf.shape) for index, leaf in enumerate(leaves)]
    return LAYERS[name], tree.unflatten(params)


def digest(carry, ys, rows=slice(None)):
    names = sorted({name for state in carry.states for name in state})
    found = [state[name] for name in names for state in carry.states if name in state]
    arrays = [np.asarray(array)[rows] for array in (*found, ys)]
    assert all(np.isfinite(array).all() and array.any() for array in arrays)
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]


each_layer = pytest.mark.parametrize("name", LAYERS)


@each_layer
@pytest.mark.optimized
def test_the_stored_digest(name):
    rnn, params = layer_and_params(name)
    assert digest(*rnn.apply(params, XS, key=KEY)) == DIGESTS[name]


def test_the_check_at_first_use_passes():
    assert native.unavailable() is None


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_the_vector_width(lanes):
    with mock_xla.vectors_of(lanes):
        found = {
            name: digest(*rnn.apply(layer_and_params(name)[1], XS, key=KEY)) for name, rnn in LAYERS.items()
        }
    assert found == DIGESTS


@each_layer
def test_the_batch_around_a_row(name):
    rnn, params = layer_and_params(name)
    whole = rnn.apply(params, XS, key=KEY)
    for rows in [4], [6, 1]:
        assert digest(*rnn.apply(params, XS[rows], key=KEY, example_ids=rows)) == digest(*whole, rows)


@each_layer
def test_padding(name):
    rnn, params = layer_and_params(name)
    mask = np.random.default_rng(0).permuted(np.tile(np.arange(2 * STEPS) < STEPS, (ROWS, 1)), axis=1)
    xs = np.full((*mask.shape, FEATURES), np.nan, np.float32)
    xs[mask] = XS.reshape(-1, FEATURES)
    carry, ys = rnn.apply(params, xs, mask=mask, key=KEY)
    assert digest(carry, np.asarray(ys)[mask]) == DIGESTS[name]


@each_layer
def test_chunks_and_steps(name):
    rnn, params = layer_and_params(name)
    carry, first = rnn.apply(params, XS[:, :4], key=KEY)
    carry, middle = rnn.step(params, carry, XS[:, 4], key=KEY)
    carry, last = rnn.apply(params, XS[:, 5:], initial_carry=carry, key=KEY)
    assert digest(carry, np.concatenate([first, middle[:, None], last], 1)) == DIGESTS[name]


@each_layer
@pytest.mark.optimized
def test_jit_and_taking_a_gradient(name):
    rnn, params = layer_and_params(name)
    _, result = with_gradients(functools.partial(rnn.apply, key=KEY))(params, XS)
    assert digest(*result) == DIGESTS[name]


@each_layer
def test_vmap_over_rows_and_over_parameters(name):
    rnn, params = layer_and_params(name)
    by_row = jax.vmap(lambda xs, row: rnn.apply(params, xs, key=KEY, example_ids=row))(XS, np.arange(ROWS))
    assert digest(*by_row) == DIGESTS[name]
    members = jax.tree.map(lambda array: np.stack([-array, array]), params)
    by_member = jax.vmap(lambda params: rnn.apply(params, XS, key=KEY))(members)
    assert digest(*jax.tree.map(lambda array: np.asarray(array)[1], by_member)) == DIGESTS[name]


@pytest.mark.parametrize("workers", [1, 16])
def test_the_number_of_workers(workers, monkeypatch):
    monkeypatch.setattr("rnnkit.backends.native.plan._WORTH_A_THREAD", 1)
    with mock_xla.guarded(workers) as pool:
        found = {
            name: digest(*rnn.apply(layer_and_params(name)[1], XS, key=KEY)) for name, rnn in LAYERS.items()
        }
    assert found == DIGESTS
    assert {plan.groups for plan in pool.plans if plan.steps} == {min(workers, ROWS)}


@pytest.mark.optimized
def test_the_ratio_of_ppo_between_a_rollout_and_an_update_is_one():
    rnn, params = layer_and_params("lstm")
    xs, head = XS.swapaxes(0, 1), numbers(1, 67, 5)
    resets = np.random.default_rng(0).random((STEPS, ROWS)) < 0.2

    @jax.jit
    def rollout(params, xs):
        def act(carry, inputs):
            return rnn.step(params, carry, inputs[0], reset=inputs[1])

        return jax.lax.scan(act, rnn.initialize_carry((ROWS,)), (xs, resets))[1]

    def update(params, xs):
        return rnn.apply(params, xs, resets=resets, time_major=True)

    policy = jax.jit(lambda ys: jax.nn.log_softmax(ys @ head))  # XLA computes this, so the shapes must agree.
    _, (_, ys) = with_gradients(update)(params, xs)
    np.testing.assert_array_equal(jnp.exp(policy(ys) - policy(rollout(params, xs))), 1)
