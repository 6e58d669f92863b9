"""Runs a checked call as one jitted function, which turns the carry and flags into the layers' operands."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from rnnkit.carry import Carry, fresh_carry
from rnnkit.cells import State, checks, forms
from rnnkit.cells.forms import Form
from rnnkit.core import masking, sharding, validation
from rnnkit.core.precision import cast
from rnnkit.layers import checkpointing, dropout, stack
from rnnkit.layers.plan import Plan, Slot
from rnnkit.layers.stack import Timeline
from rnnkit.parameters import Params
from rnnkit.rng import auditing, masks


class Call(NamedTuple):
    """The arrays of a call. `mask` and `resets` have the batch and time axes of `xs`."""

    params: Params
    xs: Array
    sides: tuple[Array, ...]
    initial_carry: Carry | None
    seq_lengths: Array | None
    mask: Array | None
    resets: Array | None
    reset_to: Carry | None
    key: Array | None
    example_ids: Array | None


@functools.partial(jax.jit, static_argnums=0)
def run(plan: Plan, call: Call) -> Any:
    """The final carry, the outputs, and if the plan asks for it the carry after every step."""

    def sharded_like_inputs() -> tuple[PartitionSpec, ...]:
        spec = sharding.spec_of(call.xs)[: -1 - len(plan.recurrence.spatial_shape)]
        by_step = [PartitionSpec(*spec)] * (2 if plan.recurrence.return_states else 1)
        return PartitionSpec(*validation.without(spec, plan.recurrence.time_axis)), *by_step

    return sharding.compiler_sharded(functools.partial(_run, plan), (call,), sharded_like_inputs)


@functools.partial(jax.jit, static_argnums=0)
def run_step(plan: Plan, call: Call) -> tuple[Carry, Array]:
    """`run` for arrays that have no time axis."""
    timed = {name: getattr(call, name) for name in ("xs", "sides", "mask", "resets")}
    final, ys = run(plan, call._replace(**jax.tree.map(lambda array: array[None], timed)))
    return final, ys[0]


def _run(plan: Plan, call: Call) -> tuple[Any, ...]:
    recurrence, spatial_shape = plan.recurrence, plan.recurrence.spatial_shape
    call = call._replace(xs=Form((*spatial_shape, call.xs.shape[-1])).flatten(call.xs))
    axis, wide, shape = recurrence.time_axis, recurrence.matmul.accumulator, call.xs.shape[:-1]
    fresh = fresh_carry(
        recurrence.cell, len(plan.slots), validation.without(shape, axis), spatial_shape, wide
    )

    def flattened(carry: Carry) -> dict[Slot, State]:
        states = (cast(forms.flatten(recurrence.forms, state), wide) for state in carry.states)
        return dict(zip(plan.slots, states, strict=True))

    def restored(states: dict[Slot, State]) -> tuple[State, ...]:
        return tuple(forms.restore(recurrence.forms, states[slot]) for slot in plan.slots)

    initial = call.initial_carry or fresh
    mask = masking.within_lengths(masking.as_booleans(call.mask), call.seq_lengths, shape, axis)
    if (resets := masking.as_booleans(call.resets)) is not None:
        resets = masking.within_lengths(resets, call.seq_lengths, shape, axis)
    counters = dropout.Counters(
        masking.positions(initial.position, mask, shape, axis), masking.totals(initial.segment, resets, axis)
    )
    examples = _identify(plan, call, counters.positions, mask)
    timeline = stack.make_timeline(plan, mask, resets, counters)

    weights = {
        slot: (_arrange(plan, slot, call.params, examples), None if resets is None else state)
        for slot, state in flattened(call.reset_to or fresh).items()
    }
    inputs = tuple(
        x if jnp.issubdtype(x.dtype, jnp.floating) else cast(x, wide) for x in (call.xs, *call.sides)
    )
    arrays = weights, flattened(initial), inputs, timeline, examples
    finals, ys, history = _run_layers(plan, *sharding.vary_over(arrays, sharding.varying_axes(arrays)))
    invalid = masking.invalid_rows(axis, (call.mask, call.resets), [(call.example_ids, masks.LARGEST_ID)])
    if invalid is not None:
        finals = jax.tree.map(lambda part: masking.fill_with_nan(part, invalid.squeeze(axis)), finals)
        ys, history = jax.tree.map(lambda steps: masking.fill_with_nan(steps, invalid), (ys, history))

    position = initial.position + (shape[axis] if mask is None else mask.sum(axis, dtype=np.int32))
    segment = initial.segment if resets is None else initial.segment + resets.sum(axis, dtype=np.int32)
    carry = Carry(restored(finals), position, segment)
    ys = ys.reshape(*shape, *spatial_shape, ys.shape[-1] // math.prod(spatial_shape))
    if not recurrence.return_states:
        return carry, ys
    positions = counters.positions + (1 if mask is None else mask.astype(np.int32))
    segments = jnp.broadcast_to(counters.segments, shape)
    return carry, ys, Carry(restored(history), positions, segments)


def _identify(plan: Plan, call: Call, positions: Array, mask: Array | None) -> masks.Examples | None:
    """The address of each row, if the call draws masks."""
    if call.key is None:
        return None
    by_example = plan.by_example
    examples = masks.identify(
        call.key, call.example_ids, call.xs, plan.recurrence.time_axis, by_example=by_example
    )
    # Weight dropout alone needs no ids. Without them, a shard or a lone row cannot say which example it is.
    numbered = by_example or call.example_ids is not None or (call.xs.ndim > 2 and not sharding.manual_axes())
    if plan.audit_site is not None and numbered:
        # A mask that lasts is logged at each position, so that a later chunk does not count as reuse.
        for name, site in dropout.sites(plan, examples.key).items():
            where, keys = f"{plan.audit_site}, {name}", examples.keys_below(site)
            auditing.note_masks(where, examples.key, keys, examples.ids, positions, mask, call.xs)
    return examples


def _arrange(plan: Plan, slot: Slot, params: Params, examples: masks.Examples | None) -> Any:
    layer, direction = slot
    # Widened here, outside every loop, the weights get gradients that are summed in the wide type.
    weights = cast(
        params[f"layer_{layer}"][plan.directions[direction][0]], plan.recurrence.matmul.accumulator
    )
    if examples is not None and plan.weight_dropout_rate:
        weights = dropout.drop_weights(plan, slot, weights, examples.key)
    arranged = dict(plan.recurrence.cell.arrange(weights))
    checks.check_arranged(plan.recurrence.cell, arranged)
    return arranged


def _run_layers(
    plan: Plan,
    weights: Any,
    states: Any,
    inputs: tuple[Array, ...],
    timeline: Timeline,
    examples: masks.Examples | None,
) -> checkpointing.Results:
    xs, *sides = inputs
    function, length = functools.partial(stack.run, plan), xs.shape[plan.recurrence.time_axis]
    # A length that is symbolic, under jax.export, cannot be cut into windows.
    if plan.checkpoint_every is None or not isinstance(length, int) or length <= plan.checkpoint_every:
        return function(weights, states, inputs, timeline, examples)

    # Layers that run one way go through each window together, so nothing between them spans the sequence.
    stages = [[plan.slots]]
    if len(plan.directions) > 1:
        stages = [
            [[slot] for slot in pair] for _, pair in itertools.groupby(plan.slots, lambda slot: slot[0])
        ]
    reverse = [reverse for _, reverse in plan.directions]
    finals: dict[Slot, State] = {}
    history: dict[Slot, State] = {}
    for stage in stages:
        sweeps = [
            checkpointing.Sweep(*({slot: tree[slot] for slot in slots} for tree in (weights, states)))
            for slots in stage
        ]
        results = checkpointing.run(
            function,
            plan.checkpoint_every,
            plan.recurrence.time_axis,
            reverse,
            (sweeps, (xs, *sides)),
            (timeline, examples),
        )
        xs = stack.merge(plan, results.ys) if len(sweeps) > 1 else results.ys
        for state, past in zip(results.state, results.history, strict=True):
            finals |= state
            history |= past
    return checkpointing.Results(finals, xs, history)
