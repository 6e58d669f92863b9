"""What each hint becomes on one CPU device: calls that XLA may not inline.

This leans on how XLA's `ThunkExecutor` and `ComputationKernelEmitter` work. An XLA that works otherwise
runs the same calls in order.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental.layout import Layout, with_layout_constraint
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.interpreters import partial_eval

Lowering = Callable[..., list[Array]]
"""`(jaxprs, *args)` gives the results of each jaxpr on the same arguments, in one list."""

_QUEUE = 8  # With more than this many pieces of work ready, XLA gives the later half to another thread.
_ONE_CORE_MATRIX = 2**18  # A larger one overflows the cache of one core, and XLA shares out the product.
_LIBRARY_SUM = 4096  # From this many elements on, XLA hands a sum to its library.

# One kernel holds only what XLA emits itself, and anything else fails to compile.
_EMITTED = frozenset(
    """abs add add_any and broadcast_in_dim concatenate convert_element_type custom_jvp_call custom_vjp_call
    div dynamic_slice dynamic_update_slice eq exp ge gt integer_pow jit le log logistic lt max min mul ne neg
    not or pad reduce_precision reshape rnnkit_hint rsqrt scan select_n slice split sqrt square squeeze
    stop_gradient sub tanh transpose""".split()  # noqa: SIM905
)


def evaluate(jaxpr: Jaxpr, *args: Array) -> list[Array]:
    return jax.core.eval_jaxpr(jaxpr, (), *args)


def apart(jaxprs: Sequence[Jaxpr], *args: Array) -> list[Array]:
    (jaxpr,) = jaxprs
    return _call(jaxpr, args)


def row_major(jaxprs: Sequence[Jaxpr], *args: Array) -> list[Array]:
    (jaxpr,) = jaxprs
    return [with_layout_constraint(a, Layout(tuple(range(a.ndim)))) for a in evaluate(jaxpr, *args)]


def as_one_kernel(jaxprs: Sequence[Jaxpr], *args: Array) -> list[Array]:
    (jaxpr,) = jaxprs
    if not all(map(_is_emitted, jaxpr.eqns)):
        return evaluate(jaxpr, *args)
    return _call(jaxpr, args, xla_cpu_small_call="true")


def side_by_side(jaxprs: Sequence[Jaxpr], *args: Array) -> list[Array]:
    """XLA plans memory in the order of the data flow, but at run time it waits only for memory that is used.

    So the calls are chained by operands that they ignore. That keeps the first one's arrays clear of the
    second one's scratch memory, and yet leaves all calls ready at once. Empty ones make the queue split.
    """
    if len(jaxprs) == 1:  # Nobody reads the other's results.
        return evaluate(*jaxprs, *args)

    work = sum(_multiplications(eqn) for eqn in jaxprs[0].eqns)
    if work < 2**22:
        return [*evaluate(jaxprs[0], *args), *evaluate(jaxprs[1], *args)]

    def both(*args: Array) -> list[Array]:
        early = link = _call(jaxprs[0], args)
        for _ in range(_QUEUE + 1):
            link = _call(None, link[:1])
        late = _call(jaxprs[1], args, after=link)
        read = partial_eval.dce_jaxpr(jaxprs[0], [True] * len(early))[1]
        return _call(None, early + late, after=list(itertools.compress(args, read)))

    return _call(jax.make_jaxpr(both)(*args).jaxpr, args)


def _call(
    jaxpr: Jaxpr | None, args: Sequence[Array], after: Sequence[Array] = (), **marks: str
) -> list[Array]:
    """With no jaxpr, the call is empty and returns its arguments. It ignores `after`."""
    first, *others = _hinted(jaxpr, list(args), after)
    return [set_xla_metadata(first, inlineable="false", **marks), *others]


@functools.partial(jax.jit, static_argnums=0)
def _hinted(jaxpr: Jaxpr | None, args: list[Array], after: Sequence[Array]) -> list[Array]:
    return args if jaxpr is None else evaluate(jaxpr, *args)


def _multiplications(eqn: JaxprEqn) -> int:
    if eqn.primitive.name != "dot_general":
        return sum(_multiplications(inner) for jaxpr in jaxprs_in_params(eqn.params) for inner in jaxpr.eqns)
    (contracted, _), _ = eqn.params["dimension_numbers"]
    return eqn.outvars[0].aval.size * math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted)


def _is_emitted(eqn: JaxprEqn) -> bool:
    types: list[Any] = [operand.aval for operand in eqn.invars]
    if eqn.primitive.name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        length = math.prod(types[0].shape[axis] for axis in contracted)
        vector, matrix = sorted(t.size for t in types)
        wide = all(t.dtype in (np.float32, np.float64) for t in types)
        return wide and vector == length and matrix <= _ONE_CORE_MATRIX
    if eqn.primitive.name == "reduce_sum":
        return types[0].size < _LIBRARY_SUM
    inner = (inner for jaxpr in jaxprs_in_params(eqn.params) for inner in jaxpr.eqns)
    return eqn.primitive.name in _EMITTED and all(map(_is_emitted, inner))
