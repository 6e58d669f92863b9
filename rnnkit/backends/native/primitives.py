"""The two passes as JAX primitives, so that every transform works on them.

Lowered for one CPU device, or one shard of a `shard_map`, each is its kernel. Lowered for anything else it
is the portable scan. Derivatives other than the first in reverse mode come from the reference scan.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from rnnkit.backends import explanation, reference, xla
from rnnkit.backends.autodiff.custom_rule import plain_vjp
from rnnkit.backends.autodiff.linear_call import linear_call
from rnnkit.backends.interface import (
    Operands,
    Recurrence,
    Refusal,
    Results,
    Run,
    StepMasks,
    with_zeroed_padding,
)
from rnnkit.backends.native import calls


@dataclasses.dataclass(frozen=True)
class _Pass:
    """The parameter of both primitives. Each array has a leading axis of members, or of size 1 if shared."""

    recurrence: Recurrence
    tree: PyTreeDef
    """Of `(operands, masks)`, and in the backward pass also what was kept and the results' cotangents."""
    interval: int
    """The steps between the states that are kept. With 0, the forward pass keeps nothing."""
    wanted: tuple[bool, ...] = ()
    """In the backward pass, whether it returns each leaf of the operands' cotangents."""


def run(recurrence: Recurrence, operands: Operands, masks: StepMasks) -> Results:
    """Brings any batch axes to one, and adds the axis of members."""
    batch_shape, time_major = operands.state["h"].shape[:-1], recurrence.time_axis == 0
    rows, steps = math.prod(batch_shape), operands.xs.shape[recurrence.time_axis]
    state, reset_to = jax.tree.map(
        lambda a: a.reshape(rows, a.shape[-1]), (operands.state, operands.reset_to)
    )
    xs = operands.xs.reshape(*((steps, rows) if time_major else (rows, steps)), operands.xs.shape[-1])
    masks = jax.tree.map(lambda a: a.reshape(steps, rows, *a.shape[1 + len(batch_shape) :]), masks)
    arguments = jax.tree.map(
        lambda a: a[None], (operands._replace(state=state, reset_to=reset_to, xs=xs), masks)
    )
    (final, outputs), _ = _forward(dataclasses.replace(recurrence, time_axis=int(not time_major)), *arguments)
    return (
        jax.tree.map(lambda a: a.reshape(*batch_shape, a.shape[-1]), final),
        jax.tree.map(lambda a: a.reshape(*operands.xs.shape[:-1], a.shape[-1]), outputs),
    )


def _forward(recurrence: Recurrence, operands: Operands, masks: StepMasks, interval: int = 0) -> Any:
    leaves, tree = jax.tree.flatten((operands, masks))
    call = _Pass(recurrence, tree, interval)
    return jax.tree.unflatten(
        jax.tree.structure(_forward_types(call, leaves)), _forward_p.bind(*leaves, call=call)
    )


def _members(arrays: Sequence[Any]) -> int:
    return next((array.shape[0] for array in arrays if array.shape[0] != 1), 1)


def _forward_types(call: _Pass, arrays: Sequence[Any]) -> Any:
    (operands, masks), members = call.tree.unflatten(arrays), _members(arrays)
    if operands.kernel.shape[1] != operands.xs.shape[-1]:
        raise ValueError(
            f"a kernel of shape {operands.kernel.shape[1:]} cannot take {operands.xs.shape[-1]} features"
        )

    def shaped(*leading: int) -> dict[str, Any]:
        return {
            name: jax.ShapeDtypeStruct((members, *leading, a.shape[-1]), a.dtype)
            for name, a in operands.state.items()
        }

    results = shaped(operands.state["h"].shape[1]), call.recurrence.outputs(shaped(*operands.xs.shape[1:3]))
    return results, calls.kept_shapes(
        call.recurrence, operands, masks, members, call.interval
    ) if call.interval else None


def _backward_types(call: _Pass, arrays: Sequence[Any]) -> Operands:
    leaves, tree = jax.tree.flatten(call.tree.unflatten(arrays)[0])
    types = (jax.ShapeDtypeStruct((_members(arrays), *leaf.shape[1:]), leaf.dtype) for leaf in leaves)
    return tree.unflatten(t if wanted else None for t, wanted in zip(types, call.wanted, strict=True))


