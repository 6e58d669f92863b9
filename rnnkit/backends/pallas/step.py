"""One time step and its derivative, both taken from the cell's own `update`.

A kernel has to multiply between the parts of a step, so the step is cut at its one matmul: `rows` is what
goes in, and `advance` takes the products. These functions are for `elementwise.on_tiles`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rnnkit.backends.interface import Recurrence, StepMasks
from rnnkit.backends.pallas import elementwise
from rnnkit.cells import Gates, State, Weights


class Constants(NamedTuple):
    """What every step reads besides the matrix."""

    bias: Any
    """None, or a tuple by gate. Outside the kernels, the gates are joined."""
    vectors: Weights
    reset_to: State | None


class Record(NamedTuple):
    """All that a step sees. The tape holds those leaves that its derivative reads."""

    state: State
    inputs: Gates
    products: Gates
    activations: Gates = ()


@dataclasses.dataclass
class _Ops:
    """Hands out the products, and notes the activations or hands out those noted before."""

    record: Record
    rows: Any = None
    activations: Gates = ()

    def dot(self, name: str, rows: Array, gates: int) -> Gates:
        self.rows = rows
        return self.record.products

    def sigmoid(self, x: Array) -> Array:
        return self._activate(lax.logistic, lambda y: y * (1 - y), x)

    def tanh(self, x: Array) -> Array:
        return self._activate(lax.tanh, lambda y: (1 - y) * (1 + y), x)

    def _activate(
        self, function: Callable[[Array], Array], slope: Callable[[Array], Array], x: Array
    ) -> Array:
        if self.record.activations:
            y = _recall(slope, x, self.record.activations[len(self.activations)])
        else:
            y = function(x)
        self.activations += (y,)
        return y


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _recall(slope: Callable[[Array], Array], x: Array, y: Array) -> Array:
    """`y`, with the derivative of the activation that made it from `x`."""
    return y


@_recall.defjvp
def _(slope: Callable[[Array], Array], primals: Any, tangents: Any) -> tuple[Array, Array]:
    return primals[1], tangents[0] * slope(primals[1])


@dataclasses.dataclass(frozen=True)
class Step:
    recurrence: Recurrence

    def rows(self, state: State, constants: Constants, now: StepMasks) -> Array:
        """What the step multiplies by the recurrent kernel."""
        unknown = (jnp.zeros_like(state["h"]),) * self.recurrence.cell.gates
        return self._run(Record(state, unknown, unknown), constants, now)[1].rows

    def advance(self, record: Record, constants: Constants, now: StepMasks) -> tuple[State, Record]:
        """The next state, and the record with its activations."""
        state, ops = self._run(record, constants, now)
        return state, record._replace(activations=ops.activations)

    def pull_advance(
        self, record: Record, constants: Constants, now: StepMasks, d_state: State
    ) -> tuple[Record, Constants]:
        """The cotangents of `advance`'s arguments."""

        def replay(arguments: Record, constants: Constants) -> State:
            return self._run(arguments._replace(activations=record.activations), constants, now)[0]

        return jax.vjp(replay, record._replace(activations=()), constants)[1](d_state)

    def pull_rows(
        self, state: State, constants: Constants, now: StepMasks, d_rows: Array
    ) -> tuple[State, Constants]:
        """The cotangents of `rows`' arguments."""
        return jax.vjp(lambda state, constants: self.rows(state, constants, now), state, constants)[1](d_rows)

    def _run(self, record: Record, constants: Constants, now: StepMasks) -> tuple[State, _Ops]:
        ops: Any = _Ops(record)  # It lacks the operations that no accepted cell calls.
        bias, vectors, reset_to = constants
        inputs = record.inputs if bias is None else tuple(map(lax.add, record.inputs, bias))
        return self.recurrence.advance(record.state, inputs, vectors, reset_to, now, ops), ops


class Needs(NamedTuple):
    """What the backward pass of a step reads and writes."""

    taped: Record
    """For each leaf, whether it is read."""
    separate_products: bool
    """Whether the cotangents of the products differ from those of the inputs."""

    def keep(self, record: Record) -> list[Any]:
        """The leaves of a record that go on the tape."""
        leaves = zip(jax.tree.leaves(record), jax.tree.leaves(self.taped), strict=True)
        return [leaf for leaf, is_read in leaves if is_read]

    def restore(self, entries: list[Array]) -> Record:
        """The inverse of `keep`, with a mere type for each leaf that is not read."""
        remaining = iter(entries)
        return jax.tree.map(lambda is_read: next(remaining) if is_read else elementwise.NUMBER, self.taped)


def needs(step: Step, constants: Constants, schedule: StepMasks) -> Needs:
    """Only the structure of the arguments matters."""
    state = dict.fromkeys(step.recurrence.cell.state_features(), elementwise.NUMBER)
    gates = (elementwise.NUMBER,) * step.recurrence.cell.gates
    constants = constants._replace(bias=None if constants.bias is None else gates)
    _, _, (_, noted) = elementwise.trace(step.advance, Record(state, gates, gates), constants, schedule)
    record = jax.tree.map(lambda _: elementwise.NUMBER, noted)
    _, (taped, *_), (d_record, _) = elementwise.trace(step.pull_advance, record, constants, schedule, state)
    return Needs(taped, any(a is not b for a, b in zip(d_record.inputs, d_record.products, strict=True)))
