"""The matmuls of a step, shaped for XLA's CPU kernels, which repack their right side each time."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rnnkit.backends.xla import hints
from rnnkit.backends.xla.tuning import Tuning
from rnnkit.cells import Weights
from rnnkit.core.precision import Matmul

_LARGE_BYTES = 8 * 2**20  # From here on, the matrix and its packed copy crowd each other out of the cache.
_FEW_ROWS = 4
_MOST_ROWS = 64  # More rows repay the packing.


class StepMatmuls(NamedTuple):
    """`multiply(rows, matrices[name])` is a step's product with the cell's matrix of that name."""

    multiply: Callable[[Array, Array], Array]
    matrices: Weights


def native(matmul: Matmul, tuning: Tuning, *, few_rows: bool = False) -> Matmul:
    """The same product of operands that are already rounded, in a type that the device has a kernel for.

    A CPU has none for float16, and no fast one for `few_rows` of bfloat16. Left to itself, XLA would widen
    the weights at every step.
    """
    widen = tuning.arranges_weights and (few_rows or matmul.operand == jnp.float16)
    return dataclasses.replace(matmul, operand=matmul.accumulator) if widen else matmul


def for_forward(matmul: Matmul, tuning: Tuning, matrices: Weights, h: Array) -> StepMatmuls:
    """Rows like `h` times each of the rounded matrices."""
    product = native(matmul, tuning, few_rows=_has_few_rows(h))
    return StepMatmuls(lambda rows, matrix: product(matmul.round(rows), matrix), product.round(matrices))


def for_backward(matmul: Matmul, tuning: Tuning, matrices: Weights, h: Array) -> StepMatmuls:
    """The same with their transposes. The barriers keep XLA from folding copies back into the matmul."""
    product = native(matmul, tuning, few_rows=_has_few_rows(h))
    count, size = math.prod(h.shape[:-1]), sum(m.size * m.dtype.itemsize for m in matrices.values())
    matrices = product.round(matrices)
    multiply: Callable[[Array, Array], Array]
    if not tuning.arranges_weights or count == 1:
        multiply = product.transposed
    elif size >= _LARGE_BYTES and isinstance(count, int) and count <= _MOST_ROWS:
        multiply = functools.partial(_matrix_first, product)
    else:  # Packing a transposed matrix is slow, so it is copied once.
        multiply, matrices = product, lax.optimization_barrier({name: m.T for name, m in matrices.items()})
    if matmul.operand == matmul.accumulator:
        return StepMatmuls(multiply, matrices)
    # Rounding is one kernel more, which would make a step's queue too long.
    return StepMatmuls(hints.apart(lambda rows, matrix: multiply(matmul.round(rows), matrix)), matrices)


def _has_few_rows(h: Array) -> bool:
    rows = math.prod(h.shape[:-1])
    return isinstance(rows, int) and rows <= _FEW_ROWS


def _matrix_first(matmul: Matmul, rows: Array, matrix: Array) -> Array:
    """`rows` times the transpose of `matrix`, with the rows as the operand that is packed."""
    columns = lax.optimization_barrier(jnp.moveaxis(rows, -1, 0))
    return jnp.moveaxis(lax.optimization_barrier(matmul(matrix, columns)), 0, -1)
