"""Defines and compiles the work that is timed: a forward pass, or the gradients of parameters and inputs."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

import rnnkit

KEY = jax.random.key(0)
LAYERS: dict[str, Callable[..., rnnkit.RNN]] = {"LSTM": rnnkit.LSTM, "GRU": rnnkit.GRU}


class Shape(NamedTuple):
    steps: int
    batch: int
    inputs: int
    width: int

    def __str__(self) -> str:
        return ", ".join(map(str, self))

    def data(self) -> np.ndarray:
        return np.random.default_rng(0).standard_normal((self.batch, self.steps, self.inputs), np.float32)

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

    @property
    def name(self) -> str:
        return "ragged" if self.lengths is not None else "stacked" if self.layers > 1 else "dense"


class Compiled:
    """A JAX function, compiled for its arguments."""

    def __init__(
        self, function: Callable[..., Any], *args: Any, options: dict[str, Any] | None = None
    ) -> None:
        self._args = jax.device_put(args)
        start = time.perf_counter()
        self._compiled = jax.jit(function).lower(*self._args).compile(options)
        self.compile_seconds = time.perf_counter() - start

    def __call__(self) -> object:
        return jax.block_until_ready(self._compiled(*self._args))

    def text(self) -> str:
        return self._compiled.as_text() or ""

    @property
    def temporary_bytes(self) -> int:
        analysis: Any = self._compiled.memory_analysis()
        return analysis.temp_size_in_bytes


def compile_work(
    outputs: Callable[..., Array],
    params: Any,
    shape: Shape,
    train: bool,
    *more: Any,
    options: dict[str, Any] | None = None,
) -> Compiled:
    """Compiles `outputs(params, xs, *more)`, or for training the gradient of its sum of squares."""
    gradient = jax.grad(lambda *args: (outputs(*args).astype(np.float32) ** 2).sum(), (0, 1))
    return Compiled(gradient if train else outputs, params, shape.data(), *more, options=options)


def random_weights(init: Callable[[], Any]) -> Any:
    """Random weights of the right shapes, without the time that orthogonal initialisation takes."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda a: rng.standard_normal(a.shape, a.dtype) / len(a) ** 0.5, jax.eval_shape(init))


def with_rnnkit(
    rnn: rnnkit.RNN, shape: Shape, train: bool, options: dict[str, Any] | None = None, **arrays: Any
) -> Compiled:
    def outputs(params: Any, xs: Array, arrays: dict[str, Any]) -> Array:
        return rnn.apply(params, xs, **arrays)[1]

    return compile_work(
        outputs, random_weights(lambda: rnn.init(KEY, shape.inputs)), shape, train, arrays, options=options
    )
