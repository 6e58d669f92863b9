"""Half-precision operands, with float32 sums, gates and state."""

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from tests.support.conformance import check_sums_are_wide
from tests.support.helpers import KEY, LAYERS, assert_close, normal, random_params, with_gradients

halves = pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])


def gradient_of_the_sum(rnn, weights, xs):
    def total(weights, xs):
        return rnn.apply({"layer_0": {"forward": weights}}, xs)[1].astype(np.float32).sum()

    return jax.jit(jax.grad(total))(weights, xs)


@halves
def test_gates_and_state_are_float32(half, implementation):
    zeros = jax.nn.initializers.zeros
    rnn = rnnkit.LSTM(
        2,
        forget_bias=7,
        kernel_init=zeros,
        recurrent_kernel_init=zeros,
        dtype=half,
        implementation=implementation,
    )
    start = rnn.initialize_carry((), c=np.ones((1, 2)))
    carry, ys = rnn.apply(rnn.init(KEY, 1), np.zeros((200, 1)), initial_carry=start)
    np.testing.assert_allclose(carry.c, 0.8334, atol=1e-4)
    assert (ys.dtype, carry.h.dtype, carry.c.dtype) == (half, np.float32, np.float32)


@pytest.mark.parametrize(("half", "cell"), [(jnp.bfloat16, "lstm"), (jnp.float16, "gru_before")])
def test_half_parameters_initialise_and_their_carry_is_accepted_back(half, cell):
    rnn = LAYERS[cell](4, param_dtype=half)
    params, xs = rnn.init(KEY, 3), normal(0, 2, 5, 3).astype(half)
    assert {leaf.dtype for leaf in jax.tree.leaves(params)} == {np.dtype(half)}
    carry, ys = rnn.apply(params, xs)
    again, _ = jax.lax.scan(lambda carry, x: rnn.step(params, carry, x), carry, xs.swapaxes(0, 1))
    assert_close(again, rnn.apply(params, xs, initial_carry=carry)[0], 1e-2)
    assert (ys.dtype, again.h.dtype) == (half, np.float32)
    assert jax.eval_shape(rnn.apply, params, xs.astype(np.float32))[1].dtype == np.float32


@halves
def test_operands_are_rounded_and_sums_are_not(half, implementation):
    check_sums_are_wide(half, implementation)


@pytest.mark.parametrize(
    ("half", "steps", "rows"), [(jnp.bfloat16, 4099, 17), (jnp.float16, 4099, 17), (jnp.float16, 3, 70001)]
)
def test_gradients_sum_in_float32_over_time_and_rows(half, implementation, steps, rows):
    """The sums are beyond float16's range, and beyond either type's precision."""
    rnn = rnnkit.Elman(1, activation="relu", dtype=half, implementation=implementation)
    weights = {
        "kernel": np.ones((1, 1), "f"),
        "recurrent_kernel": np.zeros((1, 1), "f"),
        "bias": np.zeros(1, "f"),
    }
    xs = np.ones((rows, steps, 1), half)
    gradients = gradient_of_the_sum(rnn, weights, xs)
    expected = {"kernel": steps * rows, "bias": steps * rows, "recurrent_kernel": (steps - 1) * rows}
    assert {name: gradient.item() for name, gradient in gradients.items()} == expected


def test_half_parameters_get_gradients_summed_in_float32(implementation):
    rnn = rnnkit.Elman(1, activation="relu", implementation=implementation)
    weights = {"kernel": [[1]], "recurrent_kernel": [[0]], "bias": [0]}
    weights = {name: jnp.array(value, jnp.bfloat16) for name, value in weights.items()}
    xs = jnp.ones((1024, 1), jnp.bfloat16)
    gradients = gradient_of_the_sum(rnn, weights, xs)
    assert gradients["kernel"].item() == gradients["bias"].item() == 1024  # bfloat16 sums stop at 256.


@pytest.mark.parametrize(
    ("half", "tolerance", "cell"), [(jnp.bfloat16, 3e-2, "lstm"), (jnp.float16, 4e-3, "gru_before")]
)
def test_half_precision_stays_near_float32(half, tolerance, cell, implementation):
    def run(dtype):
        rnn = LAYERS[cell](8, dtype=dtype, implementation=implementation)
        return with_gradients(rnn.apply, (0, 1))(random_params(rnn, 5), normal(0, 4, 20, 5))

    assert_close(run(half), run(None), tolerance)


