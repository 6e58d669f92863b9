"""The two passes as JAX primitives: their types and their lowering. `transforms` has their other rules.

Lowered for one CPU device, or one shard of a `shard_map`, each is its kernel. Lowered for anything else it
is the portable scan. Each array has a leading axis of members, which has size 1 if they all share it.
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
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxtyping import PyTree

from rnnkit.backends import explanation, xla
from rnnkit.backends.autodiff.custom_rule import plain_vjp
from rnnkit.backends.interface import (
    Operands,
    Recurrence,
    Refusal,
    Results,
    Run,
    StepMasks,
    with_zeroed_padding,
)
from rnnkit.backends.native.calls import Call, Kept


@dataclasses.dataclass(frozen=True)
class Pass:
    """The parameter of both primitives."""

    recurrence: Recurrence
    tree: Any
    """Of `(operands, masks)`, and in the backward pass also what was kept and the results' cotangents."""
    interval: int
    """The steps between the states that are kept. With 0, the forward pass keeps nothing."""
    wanted: tuple[bool, ...] = ()
    """In the backward pass, whether it returns each leaf of the operands' cotangents."""

    def call(self, arrays: Sequence[Any]) -> Call:
        operands, masks = self.tree.unflatten(arrays)[:2]
        members = next((array.shape[0] for array in arrays if array.shape[0] != 1), 1)
        return Call(self.recurrence, members, operands, masks)


def forward(
    recurrence: Recurrence, operands: Operands, masks: StepMasks, interval: int = 0
) -> tuple[Results, Kept | None]:
    arrays, tree = jax.tree.flatten((operands, masks))
    this = Pass(recurrence, tree, interval)
    return jax.tree.unflatten(
        jax.tree.structure(_forward_types(this, arrays)), forward_p.bind(*arrays, this=this)
    )


def scan(run: Run, recurrence: Recurrence, operands: Operands, masks: StepMasks) -> Results:
    """The forward pass by one of the scans."""
    return _by_member(functools.partial(with_zeroed_padding(run), recurrence), operands, masks)


def scan_backward(
    run: Run, this: Pass, operands: Operands, masks: StepMasks, d_results: Results
) -> list[Array]:
    """The backward pass by one of the scans, which runs its own forward pass first."""
    vjp = functools.partial(plain_vjp, functools.partial(with_zeroed_padding(run), this.recurrence))
    return list(itertools.compress(jax.tree.leaves(_by_member(vjp, operands, masks, d_results)), this.wanted))


def _by_member(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    axes = jax.tree.map(lambda array: None if array.shape[0] == 1 else 0, arguments)
    arguments = jax.tree.map(lambda array: array[0] if array.shape[0] == 1 else array, arguments)
    if jax.tree.leaves(axes):
        return jax.vmap(function, axes)(*arguments)
    return jax.tree.map(lambda array: array[None], function(*arguments))


def _forward_types(this: Pass, arrays: Sequence[Any]) -> PyTree:
    return this.call(arrays).forward_types(this.interval)


def _backward_types(this: Pass, arrays: Sequence[Any]) -> Operands:
    call = this.call(arrays)
    leaves, tree = jax.tree.flatten(call.operands)
    types = (jax.ShapeDtypeStruct((call.members, *leaf.shape[1:]), leaf.dtype) for leaf in leaves)
    return jax.tree.unflatten(
        tree, [t if wanted else None for t, wanted in zip(types, this.wanted, strict=True)]
    )


def _lower_forward(native: bool, *arrays: Array, this: Pass) -> list[Array]:
    call = this.call(arrays)
    if native:
        return jax.tree.leaves(call.forward(this.interval))
    # The portable backward pass reads nothing that is kept. If a kernel ever did, it would find NaN.
    unread = jax.tree.map(
        lambda t: jnp.full(t.shape, np.uint32(0x7FC00000)), call.forward_types(this.interval)[1]
    )
    return jax.tree.leaves((scan(xla.run, this.recurrence, call.operands, call.masks), unread))


def _lower_backward(native: bool, *arrays: Array, this: Pass) -> list[Array]:
    operands, masks, kept, d_results = this.tree.unflatten(arrays)
    if not native:
        return scan_backward(xla.run, this, operands, masks, d_results)
    return jax.tree.leaves(
        this.call(arrays).backward(this.interval, kept, d_results, _backward_types(this, arrays))
    )


def why_portable(module: Any, platform: str | None) -> str | None:
    """What only the lowering of a whole program shows."""
    if module.lowering_parameters.for_export:
        return "an exported function has to run without rnnkit"
    if platform != "cpu":
        return f"the program is compiled for {' and '.join(module.platforms)}"
    context = module.axis_context
    if not hasattr(context, "mesh"):
        return None if context.num_devices == 1 else explanation.SHARDED
    sizes = [size for axis, size in context.mesh.shape.items() if axis not in context.manual_axes]
    return None if math.prod(sizes) == 1 else explanation.SHARDED


def _define(name: str, types: Callable[..., PyTree], lower: Callable[..., list[Array]]) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True

    @functools.cache
    def jitted(this: Pass) -> Callable[..., Any]:
        return jax.jit(functools.partial(primitive.bind, this=this))

    def evaluate(*arrays: Array, this: Pass) -> list[Array]:
        with jax.disable_jit(False):
            return jitted(this)(*arrays)

    def result_types(*arrays: Any, this: Pass) -> list[Any]:
        xs = this.tree.unflatten(arrays)[0].xs  # The results vary over the same axes of a shard_map.
        like = functools.partial(xs.update, weak_type=False, sharding=xs.sharding.update(spec=jax.P()))
        return [like(shape=t.shape, dtype=t.dtype) for t in jax.tree.leaves(types(this, arrays))]

    def lower_for(platform: str | None, context: Any, *values: Any, this: Pass) -> Any:
        if reason := why_portable(context.module_context, platform):
            if this.recurrence.named_path:
                raise Refusal("native", reason)
            explanation.note_portable(reason)
        call = this.call(context.avals_in)
        is_empty = call.members * call.operands.xs.size == 0  # Under a vmap over no lanes.
        function = functools.partial(lower, not (reason or is_empty))
        return mlir.lower_fun(function, multiple_results=True)(context, *values, this=this)

    primitive.def_impl(evaluate)
    primitive.def_abstract_eval(result_types)
    for platform in ("cpu", None):
        mlir.register_lowering(primitive, functools.partial(lower_for, platform), platform=platform)
    return primitive


forward_p = _define("rnnkit_forward", _forward_types, _lower_forward)
backward_p = _define("rnnkit_backward", _backward_types, _lower_backward)
