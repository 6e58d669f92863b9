"""The kinds of product that a cell can ask for, under the name that each has in `Ops`.

Each takes `(matmul, rows, matrix, gates)`, and gives the gates joined on the last axis.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from rnnkit.core.precision import Matmul


def _dot(matmul: Matmul, rows: Array, matrix: Array, gates: int) -> Array:
    if matrix.ndim != 2 or rows.shape[-1] != len(matrix):
        raise ValueError(
            f"ops.dot needs rows of K and a matrix of [K, N], got {rows.shape[-1]} and {list(matrix.shape)}"
        )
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
    images = lax.collapse(rows[None], 0, rows.ndim - axes)
    return matmul.bilinear(_convolution, images, kernel).reshape(*rows.shape[:-1], kernel.shape[-1])


def _convolution(images: Array, kernel: Array, **options: Any) -> Array:
    """XLA's convolution. On a CPU its derivatives in a loop are 10 to 50 times as slow as a matmul's."""
    direct, by_patches = (functools.partial(form, **options) for form in (_directly, _by_patches))
    on_cpu = jax.custom_jvp(by_patches if kernel.ndim > 4 else direct)  # In 3-D the value is slow too.
    # The checkpoint keeps the images for the backward pass, and not their far larger patches.
    on_cpu.defjvp(lambda both, d_both: (on_cpu(*both), jax.jvp(jax.checkpoint(by_patches), both, d_both)[1]))
    return lax.platform_dependent(images, kernel, cpu=on_cpu, default=direct)


def _directly(images: Array, kernel: Array, **options: Any) -> Array:
    axes = kernel.ndim - 2
    channels_last = (0, axes + 1, *range(1, axes + 1))
    layout = lax.ConvDimensionNumbers(channels_last, (axes + 1, axes, *range(axes)), channels_last)
    return lax.conv_general_dilated(images, kernel, (1,) * axes, "SAME", dimension_numbers=layout, **options)


def _by_patches(images: Array, kernel: Array, **options: Any) -> Array:
    """Puts each place's neighbours beside its channels, one axis at a time, and multiplies once."""
    window = kernel.shape[:-2]
    patches = jnp.pad(images, [(0, 0), *(((size - 1) // 2, size // 2) for size in window), (0, 0)])
    for axis, size in reversed(list(enumerate(window, 1))):
        shifted = [lax.slice_in_dim(patches, at, at + images.shape[axis], axis=axis) for at in range(size)]
        patches = jnp.concatenate(shifted, axis=-1)
    product = lax.dot(lax.collapse(patches, 0, -1), lax.collapse(kernel, 0, -1), **options)
    return product.reshape(*images.shape[:-1], kernel.shape[-1])


KINDS: dict[str, Callable[..., Array]] = {
    "dot": _dot,
    "block_dot": _block_dot,
    "convolve": _convolve,
}
