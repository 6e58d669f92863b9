"""The precision rule: operands in the layer's dtype, every sum in float32 or wider."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike


def accumulation_dtype(*dtypes: DTypeLike) -> np.dtype:
    """The type of sums, gates and state beside values of these float or complex types."""
    return np.dtype(np.float64 if any(jnp.finfo(dtype).bits > 32 for dtype in dtypes) else np.float32)


def common_dtype(*trees: Any) -> np.dtype:
    """The narrowest float type that holds every float array of these pytrees."""
    floats = {leaf.dtype for leaf in jax.tree.leaves(trees) if jnp.issubdtype(leaf.dtype, jnp.floating)}
    return floats.pop() if len(floats) == 1 else accumulation_dtype(*floats)


def enabled(dtype: DTypeLike) -> np.dtype:
    """float64 is float32 unless `jax_enable_x64` is set, as everywhere in JAX."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def cast(tree: Any, dtype: DTypeLike) -> Any:
    """Converts every array of a pytree."""
    return jax.tree.map(lambda leaf: lax.convert_element_type(leaf, dtype), tree)


@dataclasses.dataclass(frozen=True)
class Matmul:
    """The one matrix product: rounds both sides to `operand` and returns `accumulator`."""

    operand: np.dtype
    accumulator: np.dtype
    precision: lax.PrecisionLike = None

    def __call__(self, rows: Array, matrix: Array) -> Array:
        """`[..., K]` times `[K, N]` gives `[..., N]`."""
        return self._contract(rows, matrix, ((rows.ndim - 1,), (0,)))

    def transposed(self, rows: Array, matrix: Array) -> Array:
        """`[..., K]` times the transpose of `[N, K]` gives `[..., N]`."""
        if rows.size == rows.shape[-1]:  # With one row, newer XLA is twice as fast with the matrix first.
            return self._contract(matrix, rows.ravel(), ((1,), (0,))).reshape(*rows.shape[:-1], len(matrix))
        return self._contract(rows, matrix, ((rows.ndim - 1,), (1,)))

    def for_cotangents(self) -> "Matmul":
        """The product for a backward pass. Gradients often lie outside float16's range, so they stay wide."""
        return dataclasses.replace(self, operand=self.accumulator) if self.operand == np.float16 else self

    def asked_precision(self) -> lax.PrecisionLike:
        """The layer's own, or else JAX's default in force."""
        return jax.default_matmul_precision.value if self.precision is None else self.precision

    def asks_for_highest(self) -> bool | None:
        """Whether either side asks for the highest precision. None for a dot algorithm, which has none."""
        asked = self.asked_precision()
        try:
            levels = {lax.Precision(level) for level in (asked if isinstance(asked, tuple) else (asked,))}
        except ValueError:
            return None
        return lax.Precision.HIGHEST in levels

    def outer(self, left: Array, right: Array) -> Array:
        """`[..., K]` and `[..., N]` give `[K, N]`, summed over the leading axes: a weight gradient."""
        leading = tuple(range(left.ndim - 1))
        return self._contract(left, right, (leading, leading))

    def round(self, tree: Any) -> Any:
        """Converts arrays to the operand type. For weights, once, before a loop."""

        def convert(array: Array) -> Array:
            if array.dtype.itemsize > self.operand.itemsize:
                # XLA may skip a conversion that it would only undo, and paths would then round differently.
                array = lax.reduce_precision(
                    array, jnp.finfo(array.dtype).nexp, jnp.finfo(self.operand).nmant
                )
            return array.astype(self.operand)

        return jax.tree.map(convert, tree)

    def _contract(self, left: Array, right: Array, axes: tuple[Sequence[int], Sequence[int]]) -> Array:
        dot = functools.partial(lax.dot_general, dimension_numbers=(axes, ((), ())))
        return self.bilinear(dot, left, right)

    def bilinear(self, product: Callable[..., Array], left: Array, right: Array) -> Array:
        """Any product of `lax` that takes `precision` and `preferred_element_type`, under the same rule."""
        dot = functools.partial(product, precision=self.precision, preferred_element_type=self.accumulator)
        if self.operand == self.accumulator:
            return dot(*self.round((left, right)))

        @jax.custom_jvp
        def narrow_dot(left: Array, right: Array) -> Array:
            return dot(*self.round((left, right)))

        @narrow_dot.defjvp
        def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
            # JAX's own rule would round each weight gradient to the operand type, where float16 overflows.
            left, right = cast(self.round(primals), self.accumulator)
            d_left, d_right = cast(tangents, self.accumulator)
            return narrow_dot(*primals), dot(d_left, right) + dot(left, d_right)

        return narrow_dot(left, right)
