"""The default path composes with JAX's transforms, and scales."""

import dataclasses
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import rnnkit
from tests.support import oracle
from tests.support.helpers import (
    KEY,
    LAYERS,
    assert_close,
    normal,
    random_like,
    random_params,
    score,
    with_gradients,
)

XS, LENGTHS = normal(0, 3, 6, 2), np.array([6, 4, 1], np.int32)
cells = pytest.mark.parametrize("cell", ["lstm", "gru", "gru_before"])


def square_norm(tree):
    return sum((leaf**2).sum() for leaf in jax.tree.leaves(tree))


def along(function, *args):
    return jax.jvp(function, args, random_like(args, 9))[1]


def stack(*trees):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def twice(tree):
    return stack(tree, jax.tree.map(lambda leaf: leaf * 0.5, tree))


def scanned(loss):
    return lambda p, xs: jax.lax.scan(
        lambda total, xs: (total + loss(p, xs * total), None), 1.0, twice(xs) / 9
    )[0]


def grad(function):
    return jax.grad(function, (0, 1))


def by_feature(f, p, xs):
    """A function of two numbers, for the transforms that map over every entry of their argument."""
    return lambda scales: f(p, xs * jnp.broadcast_to(scales, xs.shape))


def lanes(count, tree):
    return jax.tree.map(lambda leaf: leaf[:count], twice(tree))


def nested(f, outer, inner, *args):
    """`f` under two vmaps, each over the arguments with these numbers."""
    for numbers in (inner, outer):
        f = jax.vmap(f, [0 if number in numbers else None for number in range(3)])
        args = [twice(arg) if number in numbers else arg for number, arg in enumerate(args)]
    return f(*args)


def grad_of_nested(outer, inner):
    return lambda f, p, xs: grad(lambda *a: jnp.sin(nested(f, outer, inner, *a, 1.0)).sum())(p, xs)


def of_lanes(count):
    def transform(f, p, xs):
        def total(p, xs):
            mapped = jax.vmap(f, (None, 0))(p, lanes(count, xs)), jax.vmap(f, (0, None))(lanes(count, p), xs)
            return square_norm(mapped)

        return grad(total)(p, xs), jax.vmap(grad(f), (None, 0))(p, lanes(count, xs))

    return transform


PARAMS, INPUTS, MASKS = range(3)
SCALES = np.float32([1, 0.5])
TRANSFORMS = {  # Each takes `f(params, xs, density=1.0)`, whose last argument changes only the mask.
    "jvp": lambda f, p, xs: along(f, p, xs),
    "linearize": lambda f, p, xs: jax.linearize(f, p, xs)[1](*random_like((p, xs))),
    "jacfwd": lambda f, p, xs: jax.jacfwd(by_feature(f, p, xs))(SCALES),
    "jacrev": lambda f, p, xs: jax.jacrev(lambda *a: f(*a) ** jnp.arange(1, 4), (0, 1))(p, xs),
    "hessian": lambda f, p, xs: jax.hessian(by_feature(f, p, xs))(SCALES),
    "jvp of grad": lambda f, p, xs: along(grad(f), p, xs),
    "grad of jvp": lambda f, p, xs: grad(lambda *a: along(f, *a))(p, xs),
    "jvp of jvp": lambda f, p, xs: along(lambda *a: along(f, *a), p, xs),
    "grad of grad": lambda f, p, xs: grad(lambda *a: square_norm(grad(f)(*a)))(p, xs),
    "third derivative": lambda f, p, xs: jax.grad(lambda xs: jax.grad(jax.grad(lambda s: f(p, xs * s)))(0.9))(
        xs
    ),
    "grad of vmaps over inputs in params": grad_of_nested([PARAMS], [INPUTS]),
    "grad of vmaps over params in masks": grad_of_nested([MASKS], [PARAMS]),
    "grad of vmaps over masks in inputs": grad_of_nested([INPUTS], [MASKS]),
    "grad of vmaps over both in params": grad_of_nested([PARAMS], [PARAMS, INPUTS]),
    "vmap of grad": lambda f, p, xs: jax.vmap(grad(f), (None, 0))(p, twice(xs)),
    "vmaps of grad": lambda f, p, xs: nested(grad(f), [PARAMS], [INPUTS, MASKS], p, xs, 1.0),
    "vmap of size 1": of_lanes(1),
    "vmap of size 0": of_lanes(0),
    "grad of vmap of jvp": lambda f, p, xs: jax.grad(
        lambda d: jax.vmap(lambda d: jax.jvp(lambda xs: f(p, xs), (xs,), (d,))[1])(d).prod()
    )(twice(xs)),
    "grad of checkpoint": lambda f, p, xs: grad(jax.checkpoint(f))(p, xs),
    "grad of grad of checkpoint": lambda f, p, xs: grad(lambda *a: square_norm(grad(jax.checkpoint(f))(*a)))(
        p, xs
    ),
    "grad of scan": lambda f, p, xs: grad(scanned(f))(p, xs),
    "grad of grad of scan": lambda f, p, xs: grad(lambda *a: square_norm(grad(scanned(f))(*a)))(p, xs),
    "grad of cond": lambda f, p, xs: grad(
        lambda p, xs: jax.lax.cond(xs.max() < 9, f, lambda *_: jnp.zeros((), xs.dtype), p, xs)
    )(p, xs),
}
OPTIONS = [
    {},
    {"reverse": True},
    {"use_bias": False},
    {"layer_norm": True},
    {"truncate_every": 5},
    {"input_dropout_rate": 0.2},
    {"recurrent_dropout_rate": 0.2},
    {"weight_dropout_rate": 0.2},
    {"zoneout_rate": 0.2},
]
LARGE_OPTIONS = [{"bidirectional": True}, {"num_layers": 2}, {"checkpoint_every": 20}]
"""Each of these doubles the time that a case takes to compile."""


