"""One key gives one mask, however the work is cut up."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from tests.support import oracle
from tests.support.helpers import (
    KEY,
    assert_close,
    assert_equal,
    identity_params,
    normal,
    parts,
    random_params,
)

ONES = np.ones((4, 6, 16), np.float32)


@pytest.fixture(scope="module")
def show():
    """A layer whose outputs on `ONES` are 0 or 4: the product of two masks."""
    rnn = rnnkit.Elman(16, activation="relu", num_layers=2, dropout_rate=0.5, input_dropout_rate=0.5)
    params = identity_params(rnn, 16)
    whole = rnn.apply(params, ONES, key=KEY)[1]
    assert set(np.unique(whole)) == {0, 4}
    return rnn, params, whole


def test_the_oracles_threefry_gives_the_published_vector():
    words = oracle.threefry((0x13198A2E, 0x03707344), 0x243F6A88, 0x85A308D3)
    assert tuple(map(int, words)) == (0xC4923A9C, 0x483DF7A0)


@pytest.mark.parametrize(
    "options", [{"bidirectional": True, "num_layers": 2}, {"reverse": True, "num_layers": 3}]
)
def test_masks_are_the_documented_function_of_their_address(options):
    rnn = rnnkit.Elman(5, input_dropout_rate=0.2, dropout_rate=0.4, **options)
    params, xs, ids = random_params(rnn, 3), normal(0, 3, 6, 3), [7, 2**32 - 1, 0]
    mask, resets = normal(1, 3, 6) < 0.7, normal(2, 3, 6) > 1
    carry, ys = rnn.apply(params, xs, key=KEY, example_ids=ids, mask=mask, resets=resets)

    zeros = {name: np.zeros(part.shape) for name, part in parts(carry).items()}
    rates = oracle.Options((0, 7), rnn.reverse, dropout_rate=0.4, input_dropout_rate=0.2)
    assert_close(
        (parts(carry), ys), oracle.run("tanh", params, xs, zeros, zeros, mask, resets, rates, ids)[:2]
    )


def test_a_key_gives_the_same_result_each_time_and_another_key_does_not(show):
    rnn, params, whole = show
    for _ in range(3):
        assert (rnn.apply(params, ONES, key=jax.random.key(8))[1] != whole).any()
        assert_equal(rnn.apply(params, ONES, key=KEY)[1], whole)


def test_jit_time_major_and_legacy_keys_change_nothing(show):
    rnn, params, whole = show
    assert_equal(jax.jit(rnn.apply)(params, ONES, key=jax.random.PRNGKey(7))[1], whole)
    assert_equal(rnn.apply(params, ONES.swapaxes(0, 1), key=KEY, time_major=True)[1].swapaxes(0, 1), whole)
    assert_equal(rnn.apply(params, ONES.reshape(2, 2, 6, 16), key=KEY)[1].reshape(ONES.shape), whole)


def test_chunks_and_steps_get_the_masks_of_the_whole(show):
    rnn, params, whole = show
    carry, first = rnn.apply(params, ONES[:, :2], key=KEY)
    _, second = rnn.apply(params, ONES[:, 2:], key=KEY, initial_carry=carry.replace(h=carry.h * 0))
    assert_equal(jnp.concatenate([first, second], axis=1), whole)
    _, ys = jax.lax.scan(
        lambda c, x: rnn.step(params, c, x, key=KEY), rnn.initialize_carry(4), ONES.swapaxes(0, 1)
    )
    assert_equal(ys.swapaxes(0, 1), whole)


def test_padding_on_either_side_holes_and_resets_move_no_mask(show):
    rnn, params, whole = show
    real = np.array([0, 0, 1, 1, 1, 0, 1, 1, 1, 0], bool)
    _, ys = rnn.apply(
        params, np.ones((4, 10, 16), "f"), key=KEY, mask=np.tile(real, (4, 1)), resets=np.eye(4, 10, 3)
    )
    assert_equal(ys[:, real], whole)


def test_microbatches_and_vmap_with_ids_get_the_masks_of_the_whole(show):
    rnn, params, whole = show

    def run(xs, ids):
        return rnn.apply(params, xs, key=KEY, example_ids=ids)[1]

    assert_equal(run(ONES[:2], [3, 1]), whole[np.array([3, 1])])
    assert_equal(jax.vmap(run)(ONES, jnp.arange(4)), whole)


def test_the_backward_pass_uses_the_forward_mask(show):
    rnn, params, whole = show
    assert_equal(
        jax.jit(jax.grad(lambda xs: jax.checkpoint(rnn.apply)(params, xs, key=KEY)[1].sum()))(ONES), whole
    )


def test_deterministic_turns_dropout_off_and_rate_one_drops_everything(show):
    rnn, params, _ = show
    assert_equal(rnn.apply(params, ONES, deterministic=True, key=KEY)[1], ONES)
    everything = dataclasses.replace(rnn, dropout_rate=1)
    total, gradient = jax.jit(jax.value_and_grad(lambda xs: everything.apply(params, xs, key=KEY)[1].sum()))(
        ONES
    )
    assert (total, gradient.any()) == (0, False)


def test_keys_of_four_words_work(show):
    rnn, params, _ = show
    first, second = (rnn.apply(params, ONES, key=jax.random.key(seed, impl="rbg"))[1] for seed in (0, 1))
    assert (first != second).any()
    assert 0.15 < (first != 0).mean() < 0.35


def test_dropout_is_never_silently_off_or_shared(show):
    rnn, params, _ = show
    with pytest.raises(ValueError, match=r"pass key=.*deterministic=True"):
        rnn.apply(params, ONES)
    with pytest.raises(ValueError, match="needs example_ids"):
        jax.vmap(lambda xs: rnn.apply(params, xs, key=KEY))(ONES)
    with pytest.raises(ValueError, match="neither example_ids nor key"):
        jax.vmap(lambda xs: rnn.apply(params, xs, key=KEY, example_ids=0))(ONES)
    microbatches = ONES.reshape(2, 2, 6, 16)
    with pytest.raises(ValueError, match="neither example_ids nor key"):
        jax.vmap(jax.grad(lambda xs: rnn.apply(params, xs, key=KEY)[1].sum()))(microbatches)
    inner = jax.vmap(lambda xs, ids: rnn.apply(params, xs, key=KEY, example_ids=ids))
    with pytest.raises(ValueError, match="neither example_ids nor key"):
        jax.vmap(lambda xs: inner(xs, jnp.arange(2)))(microbatches)


def test_vmap_over_keys_or_parameters_needs_no_ids(show):
    rnn, params, whole = show
    keys = jnp.stack([KEY, jax.random.key(8)])
    assert_equal(
        jax.vmap(lambda xs, key: rnn.apply(params, xs, key=key)[1])(np.stack([ONES] * 2), keys)[0], whole
    )
    ensemble = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), params)
    assert_equal(jax.vmap(lambda params: rnn.apply(params, ONES, key=KEY)[1])(ensemble)[1], whole)


def test_dropout_rate_with_one_layer_warns_at_the_callers_line():
    with pytest.warns(UserWarning, match="input_dropout_rate") as caught:
        rnnkit.GRU(4, dropout_rate=0.5)
    assert caught[0].filename == __file__
