"""The kinds of product that a cell can ask for, under the name that each has in `Ops`.

Each takes `(matmul, rows, matrix, gates)`, and gives the gates joined on the last axis.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from rnnkit.core.precision import Matmul


def _dot(matmul: Matmul, rows: Array, matrix: Array, gates: int) -> Array:
    if matrix.ndim != 2:
        raise ValueError(f"ops.dot needs a matrix of two axes, got the shape {matrix.shape}")
    return matmul(rows, matrix)


def _block_dot(matmul: Matmul, rows: Array, matrix: Array, gates: int) -> Array:
    (*batch, width), terms = rows.shape, len(matrix)
    if matrix.ndim != 2 or width % terms or matrix.shape[1] % (gates * width // terms):
        raise ValueError(
            f"ops.block_dot needs rows of heads * K and a matrix of [K, {gates} * heads * N], "
            f"got rows of {width} and a matrix of {list(matrix.shape)}"
        )
    heads = width // terms
    by_head = rows.reshape(*batch, heads, terms), matrix.reshape(terms, gates, heads, -1)
    axes = ((len(batch) + 1,), (0,)), ((len(batch),), (2,))
    product = matmul.bilinear(functools.partial(lax.dot_general, dimension_numbers=axes), *by_head)
    return jnp.moveaxis(product, 0, -2).reshape(*batch, matrix.shape[1])


def _convolve(matmul: Matmul, rows: Array, kernel: Array, gates: int) -> Array:
    axes = kernel.ndim - 2
    if rows.ndim <= axes or rows.shape[-1] != kernel.shape[-2]:
        raise ValueError(
            "ops.convolve needs rows of [*batch, *spatial, C] and a kernel of [*window, C, N], "
            f"got {list(rows.shape)} and {list(kernel.shape)}"
        )
    channels_last = (0, axes + 1, *range(1, axes + 1))
    layout = lax.ConvDimensionNumbers(channels_last, (axes + 1, axes, *range(axes)), channels_last)
    convolve = functools.partial(
        lax.conv_general_dilated, window_strides=(1,) * axes, padding="SAME", dimension_numbers=layout
    )
    images = lax.collapse(rows[None], 0, rows.ndim - axes)
    return matmul.bilinear(convolve, images, kernel).reshape(*rows.shape[:-1], kernel.shape[-1])


KINDS: dict[str, Callable[..., Array]] = {
    "dot": _dot,
    "block_dot": _block_dot,
    "convolve": _convolve,
}
