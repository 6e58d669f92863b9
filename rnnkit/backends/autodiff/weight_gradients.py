"""The gradients of the matrices and the inputs, as a few large matmuls over the results of many steps."""

from collections.abc import Iterable

from jaxtyping import Array, Float

from rnnkit.cells import Weights
from rnnkit.core.precision import Matmul


def of_projection(
    matmul: Matmul,
    xs: Float[Array, "*rows features"],
    kernel: Float[Array, "features gates"],
    d_projection: Float[Array, "*rows gates"],
) -> tuple[Float[Array, "features gates"], Float[Array, "*rows features"]]:
    """The cotangents of `kernel` and `xs`, from that of `xs @ kernel`."""
    backward, (xs, kernel) = matmul.for_cotangents(), matmul.round((xs, kernel))
    return backward.outer(xs, d_projection), backward.transposed(d_projection, kernel)


def of_matrices(matmul: Matmul, dots: Iterable[tuple[str, Array, Array]]) -> Weights:
    """The cotangent of each matrix that is used, from the `(name, rows, d_products)` of every use."""
    totals: Weights = {}
    for name, rows, d_products in dots:
        term = matmul.for_cotangents().outer(matmul.round(rows), d_products)
        totals[name] = totals[name] + term if name in totals else term
    return totals
