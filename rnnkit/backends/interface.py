"""What a back end is asked to run: one layer in one direction."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from rnnkit.backends.operations import CellOps, Executor
from rnnkit.cells import Cell, Gates, Ops, State, Weights, checks, forms
from rnnkit.cells.forms import Form
from rnnkit.core import masking, sharding, validation
from rnnkit.core.precision import Matmul
from rnnkit.core.validation import Shape
from rnnkit.rng import masks

OUTPUT = "<output>"
"""The name of the cell's output among the parts of its state."""


class Refusal(ValueError):
    """A back end that was asked for by name cannot run a call."""

    def __init__(self, implementation: str, reason: str) -> None:
        super().__init__(implementation, reason)

    def __str__(self) -> str:
        implementation, reason = self.args
        return f"implementation={implementation!r} cannot run this call: {reason}. Use implementation=None."


class Operands(NamedTuple):
    """The differentiable arguments, all in the accumulator's type. All but the matrices are flat."""

    kernel: Float[Array, "in_features gates"] | Any
    """None if the cell sees its raw input."""
    bias: Float[Array, " gates"] | None
    matrices: Weights
    vectors: Weights
    state: State
    reset_to: State | None
    xs: Float[Array, "*steps in_features"]
    """`steps` are the batch axes, with time inserted at `Recurrence.time_axis`."""
    sides: tuple[Float[Array, "*steps _"], ...] = ()

    @property
    def raw(self) -> tuple[Any, ...]:
        """The inputs that the cell reads as they are."""
        return (self.xs, *self.sides) if self.kernel is None else self.sides

    @property
    def some_state(self) -> Array:
        """An array with the batch axes and one more."""
        return next(iter(self.state.values()))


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
    narrow: frozenset[str] = frozenset()
    """Which of the "weights", the "xs" and the "outputs" are 16-bit arrays outside the back end."""
    spatial_shape: Shape = ()
    vector_forms: tuple[tuple[str, Form], ...] = ()
    """Those of the elementwise weights that have been flattened. `with_weights` sets it."""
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

    @functools.cached_property
    def forms(self) -> dict[str, Form]:
        """Those of the state."""
        return forms.of_state(self.cell, self.spatial_shape)

    @property
    def output_form(self) -> Form:
        return Form((*self.spatial_shape, self.cell.output_features()))

    def outputs(self, state: dict[str, Any], output: Any) -> Any:
        """What is returned for every step: the output, or a dict of that and the parts of the state."""
        return state | {OUTPUT: output} if self.return_states else output

    def output_parts(self, outputs: Any) -> tuple[dict[str, Any], Any]:
        """The inverse of `outputs`. The state is empty unless it is returned."""
        if not self.return_states:
            return {}, outputs
        return {name: outputs[name] for name in self.forms}, outputs[OUTPUT]

    def with_weights(self, arranged: Weights) -> tuple["Recurrence", tuple[Any, Any, Weights, Weights]]:
        """Sorts the cell's arranged weights into the first four `Operands`."""
        others, kernel, bias = dict(arranged), None, None
        if "kernel" in others and not self.spatial_shape:
            kernel, bias = others.pop("kernel"), others.pop("bias", None)
        elementwise = [name for name, weight in self.cell.weights(1).items() if weight.role == "elementwise"]
        matrices = {name: w for name, w in others.items() if w.ndim > 1 and name not in elementwise}
        checks.check_matrices(self.cell, kernel, matrices)
        found = {
            n: Form(w.shape or (1,), jnp.iscomplexobj(w)) for n, w in others.items() if n not in matrices
        }
        vectors = {name: form.flatten(jnp.atleast_1d(others[name])) for name, form in found.items()}
        changed = tuple((name, form) for name, form in found.items() if form != Form(vectors[name].shape))
        return dataclasses.replace(self, vector_forms=changed), (kernel, bias, matrices, vectors)

    def split_gates(self, joined: Array) -> Gates:
        return tuple(jnp.split(joined, self.cell.gates, axis=-1))

    def prepare(self, products: Gates, vectors: Weights, executor: Executor) -> Gates:
        """The cell's `prepare`, for `x @ kernel` as one array or as one for each gate."""
        by_gate = len(products) == self.cell.gates
        gates = products if by_gate else self.split_gates(*products)
        vectors = self._restore_vectors(spread_over_rows(vectors, gates[0]))
        with checks.explaining_unknown_names(self.cell, vectors):
            prepared = tuple(self.cell.prepare(gates, vectors, cast(Ops, CellOps(executor))))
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
        self,
        state: State,
        inputs: Gates,
        vectors: Weights,
        reset_to: State | None,
        now: StepMasks,
        executor: Executor,
    ) -> tuple[State, Array]:
        """One step: the cut, the reset, the cell's update, zoneout, the mask, then the cell's output.

        `inputs` are any gates, and then `Operands.raw`.
        """
        if now.cuts is not None:
            state = _select_rows(now.cuts, lax.stop_gradient(state), state)
        if now.resets is not None:
            assert reset_to is not None
            state = _select_rows(now.resets, reset_to, state)
        cell, like = self.cell, next(iter(state.values()))
        if self.spatial_shape:
            channels = inputs[0].shape[-1] // math.prod(self.spatial_shape)
            x = Form((*self.spatial_shape, channels)).restore(inputs[0])
            inputs = x, *(self._spread_over_space(side, side.shape[-1:]) for side in inputs[1:])
        vectors, ops = self._restore_vectors(vectors), CellOps(executor)
        if now.recurrent_keep is not None:
            ops = CellOps(executor, functools.partial(self._drop, now.recurrent_keep))
        with checks.explaining_unknown_names(cell, vectors):
            before = forms.restore(self.forms, state)
            after = cell.update(dict(before), inputs, vectors, cast(Ops, ops))
            checks.check_update(cell, before, after)
            after = sharding.vary_over(after, sharding.varying_axes(state))  # A part may be a constant.
            updated = forms.flatten(self.forms, self._zone_out(before, after, now.zoneout_keep))
            updated = updated if now.mask is None else _select_rows(now.mask, updated, state)
            output = cell.output(forms.restore(self.forms, updated), inputs, vectors, cast(Ops, ops))
        if output is not updated.get("h") or self.output_form != self.forms["h"]:
            checks.check_output(cell, output, (*like.shape[:-1], *self.output_form.shape), like.dtype)
        if now.recurrent_keep is not None:
            checks.check_dropped(cell, ops.used)
        return updated, self.output_form.flatten(output)

    def _restore_vectors(self, vectors: Weights) -> Weights:
        changed = dict(self.vector_forms)
        restored = {name: changed[name].restore(v) if name in changed else v for name, v in vectors.items()}
        if not self.spatial_shape:
            return restored
        return {n: self._spread_over_space(v, v.shape[vectors[n].ndim - 1 :]) for n, v in restored.items()}

    def _spread_over_space(self, array: Array, shape: Shape) -> Array:
        batch = array.shape[: array.ndim - len(shape)]
        array = jnp.expand_dims(array, range(len(batch), len(batch) + len(self.spatial_shape)))
        return jnp.broadcast_to(array, (*batch, *self.spatial_shape, *shape))

    def _drop(self, keep: Array, name: str, rows: Array) -> Array:
        if name not in self.cell.recurrent_matrices():
            return rows
        keep = Form(self.forms["h"].shape).restore(keep)
        validation.check_shape(f"the rows for {name!r}", rows.shape, keep.shape, "h's, for recurrent dropout")
        return masks.drop(rows, keep, self.recurrent_dropout_rate)

    def _zone_out(self, before: State, after: State, keep: State | None) -> State:
        if keep is not None:
            keep = {name: Form(form.shape).restore(keep[name]) for name, form in self.forms.items()}
            return jax.tree.map(jnp.where, keep, after, before)
        if rate := self.zoneout_rate:
            return jax.tree.map(lambda new, old: (1 - rate) * new + rate * old, after, before)
        return after


