"""The matmuls of a backward step, shaped for XLA's CPU kernels, which repack their right side each time."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rnnkit.backends.xla.tuning import Tuning
from rnnkit.cells import Weights
from rnnkit.precision import Matmul

_LARGE_BYTES = 8 * 2**20  # From here on, the matrix and its packed copy crowd each other out of the cache.
_MOST_ROWS = 64  # More rows repay the packing.


class Transposes(NamedTuple):
    """`multiply(rows, matrices[name])` is `rows` times the transpose of the cell's matrix of that name."""

    multiply: Callable[[Array, Array], Array]
    matrices: Weights


def arrange(matmul: Matmul, tuning: Tuning, matrices: Weights, h: Array) -> Transposes:
    """The fastest form for rows like `h`. The barriers keep XLA from folding copies back into the matmul."""
    rows, size = math.prod(h.shape[:-1]), sum(m.size * m.dtype.itemsize for m in matrices.values())
    if not tuning.arranges_weights or rows == 1:
        return Transposes(matmul.transposed, matrices)
    if size >= _LARGE_BYTES and isinstance(rows, int) and rows <= _MOST_ROWS:
        return Transposes(functools.partial(_matrix_first, matmul), matrices)
    # Packing a transposed matrix is slow, so it is copied once.
    return Transposes(matmul, lax.optimization_barrier({name: m.T for name, m in matrices.items()}))


def _matrix_first(matmul: Matmul, rows: Array, matrix: Array) -> Array:
    """`rows` times the transpose of `matrix`, with the rows as the operand that is packed."""
    columns = lax.optimization_barrier(jnp.moveaxis(rows, -1, 0))
    return jnp.moveaxis(lax.optimization_barrier(matmul(matrix, columns)), 0, -1)
