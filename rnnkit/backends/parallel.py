"""Runs a cell whose step is `a * state + b` in parallel over time, in plain JAX.

Such a step, taken from a state of zeros, gives `b`, and its derivative by the state is `a`. So one step with
time as a batch axis gives both for the whole sequence, masks and zoneout included, and an associative scan
joins them. Nothing is divided by `a`, and JAX derives the backward pass.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rnnkit.backends import linearity, reference
from rnnkit.backends.interface import Operands, Recurrence, Results, StepMasks
from rnnkit.backends.machine import Machine
from rnnkit.cells import State, forms
from rnnkit.core.validation import Shape


def refusal(recurrence: Recurrence, shape: Shape, machine: Machine) -> str | None:
    """Why this call cannot run in parallel over time, or should not by default, or None."""
    if not isinstance(shape[recurrence.time_axis], int):
        return "an associative scan cannot have a symbolic length"
    if recurrence.recurrent_dropout_rate:
        return "it has no recurrent dropout"
    if machine.platform == "cpu" and not recurrence.named_path:
        return "it does more work than a loop over time, which only an accelerator repays"
    return linearity.obstacle(recurrence, shape[-1])


def run(recurrence: Recurrence, operands: Operands, masks: StepMasks) -> Results:
    axis, steps = recurrence.time_axis, operands.xs.shape[recurrence.time_axis]
    first, last = (steps - 1, 0) if recurrence.reverse else (0, steps - 1)
    masks = jax.tree.map(lambda flags: jnp.moveaxis(flags, 0, axis), masks)
    initial, reset_to = jax.tree.map(lambda s: jnp.expand_dims(s, axis), (operands.state, operands.reset_to))
    is_first = lax.broadcasted_iota(np.int32, operands.xs.shape[:-1], axis) == first

    def step(state: State) -> State:
        given = operands._replace(state=forms.flatten(recurrence.forms, state), reset_to=reset_to)
        after, _ = reference.step(recurrence, given, masks._replace(cuts=None))
        return forms.restore(recurrence.forms, after)

    def scan(known: Array, before: State) -> State:
        """The state after each step, given the one `before` those steps at which it is `known`."""
        before = {name: jnp.where(known[..., None], part, 0) for name, part in before.items()}
        before = forms.restore(recurrence.forms, before)
        b, a = jax.jvp(step, (before,), (jax.tree.map(jnp.ones_like, before),))
        spans = _Span(a, b, known if masks.resets is None else known | masks.resets)
        return forms.flatten(recurrence.forms, lax.associative_scan(_join, spans, recurrence.reverse, axis).b)

    states = scan(is_first, initial)
    if masks.cuts is not None:  # Each group of steps is run again, from a state that passes no gradient back.

        def enter(start: Array, after: Array) -> Array:
            previous = jnp.roll(after, -1 if recurrence.reverse else 1, axis)
            before = jnp.where(is_first[..., None], start, previous)
            return jnp.where(masks.cuts[..., None], lax.stop_gradient(before), start)

        states = scan(is_first | masks.cuts, jax.tree.map(enter, initial, lax.stop_gradient(states)))

    # With an update that changes nothing, a step computes only the output.
    only_output = dataclasses.replace(linearity.with_update(recurrence, lambda s, *_: s), zoneout_rate=0)
    _, ys = reference.step(only_output, operands._replace(state=states), StepMasks(None, None))
    final = {name: lax.index_in_dim(part, last, axis, keepdims=False) for name, part in states.items()}
    return final, recurrence.outputs(states, ys)


class _Span(NamedTuple):
    """Consecutive steps, which take a state to `a * state + b`, or to `b` alone if one of them `restarts`."""

    a: State
    b: State
    restarts: Array


def _join(earlier: _Span, later: _Span) -> _Span:
    def unless_restarted(part: Array) -> Array:
        # Multiplying by zero would carry a NaN or an infinity into the next segment, or back in a gradient.
        return jnp.where(jnp.expand_dims(later.restarts, range(later.restarts.ndim, part.ndim)), 0, part)

    a, b, factor = jax.tree.map(unless_restarted, (earlier.a, earlier.b, later.a))
    return _Span(
        {name: factor[name] * a[name] for name in a},
        {name: factor[name] * b[name] + later.b[name] for name in b},
        earlier.restarts | later.restarts,
    )
