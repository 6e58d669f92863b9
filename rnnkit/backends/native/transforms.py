"""Makes JAX's transforms work on the kernels: derivatives, `vmap`, and the dropping of unread results.

A gradient runs the backward kernel. Tangents and higher derivatives come from the reference scan.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, partial_eval
from jaxtyping import PyTree

from rnnkit.backends import reference
from rnnkit.backends.autodiff.linear_call import linear_call
from rnnkit.backends.interface import Operands, Recurrence, Results, StepMasks, with_zeroed_padding
from rnnkit.backends.native import primitives
from rnnkit.backends.native.primitives import Pass, backward_p, forward_p


def run(recurrence: Recurrence, operands: Operands, masks: StepMasks) -> Results:
    # To return the states of padding, the kernels compute on it as a scan does.
    return (with_zeroed_padding(_run) if recurrence.return_states else _run)(recurrence, operands, masks)


def _run(recurrence: Recurrence, operands: Operands, masks: StepMasks) -> Results:
    """Brings any batch axes to one and adds the axis of members, as the primitives want, and back."""
    batch_shape, time_major = operands.some_state.shape[:-1], recurrence.time_axis == 0
    rows, steps = math.prod(batch_shape), operands.xs.shape[recurrence.time_axis]

    def reshaped(tree: PyTree[Array], *leading: int) -> PyTree[Array]:
        return jax.tree.map(lambda array: array.reshape(*leading, array.shape[-1]), tree)

    state, reset_to = reshaped((operands.state, operands.reset_to), rows)
    xs, sides = reshaped((operands.xs, operands.sides), *((steps, rows) if time_major else (rows, steps)))
    masks = jax.tree.map(
        lambda array: array.reshape(steps, rows, *array.shape[1 + len(batch_shape) :]), masks
    )
    arguments = operands._replace(state=state, reset_to=reset_to, xs=xs, sides=sides), masks
    recurrence = dataclasses.replace(recurrence, time_axis=int(not time_major))
    (final, outputs), _ = primitives.forward(recurrence, *jax.tree.map(lambda array: array[None], arguments))
    return reshaped(final, *batch_shape), reshaped(outputs, *operands.xs.shape[:-1])


def _forward_jvp(arrays: Sequence[Array], tangents: Sequence[Any], *, this: Pass) -> Any:
    recurrence, _, operands, masks = call = this.call(arrays)
    interval = this.interval or (call.interval() if call.members != 0 else 1)
    results, kept = primitives.forward(recurrence, operands, masks, interval)

    def jvp(known: PyTree, d_operands: Operands) -> Results:
        operands, masks, _ = known
        scan = functools.partial(primitives.scan, reference.run, recurrence, masks=masks)
        return jax.jvp(scan, (operands,), (d_operands,))[1]

    def vjp(known: PyTree, d_results: Results) -> Operands:
        (arrays, tree), (given, structure) = jax.tree.flatten((*known, d_results)), jax.tree.flatten(known[0])
        found = backward_p.bind(*arrays, this=Pass(recurrence, tree, interval, (True,) * len(given)))
        # The members' terms are added up for an operand that they share.
        sums = map(lambda a, d: d if a.shape == d.shape else d.sum(0, keepdims=True), given, found)
        return jax.tree.unflatten(structure, sums)

    d_operands = _instantiated(this.tree.unflatten(tangents)[0])
    d_results = linear_call(jvp, vjp, (operands, masks, kept), d_operands, like=results)
    extra = jax.tree.leaves(kept) if this.interval else []
    zeros = [ad.Zero(jax.typeof(array).to_tangent_aval()) for array in extra]
    return jax.tree.leaves(results) + extra, jax.tree.leaves(d_results) + zeros


def _backward_jvp(arrays: Sequence[Array], tangents: Sequence[Any], *, this: Pass) -> Any:
    operands, masks, _, d_results = this.tree.unflatten(arrays)
    dd_operands, _, _, dd_results = this.tree.unflatten(tangents)

    def scan(operands: Operands, d_results: Results) -> list[Array]:
        return primitives.scan_backward(reference.run, this, operands, masks, d_results)

    _, found = jax.jvp(scan, (operands, d_results), _instantiated((dd_operands, dd_results)))
    return backward_p.bind(*arrays, this=this), found


def _instantiated(tangents: PyTree) -> PyTree[Array]:
    return jax.tree.map(ad.instantiate_zeros, tangents, is_leaf=lambda tangent: isinstance(tangent, ad.Zero))


def _batch_as_members(
    primitive: Primitive, axis: Any, arrays: Sequence[Array], dims: Any, *, this: Pass
) -> Any:
    if all(dim is None for dim in dims):
        results = primitive.bind(*arrays, this=this)
        return results, [None] * len(results)
    arrays = [_with_lanes_at(0, array, dim) for array, dim in zip(arrays, dims, strict=True)]
    sizes = axis.size, next((array.shape[1] for array in arrays if array.shape[1] != 1), 1)
    merged = [array[0] if array.shape[:2] == (1, 1) else _merged(array, 0, sizes) for array in arrays]
    results = primitive.bind(*merged, this=this)
    return [result.reshape(*sizes, *result.shape[1:]) for result in results], [0] * len(results)


def _batch_forward(axis: Any, arrays: Sequence[Array], dims: Any, *, this: Pass) -> Any:
    """Lanes that share their weights become rows of one batch."""
    operands, masks = this.tree.unflatten(range(len(arrays)))
    mapped = {index for index, dim in enumerate(dims) if dim is not None}
    if not mapped or axis.size == 0 or mapped & set(jax.tree.leaves(operands[:4])):
        return _batch_as_members(forward_p, axis, arrays, dims, this=this)
    arrays, in_xs = list(arrays), 2 - this.recurrence.time_axis
    for tree, at in (
        ((operands.state, operands.reset_to), 1),
        (masks, 2),
        ((operands.xs, operands.sides), in_xs),
    ):
        for index in jax.tree.leaves(tree):
            lanes = _with_lanes_at(at, arrays[index], dims[index])
            sizes = axis.size, lanes.shape[at + 1]
            arrays[index] = _merged(lanes, at, sizes)
    operands, masks = this.tree.unflatten(arrays)
    (final, outputs), kept = primitives.forward(this.recurrence, operands, masks, this.interval)
    results = [
        (a, at) for tree, at in ((final, 1), (outputs, in_xs), (kept, 1)) for a in jax.tree.leaves(tree)
    ]
    return [a.reshape(*a.shape[:at], *sizes, *a.shape[at + 1 :]) for a, at in results], [
        at for _, at in results
    ]


def _with_lanes_at(axis: int, array: Array, dim: int | None) -> Array:
    return jnp.expand_dims(array, axis) if dim is None else jnp.moveaxis(array, dim, axis)


def _merged(array: Array, axis: int, sizes: tuple[int, int]) -> Array:
    """Joins this axis and the next, which are first broadcast to `sizes`."""
    before, after = array.shape[:axis], array.shape[axis + 2 :]
    return jnp.broadcast_to(array, (*before, *sizes, *after)).reshape(*before, math.prod(sizes), *after)


def _prune_forward(read: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Without a backward pass, nothing is kept."""
    equation = rest[-1]  # From JAX 0.12 on, it comes third.
    count = sum(var.aval.dtype == np.float32 for var in equation.outvars)
    if not any(read[count:]):
        this = dataclasses.replace(equation.params["this"], interval=0)
        equation = equation.replace(outvars=equation.outvars[:count], params={"this": this})
    return [any(read)] * len(equation.invars), equation if any(read) else None


def _prune_backward(read: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """The gradient of anything but the state is formed only if something reads it."""
    equation, this = rest[-1], rest[-1].params["this"]
    operands = this.tree.unflatten(range(this.tree.num_leaves))[0]
    always = jax.tree.leaves(operands.state)
    results = zip(itertools.compress(itertools.count(), this.wanted), equation.outvars, read, strict=False)
    kept = {index: var for index, var, is_read in results if is_read or index in always}
    this = dataclasses.replace(this, wanted=tuple(index in kept for index in range(len(this.wanted))))
    equation = equation.replace(outvars=list(kept.values()), params={"this": this})
    return [any(read)] * len(equation.invars), equation if any(read) else None


ad.primitive_jvps[forward_p], ad.primitive_jvps[backward_p] = _forward_jvp, _backward_jvp
batching.fancy_primitive_batchers[forward_p] = _batch_forward
batching.fancy_primitive_batchers[backward_p] = functools.partial(_batch_as_members, backward_p)
partial_eval.dce_rules[forward_p], partial_eval.dce_rules[backward_p] = _prune_forward, _prune_backward
