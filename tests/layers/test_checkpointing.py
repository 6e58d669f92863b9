"""`checkpoint_every` saves memory, and changes nothing else."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from tests.support.helpers import KEY, REGULARIZED, assert_close, normal, random_params, score, with_gradients

XS = normal(0, 2, 7, 3)


@functools.cache
def compiled_gradient(rnn, steps):
    def loss(params, xs):
        return (rnn.apply(params, xs, key=KEY)[1] ** 2).sum()

    xs = jax.ShapeDtypeStruct((8, steps, 64), "float32")
    return jax.jit(jax.grad(loss, (0, 1))).lower(random_params(rnn, 64), xs).compile()


@pytest.mark.optimized
@pytest.mark.parametrize(
    "rnn",
    [
        rnnkit.LSTM(64),
        pytest.param(rnnkit.GRU(64), marks=pytest.mark.slow),
        pytest.param(rnnkit.LSTM(64, **REGULARIZED), marks=pytest.mark.slow),
    ],
    ids=["lstm", "gru", "regularized"],
)
def test_a_long_sequence_needs_a_fifth_of_the_memory_of_the_plain_scan(rnn):
    def memory(**options):
        layer = dataclasses.replace(rnn, **options)
        return compiled_gradient(layer, 10_000).memory_analysis().temp_size_in_bytes

    for implementation in (None, "xla"):
        assert memory(checkpoint_every=100, implementation=implementation) <= memory(implementation="xla") / 5


@pytest.mark.optimized
def test_a_bidirectional_layer_keeps_little_but_its_outputs_and_their_gradient():
    compiled = compiled_gradient(rnnkit.GRU(64, bidirectional=True, checkpoint_every=100), 10_000)
    outputs = np.float32().nbytes * 8 * 10_000 * 128
    assert compiled.memory_analysis().temp_size_in_bytes <= 2.1 * outputs


@pytest.mark.optimized
@pytest.mark.parametrize("every", [None, 100])
def test_memory_grows_no_faster_than_time_and_the_program_does_not_grow(every):
    short, long = (
        compiled_gradient(rnnkit.LSTM(64, checkpoint_every=every), steps) for steps in (10_000, 100_000)
    )
    assert long.memory_analysis().temp_size_in_bytes <= 10 * short.memory_analysis().temp_size_in_bytes
    assert long.as_text().count(" = ") <= 1.1 * short.as_text().count(" = ")


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda p: jax.jvp(jax.grad(f), (p,), (p,)),
        lambda f: jax.grad(lambda p: sum(jnp.vdot(g, g) for g in jax.tree.leaves(jax.grad(f)(p)))),
        lambda f: lambda p: jax.vmap(jax.grad(f))(jax.tree.map(lambda a: jnp.stack([a, -a]), p)),
        lambda f: jax.grad(
            lambda p: jax.lax.scan(lambda t, _: (t + jax.checkpoint(f)(p), None), 0.0, length=2)[0]
        ),
    ],
    ids=["jvp of grad", "grad of grad", "vmap over parameters", "scan of checkpoint"],
)
def test_it_composes_with_transforms(transform):
    def result(**options):
        rnn = rnnkit.Elman(3, **options)
        return jax.jit(transform(lambda params: score(rnn.apply(params, XS[:, :6]))))(random_params(rnn, 3))

    assert_close(result(checkpoint_every=3), result(implementation="reference"))


@pytest.mark.parametrize(
    ("xs", "time_major"),
    [(XS[0], False), (normal(0, 7, 2, 1, 3), True), (XS[:0], False), (XS[:, :0], False), (XS > 0, False)],
    ids=["no batch", "time-major", "no rows", "no steps", "booleans"],
)
def test_it_takes_any_input(xs, time_major):
    def result(**options):
        rnn = rnnkit.Elman(3, reverse=True, **options)
        return with_gradients(lambda params: rnn.apply(params, xs, time_major=time_major))(
            random_params(rnn, 3)
        )

    assert_close(result(checkpoint_every=np.int64(3)), result(implementation="reference"))
