"""What a back end is asked to run: one layer in one direction."""

import dataclasses
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from rnnkit.cells import Cell, Gates, Ops, State, Weights, checks
from rnnkit.core import sharding, validation
from rnnkit.core.precision import Matmul
from rnnkit.rng import masks


class Refusal(ValueError):
    """A back end that was asked for by name cannot run a call."""

    def __init__(self, implementation: str, reason: str) -> None:
        super().__init__(implementation, reason)

    def __str__(self) -> str:
        implementation, reason = self.args
        return f"implementation={implementation!r} cannot run this call: {reason}. Use implementation=None."


class Problem(NamedTuple):
    """All that decides whether a back end can run a call."""

    cell: Cell
    matmul: Matmul
    shape: tuple[int, ...]
    """Of the input."""
    has_resets: bool
    step_options: tuple[str, ...] = ()
    """The names of the options in use that act inside the loop, such as `"zoneout_rate"`."""

    def options(self) -> list[str]:
        """All the options in use that make a step differ from the plain cell's."""
        names = "layer_norm", "projection_features", "peepholes"
        return [*(name for name in names if vars(self.cell).get(name)), *self.step_options]


class Operands(NamedTuple):
    """The differentiable arguments, all in the accumulator's type."""

    kernel: Array
    bias: Array | None
    matrices: Weights
    vectors: Weights
    state: State
    reset_to: State | None
    xs: Array
    """`[*batch, F]` with time inserted at `Recurrence.time_axis`. Finite on masked steps."""


class StepMasks(NamedTuple):
    """What happens to each row at each step: `[T, *batch]` booleans, or one step of them."""

    mask: Array | None
    """False: the step leaves the state as it is."""
    resets: Array | None
    """True: the state is reset before the step, in the order that steps are run."""
    cuts: Array | None = None
    """True: no gradient reaches the state from before the step."""
    recurrent_keep: Array | None = None
    """For each unit of `h`. False: it is dropped from the recurrent matmul."""
    zoneout_keep: State | None = None
    """For each unit of the state. False: it ignores its new value."""


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """The static part of the problem."""

    cell: Cell
    matmul: Matmul
    reverse: bool
    time_axis: int
    """Of the inputs and the outputs."""
    recurrent_dropout_rate: float = 0.0
    zoneout_rate: float = 0.0
    """With no masks in the schedule, the state takes its expectation."""
    outputs_state: bool = False

    def output(self, state: State) -> Any:
        """What a step adds to the outputs."""
        return state if self.outputs_state else state["h"]

    def split_gates(self, joined: Array) -> Gates:
        return tuple(jnp.split(joined, self.cell.gates, axis=-1))

    def prepare(self, products: Gates, vectors: Weights, ops: Ops) -> Gates:
        """The cell's `prepare`, for `x @ kernel` as one array or as one for each gate."""
        by_gate = len(products) == self.cell.gates
        gates = products if by_gate else self.split_gates(*products)
        prepared = tuple(self.cell.prepare(gates, spread_over_rows(vectors, gates[0]), ops))
        checks.check_prepared(self.cell, gates, prepared)
        if all(new is old for new, old in zip(prepared, gates, strict=True)):
            return products
        return prepared if by_gate else (jnp.concatenate(prepared, axis=-1),)

    def add_bias(self, inputs: Gates, bias: Array | None) -> Gates:
        if bias is None:
            return inputs
        parts = self.split_gates(bias)
        return tuple(x + jnp.broadcast_to(part, x.shape) for x, part in zip(inputs, parts, strict=True))

    def advance(
        self, state: State, inputs: Gates, vectors: Weights, reset_to: State | None, now: StepMasks, ops: Ops
    ) -> State:
        """One step: the cut, the reset, the cell's update, zoneout, then the mask."""
        if now.cuts is not None:
            state = _select_rows(now.cuts, lax.stop_gradient(state), state)
        if now.resets is not None:
            assert reset_to is not None
            state = _select_rows(now.resets, reset_to, state)
        dropping = None if now.recurrent_keep is None else _DroppingOps(ops, self, now.recurrent_keep)
        updated = self.cell.update(dict(state), inputs, vectors, cast(Ops, dropping or ops))
        checks.check_update(self.cell, state, updated)
        if dropping:
            dropping.check_used()
        updated = sharding.vary_over(updated, sharding.varying_axes(state))  # A part may be a constant.
        if now.zoneout_keep is not None:
            updated = jax.tree.map(jnp.where, now.zoneout_keep, updated, state)
        elif rate := self.zoneout_rate:
            updated = jax.tree.map(lambda new, old: (1 - rate) * new + rate * old, updated, state)
        return updated if now.mask is None else _select_rows(now.mask, updated, state)


@dataclasses.dataclass(frozen=True)
class _DroppingOps:
    """An executor's `Ops`, with recurrent dropout."""

    ops: Ops
    recurrence: Recurrence
    keep: Array
    used: list[str] = dataclasses.field(default_factory=list)

    def dot(self, name: str, rows: Array, gates: int) -> Gates:
        self.used.append(name)
        if name in self.recurrence.cell.recurrent_matrices():
            validation.check_shape(
                f"the rows for {name!r}", rows.shape, self.keep.shape, "h's, for recurrent dropout"
            )
            rows = masks.drop(rows, self.keep, self.recurrence.recurrent_dropout_rate)
        return self.ops.dot(name, rows, gates)

    def check_used(self) -> None:
        cell = self.recurrence.cell
        if not (wanted := set(cell.recurrent_matrices())) or not wanted.issubset(self.used):
            raise ValueError(
                f"recurrent dropout acts on {sorted(wanted)}, but {type(cell).__name__} multiplies by "
                f"{self.used}. Override recurrent_matrices() with the names that multiply h."
            )

    def __getattr__(self, name: str) -> Any:
        return getattr(self.ops, name)


def spread_over_rows(vectors: Weights, like: Array) -> Weights:
    """Gives one-axis weights the batch axes of `like`, so that cells need no rank promotion."""
    return {name: jnp.broadcast_to(v, (*like.shape[:-1], v.shape[-1])) for name, v in vectors.items()}


def _select_rows(rows: Array, chosen: State, others: State) -> State:
    return {name: jnp.where(rows[..., None], chosen[name], others[name]) for name in others}
