"""Each assertion passes on a sound model, and fails on one with its fault planted."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from rnnkit import rng, testing
from tests.support.helpers import KEY, normal, random_params

RNN = rnnkit.LSTM(4, num_layers=2, dropout_rate=0.5)
PARAMS, XS = random_params(RNN, 3), normal(0, 4, 4, 3)


def model(xs, ids=None, key=KEY):
    return {"steady": 2 * xs, "noisy": RNN.apply(PARAMS, xs, key=key, example_ids=ids)[1]}


def with_python_counter():
    counter = itertools.count()
    return lambda xs: model(xs, key=jax.random.key(next(counter)))


def test_repeatable():
    testing.assert_repeatable(lambda xs: (model(xs, key=rng.Stream(0).next("a")), KEY), XS)
    with pytest.raises(AssertionError, match=r"result\['noisy'\] differs on repeat 1"):
        testing.assert_repeatable(with_python_counter(), XS)


def test_repeatable_is_exact_and_refuses_nan_and_nothing():
    values = iter([1.0, 1.0, 1.0000001])
    with pytest.raises(AssertionError, match="repeat 2"):
        testing.assert_repeatable(lambda: next(values))
    with pytest.raises(AssertionError, match="nan"):
        testing.assert_repeatable(lambda: jnp.nan)
    with pytest.raises(ValueError, match="must return arrays"):
        testing.assert_repeatable(lambda: None)
    testing.assert_repeatable(lambda: jnp.array([-jnp.inf, 1]))


def test_variants():
    testing.assert_same_across_variants(model, XS)
    with pytest.raises(AssertionError, match=r"result\['noisy'\] differs .* with_jit"):
        testing.assert_same_across_variants(
            lambda xs: model(xs, key=jax.random.key(int(isinstance(xs, jax.core.Tracer)))), XS
        )


def test_chunks():
    def run(carry, xs):
        return RNN.apply(PARAMS, xs, initial_carry=carry, key=KEY)

    def rewinding(carry, xs):
        final, ys = run(RNN.initialize_carry(4, h=carry[0], c=carry[1]), xs)
        return (final.h, final.c), ys

    zeros = RNN.initialize_carry(4)
    testing.assert_same_in_chunks(run, zeros, XS)
    testing.assert_same_in_chunks(run, zeros, XS, sizes=[3])
    with pytest.raises(AssertionError, match=r"result\['carry'\]\[0\] differs in chunks of 1"):
        testing.assert_same_in_chunks(rewinding, (zeros.h, zeros.c), XS)
    with pytest.raises(ValueError, match="sizes"):
        testing.assert_same_in_chunks(run, zeros, XS, sizes=[4])


def test_microbatches():
    testing.assert_same_in_microbatches(model, XS)
    with pytest.raises(AssertionError, match=r"result\['noisy'\] differs in microbatches of 1"):
        testing.assert_same_in_microbatches(lambda xs, ids: model(xs), XS)
    with pytest.raises(ValueError, match="axis 0"):
        testing.assert_same_in_microbatches(lambda xs, ids: xs.sum(), XS)


def test_implementations(monkeypatch):
    def gradients(implementation):
        rnn = rnnkit.LSTM(4, num_layers=2, dropout_rate=0.5, implementation=implementation)
        return jax.grad(lambda params: rnn.apply(params, XS, key=KEY)[1].sum())(PARAMS)

    def forgets_the_bias(recurrence, operands, schedule):
        return rnnkit.backends.reference.run(recurrence, operands._replace(bias=None), schedule)

    testing.assert_same_across_implementations(gradients)
    monkeypatch.setitem(
        rnnkit.backends.BACKENDS, "faulty", rnnkit.backends.dispatch.Backend(forgets_the_bias)
    )
    with pytest.raises(
        AssertionError, match=r"\['layer_0'\]\['forward'\]\['bias'\] differs with implementation='faulty'"
    ):
        testing.assert_same_across_implementations(gradients)


@pytest.mark.parametrize(("dtype", "passes", "fails"), [(np.float32, 5e-6, 2e-5), (jnp.bfloat16, 8e-3, 3e-2)])
def test_the_tolerance_follows_the_dtype(dtype, passes, fails):
    def off_by(error):
        return lambda name: jnp.array(1 if name == "reference" else 1 + error, dtype)

    testing.assert_same_across_implementations(off_by(passes))
    with pytest.raises(AssertionError, match="1 of 1 entries"):
        testing.assert_same_across_implementations(off_by(fails))


def test_wide_complex_and_masked_results():
    values = itertools.count()
    with pytest.raises(AssertionError, match="repeat 1"):
        testing.assert_repeatable(lambda: np.float64(1 + 1e-12 * next(values)))
    testing.assert_same_across_implementations(lambda name: jnp.array(1j + 1e-6 * (name == "xla")))
    with pytest.raises(AssertionError, match="1 of 2 entries"):
        testing.assert_same_across_implementations(lambda name: jnp.array([-1e9, 1.0 + (name == "xla")]))


def test_a_cell_is_checked_on_the_native_path_too(monkeypatch):
    native = rnnkit.backends.BACKENDS["native"]

    def forgets_the_bias(recurrence, operands, masks):
        return native.run(recurrence, operands._replace(bias=None), masks)

    monkeypatch.setitem(rnnkit.backends.BACKENDS, "native", native._replace(run=forgets_the_bias))
    with pytest.raises(AssertionError, match="differs with implementation='native'"):
        testing.assert_valid_cell(rnnkit.ElmanCell(7), in_features=5)
