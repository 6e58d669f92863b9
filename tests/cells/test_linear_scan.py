"""`linear_scan` against a NumPy loop, on every path."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from tests.support.helpers import assert_close, assert_equal, normal

SHAPE = 3, 7, 5
RNG = np.random.default_rng(0)
FLAGS = {"mask": RNG.random(SHAPE[:2]) < 0.8, "resets": RNG.random(SHAPE[:2]) < 0.25}
A, B = normal(0, *SHAPE), normal(1, *SHAPE)


@pytest.fixture(params=["reference", "xla", "native", "parallel"])
def scan(request):
    return functools.partial(rnnkit.linear_scan, implementation=request.param)


def loop(a, b, initial, mask, resets, reverse=False):
    """Cuts each row's real steps into segments, and runs each segment alone."""
    a, hs, last = np.broadcast_to(a, b.shape), np.zeros(b.shape, np.result_type(a, b, initial)), []
    for row, h in enumerate(initial):
        segments = [s[mask[row, s]] for s in np.split(np.arange(b.shape[1]), np.flatnonzero(resets[row]))]
        while reverse and len(segments) > 1 and not len(segments[0]):  # These would erase the last state.
            segments.pop(0)
        for count, steps in enumerate([s[::-1] for s in segments[::-1]] if reverse else segments):
            h = 0 * h if count else h
            for t in steps:
                hs[row, t] = h = a[row, t] * h + b[row, t]
        last.append(h)
    return np.array(last, hs.dtype), hs


def draw(seed, shape, is_complex):
    return normal(seed, *shape) + 1j * normal(seed + 9, *shape) if is_complex else normal(seed, *shape)


@pytest.mark.parametrize(
    ("a_shape", "complex_ones", "reverse"),
    [(SHAPE, "", False), (SHAPE[-1:], "", True), (SHAPE, "a b", True), (SHAPE[-1:], "a initial", False)],
    ids=["real", "constant, reverse", "complex, reverse", "complex constant"],
)
def test_values_and_gradients_match_a_loop(scan, a_shape, complex_ones, reverse):
    shapes = {"a": a_shape, "b": SHAPE, "initial": SHAPE[::2]}
    arrays = {n: draw(seed, s, n in complex_ones.split()) for seed, (n, s) in enumerate(shapes.items())}
    arrays["a"][..., 0] = 0
    lengths = np.array([7, 5, 0])
    flags = {name: flags & (np.arange(7) < lengths[:, None]) for name, flags in FLAGS.items()}
    weights = draw(5, SHAPE[::2], bool(complex_ones)), draw(6, SHAPE, bool(complex_ones))

    def score(results):
        return sum((result * weight).real.sum() for result, weight in zip(results, weights, strict=True))

    def ours(arrays):
        results = scan(**arrays, **FLAGS, seq_lengths=lengths, reverse=reverse)
        return score(results), results

    gradients, results = jax.jit(jax.grad(ours, has_aux=True))(arrays)
    wide = {name: array * np.ones(1) for name, array in arrays.items()}
    assert_close(results, loop(**wide, **flags, reverse=reverse))
    for name, gradient in gradients.items():
        nudge = 1e-6 * draw(7, shapes[name], np.iscomplexobj(gradient))
        up, down = (
            score(loop(**wide | {name: wide[name] + d}, **flags, reverse=reverse)) for d in (nudge, -nudge)
        )
        error = (np.asarray(gradient) * nudge).real.sum() - (up - down) / 2
        assert abs(error) < 1e-5 * 1e-6 * np.linalg.norm(gradient), name


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_padding_and_other_segments_cannot_poison_a_segment(scan, poison):
    time = np.tile(np.arange(7), (3, 1))
    middle = (time == 2) | (time == 4)

    @jax.jit
    def run(a, b):
        def loss(a, b):
            hs = scan(a, b, mask=time != 3, resets=(time == 2) | (time == 5))[1][middle]
            return hs.sum(), hs

        gradients, hs = jax.grad(loss, (0, 1), has_aux=True)(a, b)
        return hs, [gradient[middle] for gradient in gradients]

    assert_equal(run(*(np.where(middle[..., None], x, np.float32(poison)) for x in (A, B))), run(A, B))


def test_any_batch_axes_with_time_first_or_not():
    last, hs = rnnkit.linear_scan(A, B, **FLAGS)
    assert_close(rnnkit.linear_scan(A[0], B[0], **{n: f[0] for n, f in FLAGS.items()}), (last[0], hs[0]))
    first = jax.tree.map(lambda array: array.swapaxes(0, 1)[:, None], (A, B, FLAGS, hs))
    actual = rnnkit.linear_scan(*first[:2], np.zeros((1, 3, 5)), **first[2], time_major=True)
    assert_close(actual, (last[None], first[3]))
    assert_close(jax.vmap(lambda a, b, flags: rnnkit.linear_scan(a, b, **flags))(A, B, FLAGS), (last, hs))


def test_no_steps_give_back_the_initial_state(scan):
    assert_equal(scan(A[:, :0], B[:, :0], B[:, 0]), (B[:, 0], B[:, :0]))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (("bfloat16", "bfloat16", "float32"), ("float32", "bfloat16")),
        (("float32", "float16", "float16"), ("float32", "float32")),
        (("bool", "int32", "int32"), ("float32", "float32")),
        (("float64", "float32", "float32"), ("float64", "float64")),
        (("bfloat16", "bfloat16", "complex64"), ("complex64", "complex64")),
        (("float64", "complex64", "float32"), ("complex128", "complex128")),
    ],
)
def test_the_types_of_the_results(given, expected, x64):
    arrays = map(jax.ShapeDtypeStruct, (SHAPE, SHAPE, SHAPE[::2]), map(jnp.dtype, given))
    assert tuple(result.dtype.name for result in jax.eval_shape(rnnkit.linear_scan, *arrays)) == expected


def test_half_precision_is_summed_in_float32():
    ones = jnp.ones((1001, 1), jnp.bfloat16)
    assert rnnkit.linear_scan(ones, ones)[0] == 1001  # In bfloat16, 256 + 1 is 256.


def test_lists_are_arrays_and_the_kernels_are_the_default():
    arguments = [0.5], [[4], [1], [0]], [8]
    assert_equal(rnnkit.linear_scan(*arguments), (np.array([2.5]), np.array([[8], [5], [2.5]])))
    for a in (A, A[0, 0], A + 0j, A[0, 0] + 0j):
        assert [choice.implementation for choice in rnnkit.explain(rnnkit.linear_scan, a, B)] == ["native"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": A[0]}, r"a must have shape \(3, 7, 5\), that of b, or \(5,\), but has shape \(7, 5\)"),
        ({"a": "half"}, "a must be an array of numbers"),
        ({"b": B[0, 0]}, r"b must have shape \[\*batch, T, F\]"),
        ({"initial": B[0]}, r"initial must have shape \(3, 5\)"),
        ({"seq_lengths": [7, 8, 1]}, "seq_lengths must be from 0 to 7, but holds 8"),
        ({"mask": np.ones((7, 3), bool)}, r"mask must have shape \(3, 7\)"),
        ({"resets": np.full((3, 7), 2)}, "resets must hold booleans"),
        ({"reverse": 1}, "reverse must be True or False"),
        ({"implementation": "fast"}, "implementation must be one of"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rnnkit.linear_scan(**{"a": A, "b": B} | changes)
