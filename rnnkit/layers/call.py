"""Runs a checked call as one jitted function, which turns the carry and flags into the layers' operands."""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from rnnkit.carry import Carry, fresh_carry
from rnnkit.cells import State, Weights, checks, forms
from rnnkit.cells.forms import Form
from rnnkit.core import masking, sharding, validation
from rnnkit.core.precision import cast
from rnnkit.layers import checkpointing, dropout, stack
from rnnkit.layers.plan import Plan, Slot
from rnnkit.layers.stack import Timeline
from rnnkit.parameters import Params
from rnnkit.rng import auditing, masks


class Call(NamedTuple):
    """The arguments of a call that hold arrays: as the user gave them, until `arguments` has checked them."""

    params: Params
    xs: Any
    sides: Any
    initial_carry: Carry | None
    seq_lengths: Any
    mask: Any
    resets: Any
    reset_to: Carry | None
    key: Array | None
    example_ids: Any


@functools.partial(jax.jit, static_argnums=0)
def run(plan: Plan, call: Call) -> Any:
    """The final carry, the outputs, and if the plan asks for it the carry after every step."""

    def sharded_like_inputs() -> tuple[PartitionSpec, ...]:
        spec = sharding.spec_of(call.xs)[: -1 - len(plan.shared.spatial_shape)]
        by_step = [PartitionSpec(*spec)] * (2 if plan.shared.return_states else 1)
        return PartitionSpec(*validation.without(spec, plan.shared.time_axis)), *by_step

    return sharding.compiler_sharded(functools.partial(_run, plan), (call,), sharded_like_inputs)


@functools.partial(jax.jit, static_argnums=0)
def run_step(plan: Plan, call: Call) -> tuple[Carry, Array]:
    """`run` for arrays that have no time axis."""
    timed = {name: getattr(call, name) for name in ("xs", "sides", "mask", "resets")}
    final, ys = run(plan, call._replace(**jax.tree.map(lambda array: array[None], timed)))
    return final, ys[0]


def _run(plan: Plan, call: Call) -> tuple[Any, ...]:
    recurrence, spatial_shape = plan.shared, plan.shared.spatial_shape
    call = call._replace(xs=Form((*spatial_shape, call.xs.shape[-1])).flatten(call.xs))
    axis, wide, shape = recurrence.time_axis, recurrence.matmul.accumulator, call.xs.shape[:-1]
    by_slot = {slot: plan.recurrences[slot[0]] for slot in plan.slots}
    cells = [each.cell for each in by_slot.values()]
    fresh = fresh_carry(cells, validation.without(shape, axis), spatial_shape, wide)

    def flattened(carry: Carry) -> dict[Slot, State]:
        states = zip(plan.slots, carry.states, strict=True)
        return {slot: cast(forms.flatten(by_slot[slot].forms, state), wide) for slot, state in states}

    def restored(states: dict[Slot, State]) -> tuple[State, ...]:
        return tuple(forms.restore(by_slot[slot].forms, states[slot]) for slot in plan.slots)

    initial = call.initial_carry or fresh
    mask = masking.within_lengths(masking.as_booleans(call.mask), call.seq_lengths, shape, axis)
    if (resets := masking.as_booleans(call.resets)) is not None:
        resets = masking.within_lengths(resets, call.seq_lengths, shape, axis)
    counters = dropout.Counters(
        masking.positions(initial.position, mask, shape, axis), masking.totals(initial.segment, resets, axis)
    )
    examples = _identify(plan, call, counters.positions, mask)
    timeline = stack.make_timeline(plan, mask, resets, counters)

    # Widened here, outside every loop, the weights get gradients that are summed in the wide type.
    widened = {(n, d): cast(call.params[f"layer_{n}"][plan.directions[d][0]], wide) for n, d in plan.slots}
    arranged = {slot: _arrange(plan, slot, dict(widened[slot]), examples) for slot in plan.slots}
    as_stored = all(w is widened[slot].get(name) for slot in plan.slots for name, w in arranged[slot].items())
    plan = _note_narrow_arrays(plan, call, as_stored)
    weights = {
        slot: (arranged[slot], None if resets is None else state)
        for slot, state in flattened(call.reset_to or fresh).items()
    }
    inputs = jax.tree.map(
        lambda x: x if jnp.issubdtype(x.dtype, jnp.floating) else cast(x, wide), (call.xs, call.sides)
    )
    arrays = weights, flattened(initial), inputs, timeline, examples
    finals, ys, history = _run_layers(plan, *sharding.vary_over(arrays, sharding.varying_axes(arrays)))
    ids = masks.unsigned(call.example_ids)
    invalid = masking.invalid_rows(axis, (call.mask, call.resets), [(ids, masks.LARGEST_ID)])
    if invalid is not None:
        finals = jax.tree.map(lambda part: masking.fill_with_nan(part, invalid.squeeze(axis)), finals)
        ys, history = jax.tree.map(lambda steps: masking.fill_with_nan(steps, invalid), (ys, history))

    position = initial.position + (shape[axis] if mask is None else mask.sum(axis, dtype=np.int32))
    segment = initial.segment if resets is None else initial.segment + resets.sum(axis, dtype=np.int32)
    carry = Carry(restored(finals), position, segment)
    copies = len(plan.directions) if plan.merge == "concat" else 1
    ys = Form((*spatial_shape, copies * cells[-1].output_features())).restore(ys)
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
    # With no features, this varies under vmap and shard_map wherever any of the inputs does.
    inputs = jnp.concatenate([x[..., :0] == 0 for x in (call.xs, *call.sides.values())], axis=-1)
    examples = masks.identify(
        call.key, call.example_ids, inputs, plan.shared.time_axis, by_example=by_example
    )
    # Weight dropout alone needs no ids. Without them, a shard or a lone row cannot say which example it is.
    numbered = by_example or call.example_ids is not None or (call.xs.ndim > 2 and not sharding.manual_axes())
    if plan.audit_site is not None and numbered:
        # A mask that lasts is logged at each position, so that a later chunk does not count as reuse.
        for name, site in dropout.sites(plan, examples.key).items():
            where, keys = f"{plan.audit_site}, {name}", examples.keys_below(site)
            auditing.note_masks(where, examples.key, keys, examples.ids, positions, mask, inputs)
    return examples


