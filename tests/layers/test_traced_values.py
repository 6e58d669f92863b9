"""A value that is refused when it is known makes its row NaN when it is traced."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from rnnkit import rng
from tests.support.helpers import KEY, assert_close, normal, random_params

RNN = rnnkit.LSTM(4, input_dropout_rate=0.5)
PARAMS, XS = random_params(RNN, 3), normal(0, 2, 4, 3)


def apply(**keywords):
    carry, ys, history = RNN.apply(PARAMS, XS, key=KEY, return_states=True, **keywords)
    return carry.states, ys, history.states


def time_major(mask):
    carry, ys = RNN.apply(PARAMS, XS.swapaxes(0, 1), key=KEY, mask=mask.T, time_major=True)
    return carry.states, ys.swapaxes(0, 1)


def step(**keywords):
    carry, y = RNN.step(PARAMS, RNN.initialize_carry(2), XS[:, 0], key=KEY, **keywords)
    return carry.states, y


def dropout(**keywords):
    return rng.dropout(KEY, XS, 0.5, **keywords)


@pytest.mark.parametrize(
    ("function", "name", "good", "bad"),
    [
        (apply, "mask", [1.0, 0, 1, 1], [0, 0, 0, -1e9]),
        (apply, "resets", [0, 0, 1, 0], [1, 1, 2, 2]),
        (time_major, "mask", [1.0, 0, 1, 1], [1, 1, np.nan, 1]),
        (step, "mask", 1.0, 0.5),
        (step, "reset", 1, -1),
        (dropout, "mask", [1.0, 0, 1, 1], [0, 0, 0, -np.inf]),
        (dropout, "start", 5, -1),
    ],
)
def test_only_the_row_with_the_bad_value_is_nan(function, name, good, bad):
    with pytest.raises(ValueError, match=name):
        function(**{name: np.array([good, bad])})
    expected, traced = function(**{name: np.array([good, good])}), jax.jit(function)
    assert_close(traced(**{name: np.array([good, good])}), expected)
    actual = jax.device_get(traced(**{name: np.array([good, bad])}))
    assert_close(*(jax.tree.map(lambda leaf: np.asarray(leaf)[0], result) for result in (actual, expected)))
    assert all(np.isnan(leaf[1]).all() for leaf in jax.tree.leaves(actual))


@pytest.mark.parametrize("function", [apply, dropout])
def test_the_largest_ids_give_the_same_masks_when_jit_cuts_them_to_32_bits(function):
    ids = np.array([2**31, 2**32 - 1], np.int64)
    assert_close(jax.jit(function)(example_ids=ids), function(example_ids=ids))


def test_the_gradient_does_not_silently_omit_a_bad_row():
    gradient = jax.jit(
        jax.grad(lambda xs, mask: RNN.apply(PARAMS, xs, mask=mask, deterministic=True)[1].sum())
    )
    assert np.isnan(gradient(XS, np.array([[1] * 4, [2] * 4]))).all(axis=(1, 2)).tolist() == [False, True]


def test_types_that_hold_no_bad_value_need_no_check():
    def checks(dtype, id_dtype):
        flags, ids = np.ones((2, 4), dtype), np.arange(2, dtype=id_dtype)
        return "nan" in str(jax.make_jaxpr(apply)(mask=flags, resets=flags, example_ids=ids))

    assert (checks(bool, np.uint32), checks(np.float32, np.uint32)) == (False, True)


def test_numbers_past_32_bits_never_repeat_a_mask():
    def keys(step, draw):
        return jax.random.key_data(rng.replay(0, step, "a", draw))

    with jax.enable_x64():
        wide = np.array([3, 2**32 + 3])
        for name in ("example_ids", "start"):
            assert np.isnan(jax.jit(dropout)(**{name: wide})).all(axis=(1, 2)).tolist() == [False, True]
        for ids in (wide, np.array([3, -1])):
            assert np.isnan(jax.jit(apply)(example_ids=ids)[1]).all(axis=(1, 2)).tolist() == [False, True]
        drawn = jax.vmap(keys)(jnp.array([3, 2**32 + 3, 3 - 2**32, 3]), jnp.array([0, 0, 0, 2**32]))
        assert drawn[0].tolist() == keys(3, 0).tolist()
        assert len(np.unique(np.asarray(drawn), axis=0)) == 4
