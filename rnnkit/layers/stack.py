"""Runs a stretch of time through layers and directions, with padding zeroed and dropout in its places."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rnnkit import backends
from rnnkit.backends import Operands, Recurrence, StepMasks
from rnnkit.cells import Cell, State, Weights
from rnnkit.core import masking
from rnnkit.core.precision import Matmul, cast
from rnnkit.layers import dropout
from rnnkit.layers.checkpointing import Results
from rnnkit.layers.dropout import Counters, Rates
from rnnkit.rng.masks import Examples

Slot = tuple[int, int]
"""The numbers of a layer and of one of its directions."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that is static about a call. Equal plans share one compiled program."""

    cell: Cell
    directions: tuple[tuple[str, bool], ...]
    """The name of each direction's parameters, and whether it runs in reverse."""
    rates: Rates
    truncate_every: int | None
    checkpoint_every: int | None
    returns_states: bool
    matmul: Matmul
    implementation: str
    time_axis: int
    audit_site: str | None
    """The caller's line, during an audit."""

    @property
    def slots(self) -> list[Slot]:
        """In the order of a carry's states."""
        return list(itertools.product(range(len(self.rates.inputs)), range(len(self.directions))))


class Timeline(NamedTuple):
    """What is known of each step before any is run. Arrays have the axes of the input but its last."""

    schedules: tuple[StepMasks, ...]
    """For each direction, without the masks of single units."""
    counters: Counters


def make_timeline(plan: Plan, mask: Array | None, resets: Array | None, counters: Counters) -> Timeline:
    every, axis, shape = plan.truncate_every, plan.time_axis, counters.positions.shape
    schedules = (
        StepMasks(
            mask,
            None if resets is None else masking.resets_in_running_order(resets, mask, reverse, axis),
            None if every is None else masking.truncations(every, mask, resets, shape, reverse, axis),
        )
        for _, reverse in plan.directions
    )
    return Timeline(tuple(schedules), counters)


def run(
    plan: Plan,
    weights: dict[Slot, tuple[Weights, State | None]],
    states: dict[Slot, State],
    xs: Array,
    timeline: Timeline,
    examples: Examples | None,
) -> Results:
    """Runs the slots that `states` names. `weights` has each one's arranged weights and state to reset to."""
    mask, finals, history = timeline.schedules[0].mask, {}, {}
    xs = masking.zero_padding(cast(xs, plan.matmul.accumulator), mask)
    for layer, slots in itertools.groupby(sorted(states), lambda slot: slot[0]):
        if examples is not None and plan.rates.inputs[layer]:
            xs = dropout.drop_input(plan.rates, layer, xs, examples, timeline.counters)
        outputs = []
        for slot in slots:
            schedule = _schedule(plan, slot, timeline, examples)
            finals[slot], output = _run_slot(plan, slot, *weights[slot], states[slot], xs, schedule)
            if plan.returns_states:
                history[slot], output = output, output["h"]
            outputs.append(output)
        xs = masking.zero_padding(jnp.concatenate(outputs, axis=-1), mask)
    is_last = max(states)[0] == plan.slots[-1][0]
    return Results(finals, xs.astype(plan.matmul.operand) if is_last else xs, history)


def _schedule(plan: Plan, slot: Slot, timeline: Timeline, examples: Examples | None) -> StepMasks:
    """The slot's whole schedule, time-major."""
    schedule = timeline.schedules[slot[1]]
    if examples is not None:
        address = plan.rates, slot, plan.cell, examples, timeline.counters
        if plan.rates.recurrent:
            schedule = schedule._replace(recurrent_keep=dropout.recurrent_mask(*address))
        if plan.rates.zoneout:
            schedule = schedule._replace(zoneout_keep=dropout.zoneout_masks(*address))
    return jax.tree.map(lambda flags: jnp.moveaxis(flags, plan.time_axis, 0), schedule)


def _run_slot(
    plan: Plan,
    slot: Slot,
    weights: Weights,
    reset_to: State | None,
    state: State,
    xs: Array,
    schedule: StepMasks,
) -> tuple[State, Any]:
    others = {name: weight for name, weight in weights.items() if name not in ("kernel", "bias")}
    operands = Operands(
        kernel=weights["kernel"],
        bias=weights.get("bias"),
        matrices={name: weight for name, weight in others.items() if weight.ndim == 2},
        vectors={name: weight for name, weight in others.items() if weight.ndim == 1},
        state=state,
        reset_to=reset_to,
        xs=xs,
    )
    recurrence = Recurrence(
        plan.cell,
        plan.matmul,
        reverse=plan.directions[slot[1]][1],
        time_axis=plan.time_axis,
        recurrent_dropout_rate=plan.rates.recurrent,
        zoneout_rate=plan.rates.zoneout,
        outputs_state=plan.returns_states,
    )
    return backends.BACKENDS[plan.implementation].run(recurrence, operands, schedule)
