"""Keys that vary need no example ids. Where neither varies, the call is refused."""

import jax
import numpy as np
import pytest

import rnnkit
from rnnkit import rng
from tests.support.helpers import KEY, ONES, SHOW, assert_equal, identity_params

RNN = rnnkit.Elman(32, **SHOW)
PARAMS, KEYS = identity_params(RNN, 32), jax.random.split(KEY)
CALLS = {
    "apply": lambda key, xs, **ids: RNN.apply(PARAMS, xs, key=key, **ids)[1],
    "step": lambda key, xs, **ids: RNN.step(PARAMS, RNN.initialize_carry(()), xs[0], key=key, **ids)[1],
    "rng.dropout": lambda key, xs, **ids: rng.dropout(key, xs[0], 0.5, **ids),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_each_mapped_key_gives_the_masks_of_example_zero(call):
    expected = np.stack([call(key, ONES[0], example_ids=0) for key in KEYS])
    assert (expected[0] != expected[1]).any()
    assert_equal(jax.vmap(call, (0, None))(KEYS, ONES[0]), expected)
    assert_equal(jax.vmap(jax.jit(call))(KEYS, ONES), expected)


def test_mapped_keys_pass_through_a_gradient_and_are_audited():
    gradient = jax.grad(lambda key, xs: CALLS["apply"](key, xs).sum(), 1)
    with rng.audit() as report:
        masks = jax.vmap(gradient)(KEYS, ONES)
    assert_equal(masks, jax.vmap(CALLS["apply"])(KEYS, ONES))
    assert str(report) == "10 masks, none reused"


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize(
    "misuse",
    [
        lambda call: jax.jit(jax.vmap(call, (None, 0)))(KEY, ONES),
        lambda call: jax.jit(lambda key: jax.lax.map(lambda xs: call(key, xs), ONES))(KEY),
        lambda call: jax.vmap(jax.vmap(call, (0, None)), (None, 0))(KEYS, ONES),
        lambda call: jax.vmap(jax.vmap(call, (None, 0)), (0, None))(KEYS, ONES),
    ],
    ids=["vmap", "lax.map", "keys inside examples", "examples inside keys"],
)
def test_examples_that_share_a_key_are_refused(call, misuse):
    with pytest.raises(ValueError, match="example_ids"):
        misuse(call)
