"""Which cells the kernels can compute."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.dtypes import issubdtype, prng_key
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params

from rnnkit.backends.interface import Recurrence, StepMasks, spread_over_rows
from rnnkit.backends.native import calls
from rnnkit.backends.native.codegen import layout
from rnnkit.backends.native.host import Unsupported
from rnnkit.cells import State, Weights


@functools.lru_cache(1024)
def unsupported(recurrence: Recurrence, in_features: int) -> str | None:
    """What the kernels lack for the cell, in either pass."""
    cell = recurrence.cell
    types = {
        name: jax.ShapeDtypeStruct(weight.shape, np.float32)
        for name, weight in cell.weights(in_features).items()
        if recurrence.use_bias or weight.role != "bias"
    }
    try:
        weights = jax.eval_shape(lambda weights: dict(cell.arrange(weights)), types)
        # A kernel outlasts the transforms around its first use, so it must not read the size of their axes.
        two_rows, three_rows = calls.outside_transforms(
            lambda: [_constants(recurrence, weights, rows) for rows in (2, 3)]
        )
    except Exception as error:  # If the cell is at fault, the portable scan raises this for the call itself.
        return f"the cell cannot be traced on its own: {error}"
    for constant in two_rows:
        if isinstance(constant, jax.core.Tracer) or issubdtype(jax.typeof(constant).dtype, prng_key):
            return "the cell closes over a traced value or a key"
    # A kernel is written from a trace of two rows, and then runs any number of them.
    if [np.unique(a).tobytes() for a in two_rows] != [np.unique(a).tobytes() for a in three_rows]:
        return "the cell's result depends on the number of rows in the batch"
    shapes = {name: weight.shape for name, weight in weights.items()}
    signature = calls.signature(recurrence, shapes, bool(recurrence.zoneout_rate and recurrence.draws_masks))
    try:
        layout.forward(signature, True), layout.backward(signature)
    except Unsupported as error:
        return str(error)
    return None


def _constants(recurrence: Recurrence, weights: Weights, rows: int) -> list[Any]:
    """The numbers that are written into the cell's step, when it is traced for so many rows."""

    def step(weights: Weights, state: State, products: jax.Array) -> State:
        ops = PlainOps(recurrence.matmul, weights)
        vectors = spread_over_rows(
            {n: w for n, w in weights.items() if w.ndim == 1 and n != "bias"}, products
        )
        inputs = recurrence.prepare(recurrence.split_gates(products), vectors, ops)
        return recurrence.advance(state, inputs, vectors, None, StepMasks(None, None), ops)

    def literals(jaxpr: Jaxpr) -> Iterator[Any]:
        for equation in jaxpr.eqns:
            yield from (operand.val for operand in equation.invars if isinstance(operand, Literal))
            for inner in jaxprs_in_params(equation.params):
                yield from literals(inner)

    widths = recurrence.cell.state_features(), weights["kernel"].shape[1]
    traced = jax.make_jaxpr(step)(
        weights, *jax.tree.map(lambda width: jax.ShapeDtypeStruct((rows, width), np.float32), widths)
    )
    return [*traced.consts, *literals(traced.jaxpr)]
