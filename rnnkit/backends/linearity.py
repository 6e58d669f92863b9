"""Reads off a cell's traced update whether it is `a * state + b`. Where in doubt, the answer is no."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from rnnkit.backends import reference
from rnnkit.backends.autodiff import graph
from rnnkit.backends.autodiff.graph import Node, Value
from rnnkit.backends.interface import Recurrence, StepMasks, operand_types
from rnnkit.cells import State

# For each primitive that keeps the form `a * state + b`, the sets of its operands that may hold the state.
_LINEAR: dict[str, tuple[set[int], ...]] = {
    **dict.fromkeys(("add", "sub"), ({0}, {1}, {0, 1})),
    **dict.fromkeys(("neg", "div", "copy", "convert_element_type"), ({0},)),
    "mul": ({0}, {1}),
    "select_n": ({1}, {2}, {1, 2}),
}


class _Term(NamedTuple):
    """A value that is `a * state + b`, or one half of that.

    From 0.12 on, JAX multiplies a complex array by a real one half by half. The result is linear in the
    complex state only if both halves were scaled alike.
    """

    a: tuple[Any, ...] = ()
    """The operations that have scaled the state. Equal tuples mean equal factors."""
    half: str | None = None


@functools.lru_cache(1024)
def obstacle(recurrence: Recurrence, in_features: int) -> str | None:
    """What keeps the cell's update from being `a * state + b` in each part of the state, or None."""
    traces = []

    def inspect(state: State, *others: Any) -> State:
        traces.append(graph.trace(lambda state: recurrence.cell.update(state, *others), [state], ["jit"]))
        return state

    try:
        described, operands = operand_types(recurrence, in_features, rows=2)
        step = functools.partial(reference.step, with_update(described, inspect))
        jax.eval_shape(step, operands, StepMasks(None, None))
        (state,), updated, effects = traces[0]
        reasons = [_obstacle_in_part(name, state, updated[name]) for name in state]
    except Exception as error:  # If the cell is at fault, the portable scan raises this for the call itself.
        return f"the cell cannot be traced on its own: {error}"
    if effects:
        return "the cell's update has an effect, such as a debug print, which belongs to one step"
    return next((f"the cell's update is not a * state + b: {reason}" for reason in reasons if reason), None)


def with_update(recurrence: Recurrence, update: Callable[..., State]) -> Recurrence:
    """For `reference.step` alone: the new cell still equals the old one, so no cache may see it."""
    cell = copy.copy(recurrence.cell)
    object.__setattr__(cell, "update", update)
    return dataclasses.replace(recurrence, cell=cell)


def _obstacle_in_part(name: str, state: dict[str, Value], updated: Value) -> str | None:
    nodes, read = graph.dependencies([updated], ())
    if others := [other for other in state if other != name and state[other] in read]:
        return f"its new {name!r} reads the state's {others[0]!r}"
    terms = {state[name]: _Term()}
    for node in nodes:
        if held := {place: terms[operand] for place, operand in enumerate(node.operands) if operand in terms}:
            if (term := _apply(node, held)) is None:
                return f"its new {name!r} passes the state through {node.equation.primitive.name}"
            terms[node.results[0]] = term
    if (updated.type.shape, updated.type.dtype) != (state[name].type.shape, state[name].type.dtype):
        return f"its new {name!r} has another shape or type than the old"
    return None


def _apply(node: Node, held: dict[int, _Term]) -> _Term | None:
    """The result of a node whose operands at some places hold the state, or None if it is not linear."""
    primitive, (place, term) = node.equation.primitive.name, next(iter(held.items()))
    if primitive in ("real", "imag"):
        return _Term(term.a, primitive)
    if primitive == "complex":
        return _Term(term.a) if held == {0: _Term(term.a, "real"), 1: _Term(term.a, "imag")} else None
    if set(held) not in _LINEAR.get(primitive, ()) or any(other.half != term.half for other in held.values()):
        return None
    if node.results[0].type.dtype != node.operands[place].type.dtype:
        return None
    if primitive in ("add", "sub") and len(held) == 1:  # The other operand belongs to b.
        return term._replace(a=("neg", term.a)) if (primitive, place) == ("sub", 1) else term
    operands = (held[at].a if at in held else _identity(value) for at, value in enumerate(node.operands))
    return term._replace(a=(primitive, *operands))


def _identity(value: Value) -> Any:
    """Each use of a number is a value of its own, so numbers are compared as numbers."""
    is_number = value.constant is not None and not isinstance(value.constant, jax.core.Tracer)
    return np.asarray(value.constant).item() if is_number and not value.type.shape else value
