"""Runs checked arguments through every layer and direction, with masks, resets and dropout."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from rnnkit import backends, shapes, sharding, steps
from rnnkit.backends import Operands, Recurrence, Schedule
from rnnkit.carry import Carry, zero_carry
from rnnkit.cells import Cell, State, Weights
from rnnkit.parameters import Params
from rnnkit.precision import Matmul, cast
from rnnkit.rng import bits, masks


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that is static about a call. Equal plans share one compiled program."""

    cell: Cell
    directions: tuple[tuple[str, bool], ...]
    """The name of each direction's parameters, and whether it runs in reverse."""
    rates: tuple[float, ...]
    """The dropout rate on the input of each layer."""
    matmul: Matmul
    implementation: str
    time_axis: int
    audit_site: str | None
    """The caller's line, during an audit."""


class Call(NamedTuple):
    """The arrays of a call. `mask` and `resets` have the axes of `xs` but its last."""

    params: Params
    xs: Array
    initial_carry: Carry | None
    seq_lengths: Array | None
    mask: Array | None
    resets: Array | None
    reset_to: Carry | None
    key: Array | None
    example_ids: Array | None


@functools.partial(jax.jit, static_argnums=0)
def run(plan: Plan, call: Call) -> tuple[Carry, Array]:
    """The final carry and the outputs."""

    def sharded_like_inputs() -> tuple[PartitionSpec, PartitionSpec]:
        spec = sharding.spec_of(call.xs)[:-1]
        return PartitionSpec(*shapes.without(spec, plan.time_axis)), PartitionSpec(*spec)

    return sharding.compiler_sharded(functools.partial(_run, plan), (call,), sharded_like_inputs)


@functools.partial(jax.jit, static_argnums=0)
def run_step(plan: Plan, call: Call) -> tuple[Carry, Array]:
    """`run` for arrays that have no time axis."""
    xs, mask, resets = jax.tree.map(lambda array: array[None], (call.xs, call.mask, call.resets))
    final, ys = run(plan, call._replace(xs=xs, mask=mask, resets=resets))
    return final, ys[0]


def _run(plan: Plan, call: Call) -> tuple[Carry, Array]:
    axis, wide, shape = plan.time_axis, plan.matmul.accumulator, call.xs.shape[:-1]
    batch_shape = shapes.without(shape, axis)
    fresh = zero_carry(plan.cell.state_features(), len(plan.rates) * len(plan.directions), batch_shape, wide)
    initial = call.initial_carry or fresh
    states, reset_states = iter(initial.states), iter((call.reset_to or fresh).states)
    mask = steps.within_lengths(call.mask, call.seq_lengths, shape, axis)
    resets = None if call.resets is None else steps.within_lengths(call.resets, call.seq_lengths, shape, axis)
    if call.key is not None:
        places = masks.locate(call.key, call.example_ids, initial.position, mask, call.xs, axis)

    xs, finals = steps.zero_padding(cast(call.xs, wide), mask), []
    for layer, rate in enumerate(plan.rates):
        if rate:
            site = plan.audit_site and f"{plan.audit_site}, input of layer {layer}"
            xs = masks.apply(xs, rate, places, bits.Tag.STEP_DROPOUT, layer, site)
        outputs = []
        for name, reverse in plan.directions:
            weights, state, reset_to = call.params[f"layer_{layer}"][name], next(states), next(reset_states)
            final, hs = _run_direction(plan, reverse, weights, state, reset_to, xs, Schedule(mask, resets))
            finals.append(final)
            outputs.append(hs)
        xs = steps.zero_padding(jnp.concatenate(outputs, axis=-1), mask)

    position = initial.position + (shape[axis] if mask is None else mask.sum(axis, dtype=np.int32))
    segment = initial.segment if resets is None else initial.segment + resets.sum(axis, dtype=np.int32)
    return Carry(tuple(finals), position, segment), xs.astype(plan.matmul.operand)


def _run_direction(
    plan: Plan, reverse: bool, params: Weights, state: State, reset_to: State, xs: Array, schedule: Schedule
) -> tuple[State, Array]:
    mask, resets = jax.tree.map(lambda flags: jnp.moveaxis(flags, plan.time_axis, 0), schedule)
    if reverse and resets is not None:
        # A reset at t cuts between t - 1 and t, so running backwards it comes before step t - 1.
        resets = jnp.concatenate([resets[1:], jnp.zeros_like(resets[:1])])
    weights = dict(plan.cell.arrange(params))
    operands = Operands(
        kernel=weights.pop("kernel"),
        bias=weights.pop("bias", None),
        matrices={name: weight for name, weight in weights.items() if weight.ndim == 2},
        vectors={name: weight for name, weight in weights.items() if weight.ndim == 1},
        state=state,
        reset_to=None if resets is None else reset_to,
        xs=xs,
    )
    # Widened here, outside every loop, the weights get gradients that are summed in the wide type.
    arrays = cast(operands, plan.matmul.accumulator), Schedule(mask, resets)
    recurrence = Recurrence(plan.cell, plan.matmul, reverse, plan.time_axis)
    return backends.BACKENDS[plan.implementation].run(
        recurrence, *sharding.vary_over(arrays, sharding.varying_axes(arrays))
    )
