"""What the kernels make of each of JAX's primitives, through cells as users would write them."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import rnnkit
from tests.support import mock_xla
from tests.support.helpers import assert_close, normal

TINY, HUGE = np.finfo(np.float32).tiny, np.finfo(np.float32).max


@dataclasses.dataclass(frozen=True)
class FunctionsCell(rnnkit.Cell):
    """Each function has a part of the state, which is both its argument and its result."""

    functions: tuple[tuple[str, Callable], ...] = ()
    gates = 1

    def state_features(self):
        return {"h": 1} | {name: self.features for name, _ in self.functions}

    def weights(self, in_features):
        return {"kernel": rnnkit.Weight("kernel", (in_features, 1))}

    def update(self, state, inputs, vectors, ops):
        return {"h": inputs[0]} | {name: function(state[name]) for name, function in self.functions}


def one_step(functions, x, implementation="native"):
    """Applies each function to the rows of `x`, or of its own array if that is a dict."""
    arrays = x if isinstance(x, dict) else dict.fromkeys(functions, x)
    rows, features = next(iter(arrays.values())).shape
    cell = FunctionsCell(features, tuple((f"of_{name}", function) for name, function in functions.items()))
    rnn, params = rnnkit.RNN(cell, implementation=implementation), {"kernel": np.ones((1, 1), "f")}
    carry = rnn.initialize_carry((rows,), **{f"of_{name}": array[None] for name, array in arrays.items()})
    carry, _ = rnn.step({"layer_0": {"forward": params}}, carry, np.ones((rows, 1), "f"))
    return {name: getattr(carry, f"of_{name}")[0] for name in functions}


TRANSCENDENTAL = {
    "sigmoid": (jax.nn.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "tanh": (jnp.tanh, np.tanh),
    "exp": (jnp.exp, np.exp),
    "expm1": (jnp.expm1, np.expm1),
    "log": (jnp.log, np.log),
    "log1p": (jnp.log1p, np.log1p),
    "sin": (jnp.sin, np.sin),
    "cos": (jnp.cos, np.cos),
    "erf": (lambda x: lax.erf(lax.stop_gradient(x)), np.vectorize(math.erf)),
    "erfc": (lambda x: lax.erfc(lax.stop_gradient(x)), np.vectorize(math.erfc)),
    "sqrt": (jnp.sqrt, np.sqrt),
    "rsqrt": (lax.rsqrt, lambda x: 1 / np.sqrt(x)),
}


def errors_in_ulp(x):
    """The largest error of each function. A result below the smallest normal number may be 0 instead."""
    found, errors = one_step({name: pair[0] for name, pair in TRANSCENDENTAL.items()}, x), {}
    for name, (_, exact) in TRANSCENDENTAL.items():
        with np.errstate(all="ignore"):
            ours, wanted = np.asarray(found[name]), exact(x.astype(np.float64))
            rounded = wanted.astype(np.float32)
            agrees = (
                (ours == rounded) | (np.isnan(ours) & np.isnan(wanted)) | ((ours == 0) & (abs(wanted) < TINY))
            )
            ulp = np.ldexp(1.0, np.frexp(wanted)[1] - 24)
            errors[name] = np.where(agrees, 0, abs(ours - wanted) / ulp).max()
    return errors


def test_transcendental_functions_are_within_4_ulp_of_float64():
    normals = np.arange(TINY.view(np.int32), HUGE.view(np.int32), 8191, np.int32).view(np.float32)
    edges = np.array([0, TINY, 1, HUGE, np.inf, np.nan], np.float32)
    x = np.concatenate([normals, np.linspace(0, 105, 2**17, dtype=np.float32), edges])
    errors = errors_in_ulp(np.resize(np.concatenate([x, -x]), (x.size // 32 + 1, 64)))
    assert all(error <= 4 for error in errors.values()), errors


def swapped(x):
    return jnp.concatenate([x[..., 6:], x[..., :6]], -1)


def test_exact_functions_agree_with_numpy_on_infinities_and_nan():
    functions = {
        "max": lambda x, np=jnp: np.maximum(x, x[..., :1]),
        "min": lambda x, np=jnp: np.minimum(x[..., :1], x),
        "sign": lambda x, np=jnp: np.sign(x),
        "floor": lambda x, np=jnp: np.floor(x),
        "ceil": lambda x, np=jnp: np.ceil(x),
        "finite": lambda x, np=jnp: np.isfinite(x).astype("f"),
        "true": lambda x, np=jnp: x.astype(bool).astype("f"),
        "largest": lambda x, np=jnp: np.broadcast_to(x[..., :3].max(-1, keepdims=True), x.shape),
    } | {
        name: lambda x, np=jnp, name=name: getattr(np, name)(x, x[..., :1]).astype("f")
        for name in ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
    }
    values = np.array([0, -0.5, 1.5, -2, HUGE, np.inf, -np.inf, np.nan], np.float32)
    x = np.stack([np.roll(values, shift) for shift in range(len(values))])
    for name, found in one_step(functions, x).items():
        np.testing.assert_array_equal(found, functions[name](x, np), name)


@pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])
def test_the_rows_of_a_matmul_are_rounded_to_16_bits_as_numpy_does(half):
    rnn = rnnkit.Elman(1, activation="relu", use_bias=False, dtype=half, implementation="native")
    params = {
        "layer_0": {"forward": {"kernel": np.zeros((1, 1), "f"), "recurrent_kernel": np.ones((1, 1), "f")}}
    }
    ties = 1 + float(jnp.finfo(half).eps) * np.arange(8) / 2
    h = np.array([*ties, *abs(normal(0, 100)), 1e-6, 65519, 65520, HUGE, np.inf, np.nan], "f")[:, None]
    carry, _ = rnn.step(params, rnn.initialize_carry((len(h),), h=h[None]), np.zeros_like(h))
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(carry.h[0], h.astype(half).astype("f"))


def heads(function):
    """Applies a function to `[*batch, 3, 12]`, and brings its result to `[*batch, 36]`."""

    def apply(x):
        result = function(x.reshape(*x.shape[:-1], 3, 12))
        return jnp.broadcast_to(result, (*x.shape[:-1], 3, 12)).reshape(x.shape)

    return apply


def padded(x, *config):
    return lax.pad(x, np.float32(0.5), [(0, 0, 0)] * (x.ndim - 1) + [config])


RAMP = np.linspace(-1, 1, 36, dtype=np.float32)
GROUPS = {
    "arithmetic": {
        "fraction": lambda x: -x * swapped(x) / (2 + abs(x)) - jnp.square(x),
        "powers": lambda x: x**0 + x**3 + (2 + x**2) ** -2,
        "roots": lambda x: jnp.sqrt(abs(x)) + lax.rsqrt(1 + x * x),
        "exponentials": lambda x: jnp.exp(x) + jnp.expm1(-x),
        "logarithms": lambda x: jnp.log(abs(x)) + jnp.log1p(x * x),
        "activations": lambda x: jnp.tanh(x) + jax.nn.sigmoid(x) + jax.nn.softplus(x) + jax.nn.gelu(x),
        "waves": lambda x: jnp.sin(9 * x) + jnp.cos(x),
        "bounds": lambda x: jnp.maximum(x, swapped(x)) + jnp.minimum(x, 0.3) + lax.clamp(-0.5, x, 0.7),
        "steps": lambda x: x * (jnp.sign(x) + jnp.floor(x) + 2 * jnp.ceil(x)),
        "logic": lambda x: jnp.where((x > 0) & ~(x >= 1) | ((x < -1) ^ (swapped(x) <= 0)), x, x * x),
        "identities": lambda x: checkpoint_name(jnp.copy(x), "x") * lax.stop_gradient(x),
        "barrier": lambda x: jnp.multiply(*lax.optimization_barrier((x, swapped(x)))),
    },
    "complex numbers": {
        "product": lambda x: ((z := lax.complex(x, swapped(x))) * z.conj() * (z - 2j)).imag,
        "quotient": lambda x: (x / (z := x + 1j * swapped(x)) + z**3 - (z + 9) ** -2).real,
        "size": lambda x: abs(1e-25 * (z := lax.complex(x, swapped(x)))) * 1e25 + abs(jnp.exp(-z) + 5),
        "moved": lambda x: jnp.where(x > 0, swapped(x * 1j + 1), (x + 2j).sum(-1, keepdims=True)).imag,
    },
    "moves": {
        "flip": lambda x: jnp.flip(x, -1) * x,
        "split": lambda x: jnp.concatenate(jnp.split(x, [5, 22], -1)[::-1], -1),
        "stack": lambda x: jnp.stack(jnp.unstack(x.reshape(*x.shape[:-1], 3, 12), axis=-2)[::-1], -2).reshape(
            x.shape
        ),
        "tile": lambda x: jnp.tile(x[..., 3:12], 4),
        "transpose": lambda x: x.reshape(*x.shape[:-1], 3, 12).swapaxes(-1, -2).reshape(x.shape),
        "reshape": lambda x: lax.reshape(x.reshape(-1, 3, 12), x.shape, (0, 2, 1)),
        "strides": lambda x: padded(lax.slice_in_dim(x, 1, 35, 2, -1), 2, 1, 1),
        "crop": lambda x: padded(x, -3, 3, 0),
        "squeeze": lambda x: x * x[..., 17, None],
    },
    "reductions and constants": {
        "softmax": jax.nn.softmax,
        "nested": lambda x: (
            x * (x - x.max(-1, keepdims=True) * x.min(-1, keepdims=True)).var(-1, keepdims=True)
        ),
        "pieces": lambda x: (
            x * jnp.concatenate([x[..., :5], x[..., 3:8] ** 2, -x], -1).sum(-1, keepdims=True)
        ),
        "within": heads(lambda x: x.sum(-1, keepdims=True)),
        "across": heads(lambda x: x.max(-2, keepdims=True)),
        "both": heads(lambda x: x.mean((-2, -1), keepdims=True)),
        "matrix times vector": heads(lambda x: jnp.einsum("...ij,...j->...i", x, x[..., 1, :])[..., None]),
        "vector times matrix": heads(lambda x: x[..., None, :, 0] @ x),
        "outer product": heads(lambda x: jnp.einsum("...i,...j->...ij", x[..., 0, :3], x[..., 2, :])),
        "floats": lambda x: x * jnp.broadcast_to(RAMP, x.shape),
        "integers": lambda x: x * jnp.broadcast_to(np.arange(36), x.shape),
        "booleans": lambda x: jnp.where(jnp.broadcast_to(RAMP > 0.2, x.shape), x, jnp.where(True, 2 * x, 1)),
        "constant": lambda x: jnp.full_like(x, 3),
    },
}


def assert_agrees_with_the_reference(functions):
    xs, weights = (dict.fromkeys(functions, normal(seed, 5, 36)) for seed in (0, 1))

    def run(implementation):
        def values_and_gradients(xs):
            values, vjp = jax.vjp(lambda xs: one_step(functions, xs, implementation), xs)
            return values, vjp(weights)

        return jax.block_until_ready(jax.jit(values_and_gradients)(xs))

    with mock_xla.guarded(1):
        found = run("native")
    assert_close(found, run("reference"))


@pytest.mark.parametrize("group", GROUPS)
def test_values_and_gradients_agree_with_the_reference(group):
    assert_agrees_with_the_reference(GROUPS[group])


def doubled(times):
    """The result reads the argument along `2**times` paths."""
    return lambda x: functools.reduce(lambda x, _: x + x, range(times), x)


def test_a_value_that_is_read_along_very_many_paths():
    assert_agrees_with_the_reference({"doubled": doubled(80)})


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (jnp.arctan, "no rule for the primitive"),
        (lambda x: x - x.max(0, keepdims=True), "mixes the rows"),
        (lambda x: x.astype(jnp.int32).astype(x.dtype), "int32"),
        (lambda x: jnp.flip(x, -1), "one by one"),
        (doubled(400), "chain of over"),
    ],
    ids=["unknown primitive", "mixed rows", "integers", "many pieces", "deep"],
)
def test_what_the_kernels_cannot_compute_is_refused_with_the_reason(function, reason):
    with pytest.raises(ValueError, match=reason):
        one_step({"function": function}, normal(0, 3, 300))
