"""The same work in each library: a forward pass, or the gradients for parameters and inputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from jax import Array

import rnnkit

KEY = jax.random.key(0)
LAYERS: dict[str, Callable[..., rnnkit.RNN]] = {"LSTM": rnnkit.LSTM, "GRU": rnnkit.GRU}
FLAX_CELLS: dict[str, Any] = {"LSTM": nn.OptimizedLSTMCell, "GRU": nn.GRUCell}


class Shape(NamedTuple):
    steps: int
    batch: int
    inputs: int
    width: int

    def __str__(self) -> str:
        return ", ".join(map(str, self))

    def data(self) -> np.ndarray:
        return np.random.default_rng(0).standard_normal((self.batch, self.steps, self.inputs), np.float32)


class Compiled:
    """A JAX function, compiled for its arguments."""

    def __init__(
        self, function: Callable[..., Any], *args: Any, options: dict[str, Any] | None = None
    ) -> None:
        self._args = jax.device_put(args)
        self._compiled = jax.jit(function).lower(*self._args).compile(options)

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
    """`outputs(params, xs, *more)`, or the gradient of their sum of squares."""
    gradient = jax.grad(lambda *args: (outputs(*args).astype(np.float32) ** 2).sum(), (0, 1))
    return Compiled(gradient if train else outputs, params, shape.data(), *more, options=options)


def _weights(init: Callable[[], Any]) -> Any:
    """Random weights of the right shapes, without the time that orthogonal initialisation takes."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda a: rng.standard_normal(a.shape, a.dtype) / len(a) ** 0.5, jax.eval_shape(init))


def with_rnnkit(
    rnn: rnnkit.RNN, shape: Shape, train: bool, options: dict[str, Any] | None = None, **arrays: Any
) -> Compiled:
    def outputs(params: Any, xs: Array, arrays: dict[str, Any]) -> Array:
        return rnn.apply(params, xs, **arrays)[1]

    return compile_work(
        outputs, _weights(lambda: rnn.init(KEY, shape.inputs)), shape, train, arrays, options=options
    )


def with_flax(cell: str, shape: Shape, train: bool, unroll: int, dtype: str = "float32") -> Compiled:
    return with_flax_cell(FLAX_CELLS[cell](shape.width, dtype=dtype), shape, train, unroll)


def with_flax_cell(cell: nn.RNNCellBase, shape: Shape, train: bool, unroll: int) -> Compiled:
    module: Any = nn.RNN(cell, unroll=unroll)
    return compile_work(module.apply, _weights(lambda: module.init(KEY, shape.data())), shape, train)


def with_torch(cell: str, shape: Shape, train: bool, dtype: str = "float32") -> Callable[[], object] | None:
    """On JAX's device, with time-major input, which PyTorch prefers. None if it cannot run there."""
    try:
        import torch
    except ImportError:
        return None
    on_gpu = jax.default_backend() == "gpu"
    if jax.default_backend() != "cpu" and not (on_gpu and torch.cuda.is_available()):
        return None
    where: dict[str, Any] = {"device": "cuda" if on_gpu else "cpu", "dtype": getattr(torch, dtype)}
    module = getattr(torch.nn, cell)(shape.inputs, shape.width, **where).train(train)
    xs = torch.tensor(shape.data().swapaxes(0, 1).copy(), requires_grad=train, **where)

    def run() -> object:
        with torch.inference_mode(not train):
            result = module(xs)[0]
            if train:
                result = torch.autograd.grad(result.float().square().sum(), [xs, *module.parameters()])
        if on_gpu:
            torch.cuda.synchronize()
        return result

    return run
