"""Runs a cell whose step is `a * state + b` in parallel over time, in plain JAX.

Such a step, taken from a state of zeros, gives `b`, and its derivative by the state is `a`. So one step with
time as a batch axis gives both for the whole sequence, masks and zoneout included, and an associative scan
joins them. Nothing is divided by `a`, and JAX derives the backward pass.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rnnkit.backends import reference
from rnnkit.backends.autodiff import graph
from rnnkit.backends.interface import Operands, Recurrence, Results, StepMasks
from rnnkit.backends.machine import Machine
from rnnkit.cells import State, Weights, forms
from rnnkit.core.validation import Shape


def refusal(recurrence: Recurrence, shape: Shape, machine: Machine) -> str | None:
    """Why this call cannot run in parallel over time, or should not by default, or None."""
    if not isinstance(shape[recurrence.time_axis], int):
        return "an associative scan cannot have a symbolic length"
    if recurrence.recurrent_dropout_rate:
        return "it has no recurrent dropout"
    if machine.platform == "cpu" and not recurrence.named_path:
        return "it does more work than a loop over time, which only an accelerator repays"
    return _nonlinearity(recurrence, shape[-1])


def run(recurrence: Recurrence, operands: Operands, masks: StepMasks) -> Results:
    axis, steps = recurrence.time_axis, operands.xs.shape[recurrence.time_axis]
    first, last = (steps - 1, 0) if recurrence.reverse else (0, steps - 1)
    masks = jax.tree.map(lambda flags: jnp.moveaxis(flags, 0, axis), masks)
    initial, reset_to = jax.tree.map(lambda s: jnp.expand_dims(s, axis), (operands.state, operands.reset_to))
    is_first = lax.broadcasted_iota(np.int32, operands.xs.shape[:-1], axis) == first

    def step(state: State) -> State:
        given = operands._replace(state=forms.flatten(recurrence.forms, state), reset_to=reset_to)
        return forms.restore(
            recurrence.forms, reference.step(recurrence, given, masks._replace(cuts=None))[0]
        )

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
            before = jnp.where(
                is_first[..., None], start, jnp.roll(after, -1 if recurrence.reverse else 1, axis)
            )
            return jnp.where(masks.cuts[..., None], lax.stop_gradient(before), start)

        states = scan(is_first | masks.cuts, jax.tree.map(enter, initial, lax.stop_gradient(states)))

    only_output = _with_update(dataclasses.replace(recurrence, zoneout_rate=0), lambda state, *_: state)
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


def _with_update(recurrence: Recurrence, update: Callable[..., State]) -> Recurrence:
    """For `reference.step` alone: the new cell still equals the old one, so no cache may see it."""
    cell = copy.copy(recurrence.cell)
    object.__setattr__(cell, "update", update)
    return dataclasses.replace(recurrence, cell=cell)


@functools.lru_cache(1024)
def _nonlinearity(recurrence: Recurrence, in_features: int) -> str | None:
    """What keeps the cell's update from being `a * state + b` in each part of the state, or None."""
    cell, dtype, found = recurrence.cell, recurrence.matmul.accumulator, []

    def inspect(state: State, *others: Any) -> State:
        found.append(
            _first_nonlinear(*graph.trace(lambda state: cell.update(state, *others), [state], ["jit"]))
        )
        return state

    def step(weights: Weights) -> Any:
        def rows(width: int) -> Array:
            return jnp.zeros((2, width), dtype)

        described, sorted_weights = recurrence.with_weights(dict(cell.arrange(weights)))
        state = {name: rows(form.width) for name, form in recurrence.forms.items()}
        xs = rows(math.prod(recurrence.spatial_shape) * in_features)
        operands = Operands(*sorted_weights, state, None, xs, tuple(map(rows, cell.side_features().values())))
        return reference.step(_with_update(described, inspect), operands, StepMasks(None, None))

    declared = {n: w for n, w in cell.weights(in_features).items() if recurrence.use_bias or w.role != "bias"}
    try:
        jax.eval_shape(step, {name: jax.ShapeDtypeStruct(w.shape, dtype) for name, w in declared.items()})
    except Exception as error:  # If the cell is at fault, the portable scan raises this for the call itself.
        return f"the cell cannot be traced on its own: {error}"
    return found[0]


# For each primitive that keeps the form `a * state + b`, the sets of its operands that may hold the state.
_LINEAR = {
    **dict.fromkeys(("add", "sub"), ({0}, {1}, {0, 1})),
    **dict.fromkeys(("neg", "div", "copy", "convert_element_type"), ({0},)),
    "mul": ({0}, {1}),
    "select_n": ({1}, {2}, {1, 2}),
}


def _first_nonlinear(
    arguments: list[dict[str, graph.Value]], updated: dict[str, graph.Value], effects: list[graph.Node]
) -> str | None:
    (state,) = arguments
    if effects:
        return "the cell's update has an effect, such as a debug print, which belongs to one step"
    for name, value in updated.items():
        nodes, read = graph.dependencies([value], ())
        prefix = f"the cell's update is not a * state + b: its new {name!r}"
        if others := [other for other in state if other != name and state[other] in read]:
            return f"{prefix} reads the state's {others[0]!r}"
        holding = {state[name]}
        for node in nodes:
            if not (places := {place for place, operand in enumerate(node.operands) if operand in holding}):
                continue
            primitive = node.equation.primitive.name
            if places not in _LINEAR.get(primitive, ()) or node.results[0].type.dtype != value.type.dtype:
                return f"{prefix} passes the state through {primitive}"
            holding.update(node.results)
    return None
