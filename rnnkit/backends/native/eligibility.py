"""Which cells the kernels can compute."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.dtypes import issubdtype, prng_key
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params

from rnnkit.backends import reference
from rnnkit.backends.interface import Operands, Recurrence, StepMasks, operand_types
from rnnkit.backends.native import calls
from rnnkit.backends.native.codegen import layout
from rnnkit.backends.native.host import Unsupported


@functools.lru_cache(1024)
def unsupported(recurrence: Recurrence, in_features: int) -> str | None:
    """What the kernels lack for the cell, in either pass."""
    if recurrence.spatial_shape:
        return "the kernels have no spatial axes and no convolution"
    try:
        types = [operand_types(recurrence, in_features, rows) for rows in (2, 3)]
        # A kernel outlasts the transforms around its first use, so it must not read the size of their axes.
        two_rows, three_rows = calls.outside_transforms(lambda: [_constants(*each) for each in types])
    except Exception as error:  # If the cell is at fault, the portable scan raises this for the call itself.
        return f"the cell cannot be traced on its own: {error}"
    for constant in two_rows:
        if isinstance(constant, jax.core.Tracer) or issubdtype(jax.typeof(constant).dtype, prng_key):
            return "the cell closes over a traced value or a key"
    # A kernel is written from a trace of two rows, and then runs any number of them.
    if [np.unique(a).tobytes() for a in two_rows] != [np.unique(a).tobytes() for a in three_rows]:
        return "the cell's result depends on the number of rows in the batch"
    recurrence, operands = types[0]
    if any(weight.dtype != np.float32 for weight in jax.tree.leaves(operands)):
        return "the cell arranges its weights in another type than float32"
    masks = StepMasks(
        None, None, zoneout_keep={} if recurrence.zoneout_rate and recurrence.draws_masks else None
    )
    signature = calls.signature(recurrence, jax.tree.map(lambda t: _array(1, *t.shape), operands), masks)
    try:
        layout.forward(signature, False, True)
        layout.backward(signature, False, (True,) * len(signature.raw), False)
    except Unsupported as error:
        return str(error)
    return None


def _constants(recurrence: Recurrence, operands: Operands) -> list[Any]:
    """The numbers that are written into the cell's step, when it is traced for these types."""

    def literals(jaxpr: Jaxpr) -> Iterator[Any]:
        for equation in jaxpr.eqns:
            yield from (operand.val for operand in equation.invars if isinstance(operand, Literal))
            for inner in jaxprs_in_params(equation.params):
                yield from literals(inner)

    traced = jax.make_jaxpr(functools.partial(reference.step, recurrence))(operands, StepMasks(None, None))
    return [*traced.consts, *literals(traced.jaxpr)]


def _array(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, np.float32)