def check_a_draw(name, seed, options):
    """The default path in float32, and "xla" in float64, equal the reference in float64."""
    draw = random.Random(f"{name} {seed}")
    cell, batch = draw.choice(["lstm", "gru", "gru_before", "tanh"]), draw.choice([(), (7,), (3, 4)])
    options, time_major = draw.choice(OPTIONS) | options, draw.random() < 0.5
    steps = draw.randint(520, 600) // math.prod(batch)  # Several windows on either path.
    shape = (steps, *batch) if time_major else (*batch, steps)
    has_resets = draw.random() < 0.5
    noise = np.random.default_rng(seed).random((2, *shape), np.float32)
    print(cell, options, shape, f"{time_major=}, {has_resets=}")

    def result(implementation, dtype):
        rnn = LAYERS[cell](5, implementation=implementation, **options)

        def loss(params, xs, density=1.0):
            results = rnn.apply(
                params,
                xs,
                mask=noise[0] < 0.75 * density,
                resets=noise[1] < 0.1 if has_resets else None,
                time_major=time_major,
                key=jax.random.fold_in(KEY, (xs.max() > 99).astype(int)),  # Mapped whenever xs is.
                example_ids=np.arange(math.prod(batch)).reshape(batch),
            )
            return score(results) / noise[0].size

        args = jax.tree.map(lambda a: a.astype(dtype), (random_params(rnn, 2), normal(seed, *shape, 2)))
        with jax.enable_x64(dtype == np.float64):
            return jax.device_get(jax.jit(lambda *args: TRANSFORMS[name](loss, *args))(*args))

    expected = result("reference", np.float64)
    assert_close(result(None, np.float32), expected, 1e-4)
    assert_close(result("xla", np.float64), expected, 1e-11)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * name.startswith(("third", "grad of grad of")))
        for name in TRANSFORMS
    ],
)
def test_each_path_equals_the_reference_under(name):
    check_a_draw(name, 0, {"checkpoint_every": 20} if name in ("hessian", "vmap of grad") else {})


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "name"), list(enumerate(TRANSFORMS, 1))[1::4])
def test_each_path_of_a_larger_layer_equals_the_reference_under(seed, name):
    check_a_draw(name, seed, LARGE_OPTIONS[seed % len(LARGE_OPTIONS)])


@pytest.mark.parametrize("path", [None, "xla"])
def test_the_hessian_by_the_inputs_of_one_sequence(path):
    def hessian(implementation):
        rnn = rnnkit.LSTM(3, implementation=implementation)
        params = random_params(rnn, 2)
        return jax.jit(jax.hessian(lambda xs: (rnn.apply(params, xs)[1] ** 2).sum()))(normal(0, 5, 2))

    assert_close(hessian(path), hessian("reference"))


def test_the_gradient_of_a_scan_of_steps_equals_that_of_the_sequence():
    rnn = rnnkit.LSTM(3, zoneout_rate=0.2)
    args = random_params(rnn, 2), XS

    def stepped(params, xs):
        return jax.lax.scan(lambda c, x: rnn.step(params, c, x, key=KEY), rnn.initialize_carry(6), xs)

    def at_once(params, xs):
        return dataclasses.replace(rnn, implementation="reference").apply(
            params, xs, time_major=True, key=KEY
        )

    assert_close(*(with_gradients(run, (0, 1))(*args) for run in (stepped, at_once)))


@cells
@pytest.mark.usefixtures("x64")
def test_gradient_of_the_squared_input_gradient_norm_matches_finite_differences(cell):
    rnn = LAYERS[cell](3, bidirectional=True, param_dtype=np.float64)
    params, xs = random_params(rnn, 2), XS.astype(np.float64)

    @jax.jit
    def penalty(params):
        return square_norm(jax.grad(lambda xs: score(rnn.apply(params, xs, seq_lengths=LENGTHS)))(xs))

    direction = random_like(params, 4)
    ahead, behind = (
        penalty(jax.tree.map(lambda p, d, h=h: p + h * d, params, direction)) for h in (1e-6, -1e-6)
    )
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, jax.grad(penalty)(params), direction)))
    np.testing.assert_allclose(slope, (ahead - behind) / 2e-6, rtol=1e-7)


