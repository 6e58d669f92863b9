"""The kernels that draw and apply masks give the bits of the portable code."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from rnnkit.backends.native import dropout
from rnnkit.rng import bits, masks
from tests.support import mock_xla, oracle
from tests.support.helpers import KEY, assert_close, assert_equal, normal, random_params, with_gradients
from tests.support.programs import kernel_calls

WORDS = np.uint32(0xFEDC_BA98), np.uint32(7)
PATH = (bits.Tag.ZONEOUT, 3), bits.address_of("h")


def words(seed, *shape):
    return np.random.default_rng(seed).integers(2**32, size=shape, dtype=np.uint32)


def dropped(module, xs, ids, counters):
    return module.drop(xs, module.draw(WORDS, PATH, ids, counters, xs.shape[-1], 0.3), 0.3)


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_odd_sizes_match_the_oracle_on_guarded_buffers(lanes, monkeypatch):
    monkeypatch.setattr(dropout, "_TASK", 1)
    monkeypatch.setattr(dropout, "_WORTH_A_THREAD", 1)
    site = functools.reduce(lambda key, address: oracle.threefry(key, *address), PATH, WORDS)
    cases = [  # The shapes of the inputs, and of the counters.
        ((1, 1, 1), (1, 1)),
        ((3, 13, 37), (3, 13)),
        ((5, 7, 16), (5, 1)),
        ((7, 19, 3), (1, 19)),
        ((2, 3, 11, 21), (2, 1, 11)),
    ]
    with mock_xla.vectors_of(lanes), mock_xla.guarded(3) as pool:
        for (shape, rows), pool.schedule in zip(cases, mock_xla.SCHEDULES, strict=True):
            xs, ids, counters = normal(0, *shape), words(1, *rows), words(2, *rows)
            keys = oracle.threefry(site, bits.Tag.EXAMPLE, ids[..., None])
            keep = oracle.threefry(keys, counters[..., None], np.arange(shape[-1]))[0] >= round(0.3 * 2**32)
            xs = np.where(keep, xs, np.nan)
            found = jax.jit(functools.partial(dropped, dropout))(xs, ids, counters)
            assert_equal(found, np.where(keep, xs * np.float32(1 / 0.7), 0))
    assert max(plan.workers for plan in pool.plans) == 3


@pytest.mark.parametrize("rate", [1e-12, 0.1, 0.9, 1 - 1e-12])
def test_a_mask_without_ids_is_the_portable_one_at_any_rate(rate):
    def draw(module):
        return jax.jit(lambda key: module.draw(key, PATH, None, jnp.arange(401), 333, rate))(WORDS)

    assert_equal(draw(dropout), draw(masks))


TRANSFORMS = {
    "gradient": lambda f: jax.grad(lambda *args: (f(*args) ** 2).sum()),
    "tangent": lambda f: lambda xs, *rest: jax.jvp(lambda xs: f(xs, *rest), (xs,), (xs + 1,)),
    "second derivative": lambda f: jax.hessian(lambda *args: (f(*args) ** 2).sum()),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(lambda *args: (f(*args) ** 2).sum())),
    "vmap over inputs": lambda f: (
        lambda xs, *rest: jax.vmap(lambda xs: f(xs, *rest), 2)(jnp.stack([xs, -xs], 2))
    ),
    "vmap over ids": lambda f: (
        lambda xs, ids, at: jax.vmap(f, (None, 0, None))(xs, jnp.stack([ids, ids + 1]), at)
    ),
    "vmap over nothing": lambda f: lambda *args: jax.vmap(f)(*(array[None][:0] for array in args)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_see_the_portable_functions(name):
    arguments = normal(0, 3, 2, 5), words(1, 1, 2), words(2, 1, 2)
    found, expected = (
        jax.jit(TRANSFORMS[name](functools.partial(dropped, module)))(*arguments)
        for module in (dropout, masks)
    )
    assert_close(found, expected, 1e-6)


def test_a_native_layer_draws_each_mask_once_and_exports_without_kernels():
    rates = {
        f"{kind}_rate": 0.3 for kind in ("input_dropout", "recurrent_dropout", "weight_dropout", "zoneout")
    }
    rnn = rnnkit.GRU(4, **rates)
    params, xs = random_params(rnn, 3), normal(0, 2, 5, 3)
    run = with_gradients(lambda xs: rnn.apply(params, xs, key=KEY))
    lowered, exported = run.lower(xs), jax.export.export(run)(xs)
    assert sum(line.endswith("xi1>") for line in (c.split(" loc(")[0] for c in kernel_calls(lowered))) == 4
    assert not kernel_calls(exported.mlir_module())
    assert_close(lowered.compile()(xs), exported.call(xs))
