"""Translates the two ways in which other frameworks' weights differ: the gate order, and a second bias."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rnnkit.cells import Cell, ConvLSTMCell, ElmanCell, GRUCell, LSTMCell
from rnnkit.core.precision import accumulation_dtype, common_dtype

Arrays = dict[str, np.ndarray]
Orders = Mapping[type[Cell], str]
"""A letter for each gate of each cell, in the order in which a framework stores them."""

OUR_ORDERS: Orders = {LSTMCell: "ifgo", GRUCell: "rzn", ElmanCell: "h", ConvLSTMCell: "ifgo"}
OUR_PEEPHOLES = "ifo"


class Products(NamedTuple):
    """The weights of a cell's two products, each with its own bias, with gates along the last axis."""

    kernel: np.ndarray
    recurrent_kernel: np.ndarray
    input_bias: np.ndarray | None = None
    recurrent_bias: np.ndarray | None = None


def reorder(array: np.ndarray, source: str, target: str) -> np.ndarray:
    """Moves the gates along the last axis from one order to another."""
    blocks = dict(zip(source, np.split(array, len(source), axis=-1), strict=True))
    return np.concatenate([blocks[gate] for gate in target], axis=-1)


def merge(cell: Cell, products: Products, orders: Orders = OUR_ORDERS) -> Arrays:
    """Turns another framework's weights into ours, by reordering the gates and adding the two biases."""
    kernel, recurrent_kernel, input_bias, recurrent_bias = _reordered(cell, products, orders, OUR_ORDERS)
    weights = {"kernel": kernel, "recurrent_kernel": recurrent_kernel}
    if input_bias is None and recurrent_bias is None:
        return weights
    dtype = common_dtype(products)
    biases = np.zeros((2, kernel.shape[-1]), accumulation_dtype(dtype))
    for row, bias in enumerate((input_bias, recurrent_bias)):
        biases[row] = 0 if bias is None else bias
    if isinstance(cell, GRUCell) and cell.reset_after:
        # The reset gate multiplies this part, so it cannot join the sum.
        weights["candidate_bias"] = biases[1, -cell.features :].astype(dtype)
        biases[1, -cell.features :] = 0
    return weights | {"bias": biases.sum(0).astype(dtype)}


def split(cell: Cell, weights: Arrays, orders: Orders = OUR_ORDERS) -> Products:
    """Undoes `merge`. The recurrent bias is zero wherever the input's can do its work."""
    products = Products(weights["kernel"], weights["recurrent_kernel"])
    if "bias" in weights:
        candidate = weights.get("candidate_bias", weights["bias"][:0])
        recurrent_bias = np.pad(candidate, (len(weights["bias"]) - len(candidate), 0))
        products = products._replace(input_bias=weights["bias"], recurrent_bias=recurrent_bias)
    return _reordered(cell, products, OUR_ORDERS, orders)


def _reordered(cell: Cell, products: Products, source: Orders, target: Orders) -> Products:
    return Products._make(
        None if array is None else reorder(array, source[type(cell)], target[type(cell)])
        for array in products
    )
