"""Reads one cell of Linen or NNX, from its attributes and its arrays."""

import dataclasses
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rnnkit.cells import Cell, ConvLSTMCell, ElmanCell, GRUCell, LSTMCell
from rnnkit.convert import gates
from rnnkit.convert.flax import ACTIVATIONS, ORDERS, Denses, Module, forget_offset
from rnnkit.convert.flax.functions import Activations
from rnnkit.convert.reading import Direction, check_convolution, check_traceable, floats, unsupported
from rnnkit.core.precision import common_dtype

_CLASSES = {"LSTMCell": LSTMCell, "OptimizedLSTMCell": LSTMCell, "GRUCell": GRUCell, "SimpleCell": ElmanCell}


@dataclasses.dataclass(frozen=True)
class FlaxCell:
    """A stock cell of either API."""

    api: ModuleType
    module: Module
    label: str
    """The name that messages call it by."""
    kind: str
    """The name of its stock class."""
    features: int
    denses: Denses

    def read(
        self, cell: Cell, arrays: Mapping[str, object], moments: bool, options: dict[str, Any]
    ) -> Direction:
        """Converts the weights, which have keys such as `"hn.bias"`, for the cell that `convert` made."""
        products = self._products(cell, arrays, moments)
        weights = gates.merge(cell, products, ORDERS)
        if isinstance(cell, ConvLSTMCell) and not moments:
            weights["bias"] += forget_offset(self.features, weights["bias"].dtype)
        dtype = None if self.module.dtype is None else np.dtype(self.module.dtype)
        if getattr(self.module, "residual", False) and not moments:
            # The cell adds h inside its activation, which is what an identity in the recurrent kernel does.
            kernel = weights["recurrent_kernel"]
            if min(kernel.itemsize, (kernel.dtype if dtype is None else dtype).itemsize) < 4:
                remedy = "to add an identity to the kernel for it, which half precision would round"
                raise unsupported(self.label, "residual", True, remedy)
            weights["recurrent_kernel"] = kernel + np.eye(self.features, dtype=kernel.dtype)
        return Direction(self.label, cell, weights, options | {"dtype": dtype})

    def convert(self, activations: Activations) -> Cell:
        start = self.module.carry_init
        if start and np.any(start(jax.random.key(0), (1, self.features), jnp.float32)):
            remedy = (
                "an initial state of zeros. Convert a cell without it, and pass that state as initial_carry."
            )
            raise unsupported(self.label, "carry_init", start, remedy)
        if self.kind == "ConvLSTMCell":
            window = tuple(self.module.kernel_size)
            check_convolution(self.label, window, self.module.padding, strides=self.module.strides)
            return ConvLSTMCell(self.features, window)
        options: dict[str, Any] = {}
        for theirs, ours in ACTIVATIONS.items():
            if (function := getattr(self.module, theirs, None)) is None:
                continue
            if isinstance(function, self.api.Module):
                raise unsupported(self.label, theirs, function, "only functions there, and no modules")
            check_traceable(self.label, theirs, function, self.features)
            options[ours] = activations(function, self.features)
        return _CLASSES[self.kind](self.features, **options)

    def _products(self, cell: Cell, arrays: Mapping[str, object], moments: bool) -> gates.Products:
        inputs, states = self.denses
        width = len(ORDERS[type(cell)]) * self.features // len(inputs)
        window = getattr(cell, "kernel_size", ())

        def joined(names: tuple[str, ...], leaf: str, *rows: int | None) -> np.ndarray:
            absent = np.zeros(width, common_dtype(arrays))
            keys = [f"{name}.{leaf}" for name in names]
            blocks = [floats(f"{key} of {self.label}", arrays.get(key, absent), *rows, width) for key in keys]
            return np.concatenate(blocks, axis=-1)

        in_features = joined(inputs[:1], "kernel", *window, None).shape[-2]
        kernels = (
            joined(inputs, "kernel", *window, in_features),
            joined(states, "kernel", *window, self.features),
        )
        input_bias, recurrent_bias = joined(inputs, "bias"), joined(states, "bias")
        if moments and f"{inputs[0]}.bias" in arrays:
            # The sum of two biases has the gradient of either, and so the moments of either.
            recurrent_bias[: -self.features if isinstance(cell, GRUCell) else None] = 0
        return gates.Products(*kernels, input_bias, recurrent_bias)
