"""The audit finds each planted reuse, and nothing in sound models."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import rnnkit
from rnnkit import rng
from tests.support.helpers import KEY, assert_equal, normal, random_params

RNN = rnnkit.GRU(3, input_dropout_rate=0.5)
PARAMS, XS = random_params(RNN, 3), jnp.asarray(normal(0, 4, 6, 3))


def layer(xs, key=KEY, **keywords):
    return RNN.apply(PARAMS, xs, key=key, **keywords)[1]


def audited(function, *args):
    with rng.audit() as report:
        function(*args)
    return report


def two_chunks(xs, carried):
    lengths = jnp.array([3, 1, 0, 2])  # The padding of the first chunk has the positions of the second.
    carry, first = RNN.apply(PARAMS, xs[:, :3], key=KEY, seq_lengths=lengths)
    second = layer(xs[:, 3:], initial_carry=carry if carried else None)
    return rng.dropout(KEY, first, 0.5, seq_lengths=lengths) + rng.dropout(
        KEY, second, 0.5, start=carry.position
    )


def stream_scan(xs):
    body = rng.remat(lambda stream, xs, _: (layer(xs, stream.next("a")), None))
    return rng.scan(body, rng.Stream(0), xs, length=3)[0]


def gradient(function):
    return jax.grad(lambda xs: (function(xs) ** 2).sum())


SOUND = {
    "plain": (layer, 24),
    "grad of remat": (gradient(jax.checkpoint(layer)), 24),
    "jit of grad of nested remat": (jax.jit(gradient(jax.checkpoint(jax.checkpoint(layer)))), 24),
    "grad of grad of remat": (gradient(gradient(jax.checkpoint(layer))), 24),
    "jacfwd": (jax.jacfwd(layer), 24),
    "grad of rng.scan of rng.remat": (jax.jit(gradient(stream_scan)), 72),
    "padded chunks": (lambda xs: two_chunks(xs, carried=True), 36),
    "microbatches with ids": (lambda xs: (layer(xs[:2]), layer(xs[2:], example_ids=[2, 3])), 24),
    "vmap with ids": (lambda xs: jax.vmap(lambda xs, n: layer(xs, example_ids=n))(xs, jnp.arange(4)), 24),
    "the branch not taken": (lambda xs: lax.cond(xs[0, 0, 0] < 9, layer, lambda xs: -layer(xs), xs), 24),
}

FAULTY = {
    "one key for two layers": (lambda xs: layer(layer(xs)), 24),
    "the same under grad of remat": (jax.jit(gradient(jax.checkpoint(lambda xs: layer(layer(xs))))), 24),
    "a key closed over by a scan": (
        gradient(lambda xs: lax.scan(lambda xs, _: (layer(xs), None), xs, length=2)[0]),
        24,
    ),
    "chunks without the carry": (lambda xs: two_chunks(xs, carried=False), 6),
    "microbatches without ids": (lambda xs: lax.map(layer, xs.reshape(2, 2, 6, 3)), 12),
    "repeated ids": (lambda xs: layer(xs, example_ids=[0, 1, 2, 2]), 6),
    "repeated ids under vmap": (
        lambda xs: jax.vmap(lambda xs, n: layer(xs, example_ids=n))(xs, jnp.arange(4) // 2),
        12,
    ),
    "steps without start": (lambda xs: [rng.dropout(KEY, xs[:, t], 0.5) for t in range(2)], 4),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_model_has_no_reuse(name):
    function, masks = SOUND[name]
    assert str(audited(function, XS)) == f"{masks} masks, none reused"


@pytest.mark.parametrize("name", FAULTY)
def test_a_planted_reuse_is_found(name):
    function, masks = FAULTY[name]
    assert sum(reuse.masks for reuse in audited(function, XS).reuses) == masks


def test_a_report_names_both_lines_and_the_draw():
    @jax.jit
    def model(xs):
        key = rng.Stream(0).next("encoder")
        _, hidden = RNN.apply(PARAMS, xs, key=key)
        return RNN.apply(PARAMS, hidden, key=key)[1]

    expected = model(XS)  # Compiled before the audit, and without its logging.
    with rng.audit() as report:
        assert_equal(model(XS), expected)
    first = model.__wrapped__.__code__.co_firstlineno + 3
    sites = tuple(f"{__file__}:{line}, input of layer 0, draw 0 of 'encoder'" for line in (first, first + 1))
    assert report.reuses == [rng.Reuse(tuple(sorted(sites)), masks=24, example_id=0, position=0)]
    assert sites[0] in str(report)
    assert "callback" not in model.lower(XS).as_text()