def _by_member(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Maps a function over the axis of members."""
    axes = jax.tree.map(lambda array: None if array.shape[0] == 1 else 0, arguments)
    arguments = jax.tree.map(lambda array: array[0] if array.shape[0] == 1 else array, arguments)
    if jax.tree.leaves(axes):
        return jax.vmap(function, axes)(*arguments)
    return jax.tree.map(lambda array: array[None], function(*arguments))


def _scan(run: Run, recurrence: Recurrence) -> Callable[[Operands, StepMasks], Results]:
    return functools.partial(with_zeroed_padding(run), recurrence)


def _scan_backward(
    run: Run, call: _Pass, operands: Operands, masks: StepMasks, d_results: Results
) -> list[Array]:
    """The backward pass by a scan, which runs its own forward pass first."""
    d_operands = _by_member(
        functools.partial(plain_vjp, _scan(run, call.recurrence)), operands, masks, d_results
    )
    return list(itertools.compress(jax.tree.leaves(d_operands), call.wanted))


def _lower_forward(native: bool, *arrays: Array, call: _Pass) -> list[Array]:
    (operands, masks), types = call.tree.unflatten(arrays), _forward_types(call, arrays)
    if native:
        return jax.tree.leaves(
            calls.forward(call.recurrence, _members(arrays), operands, masks, types, call.interval)
        )
    # The portable backward pass reads nothing that is kept. If a kernel ever did, it would find NaN.
    unread = jax.tree.map(lambda t: jnp.full(t.shape, np.uint32(0x7FC00000)), types[1])
    return jax.tree.leaves((_by_member(_scan(xla.run, call.recurrence), operands, masks), unread))


def _lower_backward(native: bool, *arrays: Array, call: _Pass) -> list[Array]:
    operands, masks, kept, d_results = arguments = call.tree.unflatten(arrays)
    if not native:
        return _scan_backward(xla.run, call, operands, masks, d_results)
    types = _backward_types(call, arrays)
    return jax.tree.leaves(
        calls.backward(call.recurrence, _members(arrays), *arguments, types, call.interval)
    )


def _forward_jvp(arrays: Sequence[Array], tangents: Sequence[Any], *, call: _Pass) -> Any:
    (operands, masks), members = call.tree.unflatten(arrays), _members(arrays)
    interval = call.interval or calls.interval(call.recurrence, operands, masks, members)
    results, kept = _forward(call.recurrence, operands, masks, interval)

    def jvp(known: Any, d_operands: Operands) -> Results:
        scan = functools.partial(_by_member, _scan(reference.run, call.recurrence))
        return jax.jvp(lambda operands: scan(operands, known[1]), (known[0],), (d_operands,))[1]

    def vjp(known: Any, d_results: Results) -> Operands:
        leaves, tree = jax.tree.flatten((*known, d_results))
        given = jax.tree.leaves(known[0])
        found = _backward_p.bind(*leaves, call=_Pass(call.recurrence, tree, interval, (True,) * len(given)))
        sums = [
            d.sum(0, keepdims=True) if a.shape != d.shape else d for a, d in zip(given, found, strict=True)
        ]
        return jax.tree.structure(known[0]).unflatten(sums)

    d_operands = jax.tree.map(ad.instantiate_zeros, call.tree.unflatten(tangents)[0], is_leaf=_is_zero)
    d_results = linear_call(jvp, vjp, (operands, masks, kept), d_operands, like=results)
    extra = jax.tree.leaves(kept) if call.interval else []
    zeros = [ad.Zero(jax.typeof(array).to_tangent_aval()) for array in extra]
    return jax.tree.leaves(results) + extra, jax.tree.leaves(d_results) + zeros


def _backward_jvp(arrays: Sequence[Array], tangents: Sequence[Any], *, call: _Pass) -> Any:
    (operands, masks, _, d_results), moving = call.tree.unflatten(arrays), call.tree.unflatten(tangents)
    moving = jax.tree.map(ad.instantiate_zeros, (moving[0], moving[3]), is_leaf=_is_zero)
    _, found = jax.jvp(
        lambda o, d: _scan_backward(reference.run, call, o, masks, d), (operands, d_results), moving
    )
    return _backward_p.bind(*arrays, call=call), found


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, ad.Zero)


def _batch_as_members(
    primitive: Primitive, axis: Any, arrays: Sequence[Array], dims: Sequence[Any], *, call: _Pass
) -> Any:
    if all(dim is None for dim in dims):
        results = primitive.bind(*arrays, call=call)
        return results, [None] * len(results)
    arrays = [
        array[None] if dim is None else jnp.moveaxis(array, dim, 0)
        for array, dim in zip(arrays, dims, strict=True)
    ]
    both = axis.size, next((array.shape[1] for array in arrays if array.shape[1] != 1), 1)
    results = primitive.bind(*(_merge(array, 0, both) for array in arrays), call=call)
    return [result.reshape(*both, *result.shape[1:]) for result in results], [0] * len(results)


def _merge(array: Array, axis: int, both: tuple[int, int], shareable: bool = True) -> Array:
    """Joins this axis and the next, which are first broadcast to the sizes `both`."""
    before, after = array.shape[:axis], array.shape[axis + 2 :]
    sizes = (1, 1) if shareable and array.shape[axis : axis + 2] == (1, 1) else both
    return jnp.broadcast_to(array, (*before, *sizes, *after)).reshape(*before, math.prod(sizes), *after)


def _batch_forward(axis: Any, arrays: Sequence[Array], dims: Sequence[Any], *, call: _Pass) -> Any:
    """Lanes that share their weights become rows of one batch."""
    operands, masks = call.tree.unflatten(range(len(arrays)))
    if any(dims[index] is not None for index in jax.tree.leaves(operands[:4])) or all(
        dim is None for dim in dims
    ):
        return _batch_as_members(_forward_p, axis, arrays, dims, call=call)
    of_xs = 2 - call.recurrence.time_axis
    row_axes = dict.fromkeys(jax.tree.leaves((operands.state, operands.reset_to)), 1)
    row_axes |= dict.fromkeys(jax.tree.leaves(masks), 2) | {operands.xs: of_xs}
    arrays = list(arrays)
    for index, at in row_axes.items():
        lanes = (
            jnp.expand_dims(arrays[index], at)
            if dims[index] is None
            else jnp.moveaxis(arrays[index], dims[index], at)
        )
        both = axis.size, lanes.shape[at + 1]
        arrays[index] = _merge(lanes, at, both, shareable=False)
    (final, outputs), kept = _forward(call.recurrence, *call.tree.unflatten(arrays), call.interval)
    axes = [at for tree, at in ((final, 1), (outputs, of_xs), (kept, 1)) for _ in jax.tree.leaves(tree)]
    results = zip(jax.tree.leaves((final, outputs, kept)), axes, strict=True)
    return [array.reshape(*array.shape[:at], *both, *array.shape[at + 1 :]) for array, at in results], axes


def _prune_forward(read: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Without a backward pass, nothing is kept."""
    equation = rest[-1]  # From JAX 0.12 on, it comes third.
    count = sum(var.aval.dtype == np.float32 for var in equation.outvars)
    if not any(read[count:]):
        call = dataclasses.replace(equation.params["call"], interval=0)
        equation = equation.replace(outvars=equation.outvars[:count], params={"call": call})
    return [any(read)] * len(equation.invars), equation if any(read) else None


def _prune_backward(read: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """The gradient of a weight or of the inputs is formed only if something reads it."""
    equation, call = rest[-1], rest[-1].params["call"]
    operands = call.tree.unflatten(range(call.tree.num_leaves))[0]
    always = jax.tree.leaves((operands.state, operands.reset_to))
    results = dict(
        zip(
            itertools.compress(itertools.count(), call.wanted),
            zip(equation.outvars, read, strict=True),
            strict=False,
        )
    )
    kept = {index: var for index, (var, is_read) in results.items() if is_read or index in always}
    call = dataclasses.replace(call, wanted=tuple(index in kept for index in range(len(call.wanted))))
    equation = equation.replace(outvars=list(kept.values()), params={"call": call})
    return [any(read)] * len(equation.invars), equation if any(read) else None


def _why_portable(module: Any, platform: str | None) -> str | None:
    """What only the lowering of a whole program shows."""
    if module.lowering_parameters.for_export:
        return "an exported function has to run without rnnkit"
    if platform != "cpu":
        return f"the program is compiled for {' and '.join(module.platforms)}"
    context = module.axis_context
    mesh = getattr(context, "mesh", None)  # Inside a shard_map.
    devices = (
        context.num_devices
        if mesh is None
        else math.prod(n for a, n in mesh.shape.items() if a not in context.manual_axes)
    )
    return None if devices == 1 else explanation.SHARDED


def _define(name: str, types: Callable[..., PyTree], lower: Callable[..., list[Array]]) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True

    @functools.cache
    def jitted(call: _Pass) -> Callable[..., Any]:
        return jax.jit(functools.partial(primitive.bind, call=call))

    def evaluate(*arrays: Array, call: _Pass) -> Any:
        with jax.disable_jit(False):
            return jitted(call)(*arrays)

    def result_types(*arrays: Any, call: _Pass) -> list[Any]:
        like = call.tree.unflatten(arrays)[0].xs  # The results vary over the same axes of a shard_map.
        spread = like.sharding.update(spec=jax.P())
        return [
            like.update(shape=t.shape, dtype=t.dtype, weak_type=False, sharding=spread)
            for t in jax.tree.leaves(types(call, arrays))
        ]

    def lower_for(platform: str | None, context: Any, *values: Any, call: _Pass) -> Any:
        if reason := _why_portable(context.module_context, platform):
            if call.recurrence.named_path:
                raise Refusal("native", reason)
            explanation.note_portable(reason)
        is_empty = context.avals_out[0].size == 0  # Under a vmap over no lanes.
        function = functools.partial(lower, not (reason or is_empty))
        return mlir.lower_fun(function, multiple_results=True)(context, *values, call=call)

    primitive.def_impl(evaluate)
    primitive.def_abstract_eval(result_types)
    for platform in ("cpu", None):
        mlir.register_lowering(primitive, functools.partial(lower_for, platform), platform=platform)
    return primitive


_forward_p = _define("rnnkit_forward", _forward_types, _lower_forward)
_backward_p = _define("rnnkit_backward", _backward_types, _lower_backward)
ad.primitive_jvps[_forward_p], ad.primitive_jvps[_backward_p] = _forward_jvp, _backward_jvp
batching.fancy_primitive_batchers[_forward_p] = _batch_forward
batching.fancy_primitive_batchers[_backward_p] = functools.partial(_batch_as_members, _backward_p)
partial_eval.dce_rules[_forward_p], partial_eval.dce_rules[_backward_p] = _prune_forward, _prune_backward
