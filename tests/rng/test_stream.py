"""The stream, its ledger, and the errors for a stream out of place."""

import copy
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from rnnkit import rng
from tests.support import oracle
from tests.support.helpers import assert_equal


def words(key):
    return jax.random.key_data(key).tolist()


def noise(stream, x):
    return x + jax.random.uniform(stream.next("noise"), jnp.shape(x))


def test_keys_are_the_documented_function_of_seed_step_site_and_count():
    for seed in (0, 5, 2**40 + 3):
        stream = rng.Stream(seed, 9)
        for site, count in [("a", 0), ("b", 0), ("a", 1), ("é", 0), ("a", 2)]:
            assert (
                words(stream.next(site))
                == words(rng.replay(seed, 9, site, count))
                == oracle.draw(seed, 9, site, count)
            )
    assert stream.ledger == {"a": 3, "b": 1, "é": 1}
    assert str(stream.ledger) == "site  draws\na         3\nb         1\né         1"


@pytest.mark.parametrize("seed", [5, np.int32(5), jnp.uint32(5), jax.random.key(5), jax.random.PRNGKey(5)])
def test_every_form_of_a_seed_traced_or_not_gives_one_key(seed):
    def first(seed, step):
        return rng.Stream(seed, step).next("a")

    assert words(first(seed, 2)) == words(jax.jit(first)(seed, 2)) == oracle.draw(5, 2, "a", 0)


@pytest.mark.usefixtures("x64")
def test_a_traced_seed_of_64_bits_keeps_its_high_word():
    assert words(jax.jit(lambda seed: rng.replay(seed, 0, "a"))(2**40 + 3)) == oracle.draw(
        2**40 + 3, 0, "a", 0
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rng.Stream(-1), ValueError, "seed"),
        (lambda: rng.Stream(0.5), TypeError, "seed"),
        (lambda: rng.Stream(None), TypeError, "seed"),
        (lambda: rng.Stream(0, 2**32), ValueError, "step"),
        (lambda: rng.Stream(0, 1.0), TypeError, "step"),
        (lambda: rng.Stream(0, [1, 2]), ValueError, "step"),
        (lambda: rng.Stream(0).next(3), TypeError, "site"),
        (lambda: rng.replay(0, 0, "a", -1), ValueError, "draw"),
        (lambda: rng.jit(noise)(jax.random.key(0), 1.0), TypeError, "rng.Stream"),
        (lambda: rng.jit(noise, static_argnums=0), ValueError, "argument 0 is the stream"),
        (lambda: rng.scan(lambda s, c, x: c, rng.Stream(0), 0.0, length=2), TypeError, "pair"),
        (lambda: copy.deepcopy(rng.Stream(0)), rng.StreamError, r"save \(seed, step\)"),
        (
            lambda: rng.while_loop(lambda x: x < 0, noise, rng.Stream(0), 1.0, max_steps=2**32),
            ValueError,
            "max_steps",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "leak",
    [
        lambda s: jax.jit(lambda x: noise(s, x))(1.0),
        lambda s: jax.jit(noise)(s, 1.0),
        lambda s: jax.jit(noise, static_argnums=0)(s, 1.0),
        lambda s: lax.scan(lambda x, _: (noise(s, x), None), 1.0, length=2),
        lambda s: lax.scan(lambda s, _: (s, None), s, length=2),
        lambda s: lax.cond(True, lambda x: noise(s, x), lambda x: x, 1.0),
        lambda s: jax.vmap(lambda x: noise(s, x))(jnp.ones(2)),
        lambda s: jax.grad(lambda x: noise(s, x))(1.0),
        lambda s: jax.checkpoint(lambda x: rng.jit(noise)(s, x))(1.0),
        lambda s: jax.eval_shape(lambda: noise(s, 1.0)),
        lambda s: rng.jit(lambda inner: jax.jit(lambda: noise(inner, 1.0))())(s),
    ],
)
def test_a_leak_into_a_raw_transform_names_the_fix_and_loses_nothing(leak):
    stream = rng.Stream(0)
    with pytest.raises(rng.StreamError, match=r"Use rng\.jit, rng\.scan"):
        leak(stream)
    assert words(stream.next("noise")) == oracle.draw(0, 0, "noise", 0)


def test_a_stream_cannot_be_used_outside_its_scope():
    outer, escaped = rng.Stream(0), []
    with pytest.raises(rng.StreamError, match="not the outer one"):
        rng.jit(lambda inner: outer.next("a"))(outer)
    rng.remat(lambda inner: escaped.append(inner))(outer)
    with pytest.raises(rng.StreamError, match="has returned"):
        escaped[-1].next("a")
    jax.jit(lambda step: escaped.append(rng.Stream(0, step)))(0)
    with pytest.raises(rng.StreamError, match="boundary"):
        escaped[-1].next("a")


def test_draws_that_depend_on_python_state_are_refused():
    traces = []

    def fickle(stream, x):
        traces.append(None)
        return noise(stream, x) if len(traces) == 1 else x

    with pytest.raises(rng.StreamError, match="two traces"):
        rng.jit(fickle)(rng.Stream(0), 1.0)


def test_a_counter_cannot_wrap_around():
    stream = rng.Stream(0)
    rng.while_loop(lambda x: x < 0, noise, stream, 1.0, max_steps=2**32 - 1)
    with pytest.raises(rng.StreamError, match="4294967296 draws"):
        stream.next("noise")


def test_eval_shape_records_and_consumes_nothing():
    stream = rng.Stream(0)
    stream.next("noise")
    shape, ledger = rng.eval_shape(lambda s, x: noise(s, noise(s, x)), stream, x=jnp.ones(3))
    assert (shape.shape, ledger, stream.ledger) == ((3,), {"noise": 2}, {"noise": 1})


def test_jit_keeps_one_record_for_each_static_argument_and_shape():
    @rng.jit(static_argnames="train")
    def block(stream, xs, train):
        return [noise(stream, x) for x in xs] if train else xs

    stream = rng.Stream(0)
    for size, train, total in [(2, False, 0), (2, True, 2), (3, True, 5), (2, False, 5), (2, True, 7)]:
        block(stream, jnp.ones(size), train)
        assert stream.ledger.get("noise", 0) == total
    assert_equal(
        rng.remat(block, static_argnums=2)(stream, jnp.ones(1), True),
        [1 + jax.random.uniform(rng.replay(0, 0, "noise", 7))],
    )


def test_transforms_do_not_keep_functions_alive():
    def body(stream, x):
        return noise(stream, x)

    rng.jit(body)(rng.Stream(0), 1.0)
    reference = weakref.ref(body)
    del body
    gc.collect()
    assert reference() is None