def operand_types(recurrence: Recurrence, in_features: int, rows: int) -> tuple[Recurrence, Operands]:
    """The types of one step's operands, for tracing a cell before it is run. `with_weights` is applied."""
    cell, described = recurrence.cell, list[Recurrence]()

    def array(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, recurrence.matmul.accumulator)

    def sort(params: Weights) -> Any:
        found, weights = recurrence.with_weights(dict(cell.arrange(params)))
        described.append(found)
        return weights

    declared = {n: w for n, w in cell.weights(in_features).items() if recurrence.use_bias or w.role != "bias"}
    kernel, bias, matrices, vectors = jax.eval_shape(sort, {n: array(*w.shape) for n, w in declared.items()})
    state = {name: array(rows, form.width) for name, form in recurrence.forms.items()}
    xs = array(rows, Form((*recurrence.spatial_shape, in_features)).width)
    sides = tuple(array(rows, width) for width in cell.side_features().values())
    return described[0], Operands(kernel, bias, matrices, vectors, state, None, xs, sides)


def spread_over_rows(vectors: Weights, like: Array) -> Weights:
    """Gives one-axis weights the batch axes of `like`, so that cells need no rank promotion."""
    return {name: jnp.broadcast_to(v, (*like.shape[:-1], v.shape[-1])) for name, v in vectors.items()}


def _select_rows(rows: Array, chosen: State, others: State) -> State:
    return {name: jnp.where(rows[..., None], chosen[name], others[name]) for name in others}


def with_zeroed_padding(run: Run) -> Run:
    """Wraps a back end that computes on padding: NaN there reaches nothing, and the outputs there are 0.

    With `return_states`, the states on padding are the unchanged ones.
    """

    def wrapped(recurrence: Recurrence, operands: Operands, masks: StepMasks) -> Results:
        mask = None if masks.mask is None else jnp.moveaxis(masks.mask, 0, recurrence.time_axis)
        xs, *sides = (masking.zero_padding(array, mask) for array in (operands.xs, *operands.sides))
        state, outputs = run(recurrence, operands._replace(xs=xs, sides=tuple(sides)), masks)
        history, ys = recurrence.output_parts(outputs)
        return state, recurrence.outputs(history, masking.zero_padding(ys, mask))

    return wrapped
