"""The weight and input gradients of one window, as a few large matmuls over what its steps left."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rnnkit.backends import windows
from rnnkit.backends.interface import Operands, Recurrence
from rnnkit.backends.xla.tape import MatmulTerms, Use, unprepare
from rnnkit.cells import Weights


class Factors(NamedTuple):
    """Both sides of a window's matmuls, rounded and laid out so that the matmuls need no scratch memory."""

    inputs: Array
    """Features first, like `rows`."""
    d_projection: Array | None
    """The cotangent of `x @ kernel`. None if it is that of the first product."""
    rows: dict[Use, Array]
    d_products: dict[Use, Array]


class Sums(NamedTuple):
    """The gradients that need no matmul."""

    d_bias: Array | None
    d_vectors: Weights
    """Through the cell's `prepare` alone."""


class Products(NamedTuple):
    """Of one window."""

    d_kernel: Array
    d_matrices: dict[Use, Array]
    d_inputs: Array


class Totals(NamedTuple):
    """The products of the windows so far."""

    d_kernel: Array
    d_matrices: Weights
    d_xs: Array


def factor(
    recurrence: Recurrence, operands: Operands, inputs: Array, h: Array, terms: MatmulTerms
) -> tuple[Factors, Sums]:
    """`inputs` and `h` are the window's, time-major."""
    rounded, d_gates = recurrence.matmul.for_cotangents().round, terms.d_inputs(operands.kernel.shape[1])
    # Unless the cell prepares its inputs, this second projection is dead code.
    projection = recurrence.matmul(inputs, operands.kernel)
    d_projection, d_vectors = unprepare(recurrence, projection, operands.vectors, d_gates)
    is_first = bool(terms.d_products) and d_projection is terms.d_products[min(terms.d_products)]
    left = inputs, {use: h if rows is None else rows for use, rows in terms.rows.items()}
    inputs, rows = jax.tree.map(lambda side: jnp.moveaxis(side, -1, 0), rounded(left))
    factors = Factors(inputs, None if is_first else rounded(d_projection), rows, rounded(terms.d_products))
    return factors, Sums(None if operands.bias is None else sum_rows(d_gates), d_vectors)


def multiply(recurrence: Recurrence, kernel: Array, factors: Factors) -> Products:
    """`kernel` is rounded."""
    matmul, (inputs, d_projection, rows, d_products) = recurrence.matmul.for_cotangents(), factors
    d_projection = d_products[min(d_products)] if d_projection is None else d_projection
    return Products(
        matmul.over_rows(inputs, d_projection),
        {use: matmul.over_rows(rows[use], d_product) for use, d_product in d_products.items()},
        matmul.transposed(d_projection, kernel),
    )


def accumulate(recurrence: Recurrence, start: Array, products: Products, totals: Totals) -> Totals:
    d_kernel, d_matrices, d_xs = totals
    for (_, name), d_matrix in products.d_matrices.items():
        d_matrices = d_matrices | {name: d_matrices[name] + d_matrix}
    d_xs = windows.write_window(d_xs, products.d_inputs, start, recurrence.time_axis)
    return Totals(d_kernel + products.d_kernel, d_matrices, d_xs)


def add(totals: Any, more: Any) -> Any:
    return jax.tree.map(jnp.add, totals, more)


def sum_rows(array: Array) -> Array:
    return array.sum(tuple(range(array.ndim - 1)))
