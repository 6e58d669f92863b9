"""Defines and compiles the work that is timed: a forward pass, or the gradients of parameters and inputs."""

import concurrent.futures
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

import rnnkit

KEY = jax.random.key(0)
PASSES = {"Training": True, "Forward": False}
_COMPILERS = concurrent.futures.ThreadPoolExecutor()


class Shape(NamedTuple):
    steps: int
    batch: int
    inputs: int
    width: int

    def __str__(self) -> str:
        return ", ".join(map(str, self))

    def data(self, time_major: bool = False, dtype: Any = np.float32) -> Array:
        axes = (self.steps, self.batch) if time_major else (self.batch, self.steps)
        return normal((*axes, self.inputs), np.dtype(dtype))

    def lengths(self) -> np.ndarray:
        """The lengths are spread evenly from a fifth of the steps to all of them, and shuffled."""
        spread = np.linspace(self.steps, max(1, self.steps // 5), self.batch).astype(np.int32)
        return np.random.default_rng(0).permutation(spread)


class Form(NamedTuple):
    """How the layers are stacked, and whether the rows are padded."""

    layers: int = 1
    bidirectional: bool = False
    lengths: np.ndarray | None = None

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1


class Compiled:
    """A JAX function, compiled for its arguments. XLA compiles it while the caller sets up the next."""

    def __init__(
        self, function: Callable[..., Any], *args: Any, options: dict[str, Any] | None = None
    ) -> None:
        self.args = jax.device_put(args)
        self._start = time.perf_counter()
        self._compiling = _COMPILERS.submit(jax.jit(function).lower(*self.args).compile, options)

    @functools.cached_property
    def executable(self) -> Any:
        return self._compiling.result()

    def __call__(self) -> Any:
        # All results become ready together. Walking their tree would add microseconds to a single step.
        last = result = self.executable(*self.args)
        while isinstance(last, tuple):
            last = last[-1]
        last.block_until_ready()
        return result

    def compile_seconds(self) -> float:
        """The time to trace and compile. Ask for it at once, while nothing else is being compiled."""
        self._compiling.result()
        return time.perf_counter() - self._start

    @property
    def temporary_bytes(self) -> int:
        return self.executable.memory_analysis().temp_size_in_bytes


def differentiated(outputs: Callable[..., Any], train: bool) -> Callable[..., Any]:
    """`outputs(params, xs, ...)`, or for training the gradient of its sum of squares."""
    return (
        jax.grad(lambda *args: (outputs(*args).astype(np.float32) ** 2).sum(), (0, 1)) if train else outputs
    )


def compile_work(
    outputs: Callable[..., Any],
    params: Any,
    xs: Array,
    train: bool,
    *more: Any,
    options: dict[str, Any] | None = None,
) -> Compiled:
    return Compiled(differentiated(outputs, train), params, xs, *more, options=options)


def check(peer: str, actual: Any, expected: Any) -> None:
    """Refuses a peer that does other work. The bound is too tight for one that multiplies in bfloat16."""
    expected, message = np.asarray(expected), f"{peer} does not compute what rnnkit does"
    np.testing.assert_allclose(actual, expected, 0, 1e-4 * np.abs(expected).max(), False, message)


@functools.lru_cache(4)
def normal(shape: tuple[int, ...], dtype: Any = np.float32) -> Array:
    """Contestants share their inputs and weights, so that none is luckier in where they lie in memory."""
    return jax.device_put(np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype))


def random_weights(module: Any, *args: Any) -> Any:
    """Weights shaped like `module.init(key, *args)`, without the time of orthogonal initialisation."""
    return random_like(jax.eval_shape(lambda: module.init(KEY, *args)))


def random_like(weights: Any) -> Any:
    leaves, tree = jax.tree.flatten(weights)
    return jax.tree.unflatten(
        tree, _random_leaves(*(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves))
    )


@functools.lru_cache(4)
def _random_leaves(*leaves: jax.ShapeDtypeStruct) -> list[Array]:
    rng = np.random.default_rng(1)
    arrays = [
        rng.standard_normal(leaf.shape, np.float32) / max(np.prod(leaf.shape[:-1]), 16) ** 0.5
        for leaf in leaves
    ]
    return jax.device_put([array.astype(leaf.dtype) for array, leaf in zip(arrays, leaves, strict=True)])


def with_rnnkit(
    rnn: rnnkit.RNN, shape: Shape, train: bool, options: dict[str, Any] | None = None, **arrays: Any
) -> Compiled:
    def outputs(params: Any, xs: Array, arrays: dict[str, Any]) -> Array:
        return rnn.apply(params, xs, **arrays)[1]

    params, xs = random_weights(rnn, shape.inputs), shape.data(dtype=rnn.param_dtype)
    return compile_work(outputs, params, xs, train, arrays, options=options)


def with_step(rnn: rnnkit.RNN, shape: Shape) -> Compiled:
    x = normal((shape.batch, shape.inputs), np.dtype(rnn.param_dtype))
    return Compiled(rnn.step, random_weights(rnn, shape.inputs), rnn.initialize_carry(shape.batch), x)