def dots(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from dots(inner)


@pytest.mark.parametrize("cell", ["lstm", "gru_before"])
def test_every_matmul_of_the_xla_path_has_half_operands_float32_sums_and_the_layers_precision(cell):
    rnn = LAYERS[cell](4, dtype=jnp.bfloat16, precision="highest", implementation="xla")
    program = with_gradients(rnn.apply, (0, 1)).trace(random_params(rnn, 3), normal(0, 8, 5, 3))
    found = list(dots(program.jaxpr.jaxpr))
    assert len(found) >= 6
    for dot in found:
        assert [v.aval.dtype for v in (*dot.invars, *dot.outvars)] == [jnp.bfloat16, jnp.bfloat16, np.float32]
        assert dot.params["precision"] == (jax.lax.Precision.HIGHEST,) * 2


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("half", "rows"), [(jnp.bfloat16, 1), (jnp.bfloat16, 2), (jnp.bfloat16, 8), (jnp.float16, 2)]
)
@pytest.mark.parametrize("implementation", ["native", "xla"])
def test_operands_that_a_cpu_holds_in_float32_are_still_rounded(half, rows, implementation):
    """Cotangents are rounded only to bfloat16."""
    rnn = rnnkit.Elman(1, activation="relu", use_bias=False, dtype=half, implementation=implementation)
    params = {"kernel": np.float32([[0.7]]), "recurrent_kernel": np.float32([[0.9]])}
    xs = abs(normal(0, rows, 6, 1))

    def rounded(array):
        return array.astype(half).astype(np.float32)

    h, d_h, d_xs = np.zeros((rows, 1), np.float32), np.ones((rows, 1), np.float32), []
    for t in range(6):
        h = rounded(xs[:, t]) * rounded(params["kernel"]) + rounded(h) * rounded(params["recurrent_kernel"])
        d_h = rounded(d_h) if half == jnp.bfloat16 else d_h
        d_xs, d_h = [d_h * rounded(params["kernel"]), *d_xs], d_h * rounded(params["recurrent_kernel"])

    def final(xs):
        return rnn.apply({"layer_0": {"forward": params}}, xs)[0].h[0]

    assert_close(
        jax.jit(lambda xs: (final(xs), jax.grad(lambda xs: final(xs).sum())(xs)))(xs),
        (h, np.stack(d_xs, 1)),
        1e-6,
    )


def test_float16_gradients_need_no_loss_scaling_inside_the_layer(implementation):
    def gradients(dtype):
        rnn = rnnkit.LSTM(8, dtype=dtype, implementation=implementation)
        gradient = jax.jit(jax.grad(lambda p, scale: scale * rnn.apply(p, normal(0, 4, 20, 5))[0].h.sum()))
        return [gradient(random_params(rnn, 5), scale) for scale in (1e-8, 1e6)]

    assert_close(gradients(jnp.float16), gradients(None), 4e-3)


@pytest.mark.usefixtures("x64")
def test_a_carry_like_float64_inputs_fits_a_scan():
    rnn = rnnkit.GRU(4)
    params, xs = random_params(rnn, 3), normal(0, 5, 2, 3, dtype=np.float64)
    stepped = jax.lax.scan(lambda c, x: rnn.step(params, c, x), rnn.initialize_carry(2, like=xs[0]), xs)
    assert_close(stepped, rnn.apply(params, xs, time_major=True), 1e-13)


@pytest.mark.usefixtures("x64")
def test_float32_layers_stay_float32_under_x64():
    rnn = rnnkit.LSTM(4, num_layers=2, dropout_rate=0.5)
    params, xs = jax.eval_shape(lambda: rnn.init(KEY, 3)), normal(0, 2, 5, 3)
    run = with_gradients(lambda p: rnn.apply(p, xs, key=KEY, seq_lengths=[5, 2], resets=np.eye(2, 5)))
    gradients, result = run.eval_shape(params)
    assert {leaf.dtype.name for leaf in jax.tree.leaves((params, result, gradients))} == {"float32", "int32"}
