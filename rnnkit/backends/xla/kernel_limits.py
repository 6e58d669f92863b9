"""Which jaxprs XLA's CPU compiler can, and should, make into one kernel."""

import math
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

_ONE_CORE_MATRIX = 2**18  # A larger one overflows the cache of one core, and XLA shares out the product.
_SMALL = 4096  # From this many elements on, XLA hands a sum to its library. Other work is worth a launch.

_WRAPPERS = frozenset({"custom_jvp_call", "custom_vjp_call", "jit", "rnnkit_hint", "scan"})
_EMITTED = frozenset(
    """abs add add_any and broadcast_in_dim concatenate convert_element_type div dynamic_slice eq exp ge gt
    integer_pow le log logistic lt max min mul ne neg not or pad reduce_precision reshape rsqrt select_n slice
    split sqrt square squeeze stop_gradient sub tanh transpose""".split()  # noqa: SIM905
)


def fits_one_kernel(jaxpr: Jaxpr) -> bool:
    """Whether all is small work that XLA emits itself. Before JAX 0.12, a library call would not compile."""
    return all(map(_fits, jaxpr.eqns))


def _fits(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    if name in _WRAPPERS:
        return all(map(fits_one_kernel, jaxprs_in_params(eqn.params)))
    if name == "dot_general":
        return _is_small_vector_product(eqn)
    if name == "reduce_sum":
        return _sizes(eqn.invars)[0] < _SMALL
    return name == "dynamic_update_slice" or (name in _EMITTED and max(_sizes(eqn.outvars)) < _SMALL)


def _is_small_vector_product(dot: JaxprEqn) -> bool:
    types: list[Any] = [operand.aval for operand in dot.invars]
    (axes, _), _ = dot.params["dimension_numbers"]
    (vector, matrix), length = sorted(_sizes(dot.invars)), math.prod(types[0].shape[axis] for axis in axes)
    wide = all(t.dtype in (np.float32, np.float64) for t in types)
    return wide and vector == length and matrix <= _ONE_CORE_MATRIX


def _sizes(variables: Any) -> list[int]:
    return [variable.aval.size for variable in variables]