def _note_narrow_arrays(plan: Plan, call: Call, weights_as_stored: bool) -> Plan:
    """Tells the back ends which arrays they can read or write in 16 bits, without changing a value."""
    operand, last = plan.shared.matmul.operand, len(plan.recurrences) - 1

    def narrow(layer: int) -> frozenset[str]:
        kinds = {
            "weights": weights_as_stored and all(w.dtype == operand for w in jax.tree.leaves(call.params)),
            "xs": layer == 0 and call.xs.dtype == operand and not plan.input_rates[0],
            "outputs": layer == last and plan.merge == "concat" and not (plan.residual and layer),
        }
        return frozenset(kind for kind, holds in kinds.items() if holds and operand.itemsize == 2)

    recurrences = (dataclasses.replace(each, narrow=narrow(n)) for n, each in enumerate(plan.recurrences))
    return dataclasses.replace(plan, recurrences=tuple(recurrences))


def _arrange(plan: Plan, slot: Slot, weights: Weights, examples: masks.Examples | None) -> Any:
    if examples is not None and plan.weight_dropout_rate:
        weights = dropout.drop_weights(plan, slot, weights, examples.key)
    cell = plan.recurrences[slot[0]].cell
    arranged = dict(cell.arrange(weights))
    checks.check_arranged(cell, arranged)
    return arranged


def _run_layers(
    plan: Plan,
    weights: Any,
    states: Any,
    inputs: tuple[Array, dict[str, Array]],
    timeline: Timeline,
    examples: masks.Examples | None,
) -> checkpointing.Results:
    xs, sides = inputs
    function, length = functools.partial(stack.run, plan), xs.shape[plan.shared.time_axis]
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
    for layer, stage in enumerate(stages):
        sweeps = [
            checkpointing.Sweep(*({slot: tree[slot] for slot in slots} for tree in (weights, states)))
            for slots in stage
        ]
        results = checkpointing.run(
            function,
            plan.checkpoint_every,
            plan.shared.time_axis,
            reverse,
            (sweeps, (xs, sides)),
            (timeline, examples),
        )
        ys = results.ys
        xs = stack.finish_layer(plan, layer, xs, jnp.split(ys, 2, axis=-1)) if len(sweeps) > 1 else ys
        for state, past in zip(results.state, results.history, strict=True):
            finals |= state
            history |= past
    return checkpointing.Results(finals, xs, history)
