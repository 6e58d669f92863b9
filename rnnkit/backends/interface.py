"""What a back end is asked to run: one layer in one direction."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from rnnkit.cells import Cell, Gates, Ops, State, Weights, checks
from rnnkit.core import masking, sharding, validation
from rnnkit.core.precision import Matmul
from rnnkit.rng import masks


class Refusal(ValueError):
    """A back end that was asked for by name cannot run a call."""

    def __init__(self, implementation: str, reason: str) -> None:
        super().__init__(implementation, reason)

    def __str__(self) -> str:
        implementation, reason = self.args
        return f"implementation={implementation!r} cannot run this call: {reason}. Use implementation=None."


class Operands(NamedTuple):
    """The differentiable arguments, all in the accumulator's type."""

    kernel: Float[Array, "in_features gates"]
    bias: Float[Array, " gates"] | None
    matrices: Weights
    vectors: Weights
    state: State
    reset_to: State | None
    xs: Float[Array, "*steps in_features"]
    """`steps` are the batch axes, with time inserted at `Recurrence.time_axis`."""


class StepMasks(NamedTuple):
    """What happens to each row at each step. A single step's masks lack the time axis."""

    mask: Bool[Array, " time *batch"] | None
    """False: the step leaves the state as it is."""
    resets: Bool[Array, " time *batch"] | None
    """True: the state is reset before the step, in the order that steps are run."""
    cuts: Bool[Array, " time *batch"] | None = None
    """True: no gradient reaches the state from before the step."""
    recurrent_keep: Bool[Array, "time *batch features"] | None = None
    """False: this unit of `h` is dropped from the recurrent matmul."""
    zoneout_keep: dict[str, Bool[Array, "time *batch features"]] | None = None
    """False: this unit of the state ignores its new value."""


Results = tuple[State, Any]
"""The final state, and its `Recurrence.outputs` after every step, with the leading axes of `xs`."""

Run = Callable[["Recurrence", Operands, StepMasks], Results]


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """The one description of what a back end computes. Each keyword is an option that acts in the loop."""

    cell: Cell
    matmul: Matmul
    time_axis: int
    """Of the inputs and the outputs."""
    reverse: bool = False
    use_bias: bool = True
    draws_masks: bool = False
    """Whether the call has a key for dropout."""
    is_sharded: bool = False
    """Whether the types of its arrays show that the compiler splits the call over several devices."""
    named_path: bool = False
    """Whether the layer asks for its back end by name, so that no other may stand in."""
    later_in_features: int | None = None
    """In a stack, the width of the inputs of each layer after the first."""
    _: dataclasses.KW_ONLY
    resets: bool = False
    recurrent_dropout_rate: float = 0.0
    zoneout_rate: float = 0.0
    """Without `draws_masks`, the state takes its expectation."""
    truncate_every: int | None = None
    return_states: bool = False

    def options(self, *supported: str) -> list[str]:
        """The cell's keywords and these that are in use, but for the `supported` ones."""
        return [
            field.name
            for owner in (self.cell, self)
            for field in dataclasses.fields(owner)
            if field.kw_only and field.name not in supported and getattr(owner, field.name) != field.default
        ]

    def outputs(self, state: dict[str, Any]) -> Any:
        """What is returned for every step: `h`, or the whole state."""
        return state if self.return_states else state["h"]

    def output_parts(self, outputs: Any) -> dict[str, Any]:
        """`outputs` as parts of the state."""
        return outputs if self.return_states else {"h": outputs}

    def split_gates(self, joined: Array) -> Gates:
        return tuple(jnp.split(joined, self.cell.gates, axis=-1))

    def prepare(self, products: Gates, vectors: Weights, ops: Ops) -> Gates:
        """The cell's `prepare`, for `x @ kernel` as one array or as one for each gate."""
        by_gate = len(products) == self.cell.gates
        gates = products if by_gate else self.split_gates(*products)
        with checks.explaining_unknown_names(self.cell, vectors):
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
        with checks.explaining_unknown_names(self.cell, vectors):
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


def with_zeroed_padding(run: Run) -> Run:
    """Wraps a back end that computes on padding: NaN there reaches nothing, and the outputs there are 0.

    With `return_states`, the outputs on padding are the unchanged state instead.
    """

    def wrapped(recurrence: Recurrence, operands: Operands, masks: StepMasks) -> Results:
        mask = None if masks.mask is None else jnp.moveaxis(masks.mask, 0, recurrence.time_axis)
        state, outputs = run(recurrence, operands._replace(xs=masking.zero_padding(operands.xs, mask)), masks)
        return state, outputs if recurrence.return_states else masking.zero_padding(outputs, mask)

    return wrapped