@cells
def test_jvp_agrees_with_vjp_and_the_oracle(cell):
    rnn = LAYERS[cell](3)
    params, direction = random_params(rnn, 2), normal(1, *XS.shape)
    zeros = {name: np.zeros((1, 3, 3)) for name in rnn.cell.state_features()}
    flags = np.ones((3, 6), bool)
    expected = oracle.slope(
        lambda xs: oracle.run(cell, params, xs, zeros, zeros, flags, ~flags)[1].sum(),
        XS.astype(float),
        direction.astype(float),
    )

    def total(xs):
        return rnn.apply(params, xs)[1].sum()

    assert_close(jax.jvp(total, (XS,), (direction,))[1], expected)
    assert_close(np.vdot(jax.grad(total)(XS), direction), expected)


@cells
def test_vmap_over_two_parameter_sets_equals_a_loop(cell):
    rnn = LAYERS[cell](3, num_layers=2)
    sets = [random_params(rnn, 2, seed) for seed in (0, 1)]
    mapped = jax.vmap(lambda params: rnn.apply(params, XS, seq_lengths=LENGTHS))(stack(*sets))
    assert_close(mapped, stack(*(rnn.apply(params, XS, seq_lengths=LENGTHS) for params in sets)))


def test_vmap_over_examples_equals_the_batch():
    rnn = rnnkit.GRU(3, bidirectional=True)
    params = random_params(rnn, 2)

    def mapped(params):
        return jax.vmap(lambda xs, length: rnn.apply(params, xs, seq_lengths=length))(XS, LENGTHS)

    def batched(params):
        return rnn.apply(params, XS, seq_lengths=LENGTHS)

    assert_close(
        *((run(params), jax.grad(lambda p, run=run: score(run(p)))(params)) for run in (mapped, batched))
    )


def test_gradients_without_jit():
    rnn = rnnkit.LSTM(3)
    args = random_params(rnn, 2), XS[:, :3]
    gradient = grad(lambda *args: score(rnn.apply(*args)))
    with jax.disable_jit():
        eager = gradient(*args)
    assert_close(eager, gradient(*args))


@pytest.mark.parametrize("shape", ["3, 6, 2", "b, 6, 2", "b, t, 2"])
def test_export_of_values_and_gradients(shape):
    rnn = rnnkit.LSTM(3, num_layers=2, bidirectional=True, dropout_rate=0.3)
    params = random_params(rnn, 2)
    function = jax.jit(jax.value_and_grad(lambda xs, n: score(rnn.apply(params, xs, seq_lengths=n, key=KEY))))
    dims = jax.export.symbolic_shape(shape)
    types = jax.ShapeDtypeStruct(dims, np.float32), jax.ShapeDtypeStruct(dims[:1], np.int32)
    assert_close(jax.export.export(function)(*types).call(XS, LENGTHS), function(XS, LENGTHS))


def equations(jaxpr):
    return sum(1 + sum(equations(inner) for inner in jaxprs_in_params(e.params)) for e in jaxpr.eqns)


def test_the_traced_program_does_not_grow_with_time(implementation):
    rnn = rnnkit.LSTM(8, num_layers=2, dropout_rate=0.1, implementation=implementation)
    params = random_params(rnn, 4)

    def size(steps):
        gradient = grad(lambda *args: score(rnn.apply(*args, key=KEY, seq_lengths=[3, 8])))
        return equations(jax.make_jaxpr(gradient)(params, jnp.zeros((2, steps, 4))).jaxpr)

    assert size(8000) <= 1.05 * size(8)


def largest_sum_in_a_loop(jaxpr, in_loop=False):
    sizes = [e.outvars[0].aval.size for e in jaxpr.eqns if in_loop and e.primitive.name == "add_any"]
    for e in jaxpr.eqns:
        inside = in_loop or e.primitive.name == "scan"
        sizes += [largest_sum_in_a_loop(inner, inside) for inner in jaxprs_in_params(e.params)]
    return max(sizes, default=0)


def test_second_derivatives_add_up_no_whole_sequence_inside_a_loop():
    """That would take time quadratic in T."""
    rnn = rnnkit.LSTM(4)
    penalty = grad(lambda *args: square_norm(grad(lambda *args: score(rnn.apply(*args)))(*args)))
    assert (
        0
        < largest_sum_in_a_loop(jax.make_jaxpr(penalty)(random_params(rnn, 2), jnp.ones((2, 4096, 2))).jaxpr)
        < 4096
    )


def test_a_repeated_call_without_jit_compiles_nothing(caplog):
    params, xs = jax.tree.map(jnp.asarray, (random_params(rnnkit.GRU(3), 2), XS))

    def call():
        rnn = rnnkit.GRU(3, input_dropout_rate=0.1, kernel_init=jax.nn.initializers.normal())
        carry, _ = rnn.apply(params, xs, key=KEY, seq_lengths=[1, 2, 3])
        rnn.step(params, carry, xs[:, 0], key=KEY)
        jax.grad(lambda p: score(rnn.apply(p, xs, key=KEY)))(params)

    with jax.log_compiles():
        call()
        assert "Compiling" in caplog.text
        caplog.clear()
        call()
    assert "Compiling" not in caplog.text
