"""Lays a step program out in memory, as the stages and matmuls of a forward or a backward step.

Each row has these areas, besides the call's own arrays:

| Area | Holds | Lasts for |
|---|---|---|
| "state" | The state, or its cotangent | All steps |
| "window" | What a window's large matmuls write or read | A window |
| "step" | What passes between the stages and matmuls of a step | A step |
| "residuals" | What the backward pass needs of a step | Both passes |
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from rnnkit.backends.autodiff import step_program
from rnnkit.backends.autodiff.graph import Value, Walker
from rnnkit.backends.autodiff.step_program import Arguments
from rnnkit.backends.interface import Recurrence, StepMasks
from rnnkit.backends.native.codegen.expressions import Expressions, Pieces, Place
from rnnkit.backends.native.codegen.stages import Memory, Stage
from rnnkit.backends.native.host import Unsupported
from rnnkit.core.precision import Matmul


class Signature(NamedTuple):
    """All that the code of a step depends on. The length, the batch and the input's width are not in it."""

    recurrence: Recurrence
    gates: int
    """The columns of the input kernel."""
    weights: tuple[tuple[str, tuple[int, ...]], ...]
    """The name and shape of the bias, and of each vector and matrix."""
    has_zoneout_masks: bool
    paired: bool
    """Whether the rows and matrices of all products but the weight gradients are pairs of bfloat16."""


class Product(NamedTuple):
    """A product of the rows at `source` with a matrix, or in the backward pass with its transpose."""

    name: str
    source: Place
    result: Place


class Layout:
    """What the two passes share."""

    def __init__(self, signature: Signature) -> None:
        self.signature, self.shapes = signature, dict(signature.weights)
        self.program, self.residuals = _trace(signature)
        self.residual_size = sum(_width(value) for value in self.residuals)
        self.widths = signature.recurrence.cell.state_features()
        self.memory, self.expressions = Memory(), Expressions()
        self.state = self._allocate_state("state")
        self._walker = Walker(self.expressions.apply, self.expressions.constant)
        arguments, masks = self.program.arguments, self.program.masks
        self._give(arguments.bias or (), Place("bias"))
        for name, vector in arguments.vectors.items():
            self._give([vector], Place(("vectors", name)))
        self._give(jax.tree.leaves(masks.recurrent_keep), Place("recurrent_keep"))
        for name, keep in (masks.zoneout_keep or {}).items():
            self._give([keep], Place(("zoneout_keep", name)))
        self._writes: dict[tuple[Any, ...], Place] = {}
        self._pending: list[tuple[Pieces, Place]] = []

    def _allocate_state(self, area: str) -> dict[str, Place]:
        return {name: self.memory.allocate(area, width) for name, width in self.widths.items()}

    def _give(self, values: Any, place: Place) -> Place:
        """Says that these values lie one after the other from `place` on."""
        at = place
        for value in values:
            pieces = self.expressions.stored(at, _width(value), is_bool=value.type.dtype == bool)
            self._walker.give(value, pieces)
            at = at.after(_width(value))
        return place

    def _give_state(self, values: dict[str, Value], area: str) -> dict[str, Place]:
        return {name: self._give([values[name]], at) for name, at in self._allocate_state(area).items()}

    def _row(self, values: Any) -> Pieces:
        return [piece for value in values for piece in self.expressions.first_row(self._walker(value))]

    def _rounded(self, values: Any, matmul: Matmul) -> Pieces:
        pieces = self._row(values)
        return pieces if matmul.operand == np.float32 else self.expressions.map(matmul.operand.name, pieces)

    def _factor(self, values: Any, matmul: Matmul, area: str) -> Place:
        """Where the rows of a product are, in the form that the matmul reads."""
        pieces = self._rounded(values, matmul)
        return self._in_memory(self.expressions.paired(pieces) if self.signature.paired else pieces, area)

    def _in_memory(self, pieces: Pieces, area: str) -> Place:
        """Where an array is in an area. Unless it is there already, the next stage writes it."""
        (_, first), key = pieces[0], (area, *pieces)
        if len(pieces) == 1 and first.operation == "load" and first.detail.area == area:
            return first.detail
        if key not in self._writes:
            self._writes[key] = self.memory.allocate(area, sum(length for length, _ in pieces))
            self._pending.append((pieces, self._writes[key]))
        return self._writes[key]

    def _write_state(self, values: dict[str, Value]) -> None:
        self._pending += [(self._row([values[name]]), place) for name, place in self.state.items()]

    def _stage(self, area: str) -> Stage:
        writes, self._pending = self._pending, []
        return Stage(self.memory, area, writes)


class Forward(Layout):
    """A step starts from a copy of the state at the start of "step", and the projected inputs in "window"."""

    def __init__(self, signature: Signature, keeps_residuals: bool) -> None:
        super().__init__(signature)
        program, self.work = self.program, []
        self._give_state(program.arguments.state, "step")
        self._give(program.arguments.inputs, self.memory.allocate("window", signature.gates))
        for dot in program.dots:
            rows = self._factor([dot.rows], signature.recurrence.matmul, "step")
            products = self._give(dot.products, self.memory.allocate("step", self.shapes[dot.name][1]))
            self.work += [self._stage("step"), Product(dot.name, rows, products)]
        self._write_state(program.updated)
        outputs = signature.recurrence.output_parts(signature.recurrence.outputs(program.updated))
        self._pending += [(self._row([value]), Place(("outputs", name))) for name, value in outputs.items()]
        if keeps_residuals:
            self._pending.append((self._row(self.residuals), Place("residuals")))
        self.work.append(self._stage("step"))


class Backward(Layout):
    """The states are not residuals. `replay` computes them again, from a copy at the start of "window".

    A backward step starts from the cotangent of the new state, at the start of "step".
    """

    def __init__(self, signature: Signature) -> None:
        super().__init__(signature)
        program, d_arguments, self.work = self.program, self.program.d_arguments, []
        self._give_state(program.arguments.state, "window")
        self._give_state(program.d_updated, "step")
        self._give(self.residuals, Place("residuals"))
        self._write_state(program.updated)
        matmul = signature.recurrence.matmul
        rows = [self._in_memory(self._rounded([dot.rows], matmul), "window") for dot in program.dots]
        self.replay = self._stage("window")
        self.uses: list[tuple[str, Place, Place]] = []
        """For each matmul, the name of its matrix and the two factors of that matrix's gradient."""
        for dot, place in reversed([*zip(program.dots, rows, strict=True)]):
            d_products = self._in_memory(self._row(dot.d_products), "window")
            d_rows = self._give([dot.d_rows], self.memory.allocate("step", self.shapes[dot.name][0]))
            factor = self._factor(dot.d_products, matmul.for_cotangents(), "window")
            self.work += [self._stage("step"), Product(dot.name, factor, d_rows)]
            self.uses.append((dot.name, place, d_products))
        self.d_projection = self._in_memory(self._row(d_arguments.inputs), "window")
        self.d_projection_factor = self._factor(d_arguments.inputs, matmul.for_cotangents(), "window")
        terms = {name: [d] for name, d in d_arguments.vectors.items()}
        terms |= {"bias": d_arguments.bias} if d_arguments.bias else {}
        self.d_vectors = {name: self._in_memory(self._row(d), "window") for name, d in terms.items()}
        """One step's term of the gradient of the bias and of each vector."""
        self._write_state(d_arguments.state)
        self.work.append(self._stage("step"))


forward, backward = functools.cache(Forward), functools.cache(Backward)


@functools.cache
def _trace(signature: Signature) -> tuple[step_program.StepProgram, list[Value]]:
    """The program and its residuals. Inference uses it too, so taking a gradient changes no output."""

    def rows(width: int, dtype: Any = np.float32) -> Any:
        return jax.ShapeDtypeStruct((2, width), dtype)

    recurrence, shapes = signature.recurrence, dict(signature.weights)
    widths, (width, rest) = recurrence.cell.state_features(), divmod(signature.gates, recurrence.cell.gates)
    if rest or shapes.get("bias", (signature.gates,)) != (signature.gates,):
        raise Unsupported("the cell's kernel, bias and gates do not fit each other")
    gates, bias = (rows(width),) * recurrence.cell.gates, shapes.pop("bias", None)
    vectors = {name: rows(*shape) for name, shape in shapes.items() if len(shape) == 1}
    matrices: Any = {name: jax.ShapeDtypeStruct(s, np.float32) for name, s in shapes.items() if len(s) == 2}
    arguments = Arguments(jax.tree.map(rows, widths), gates, bias and gates, vectors, None)
    keep = {name: rows(width, bool) for name, width in widths.items()}
    masks = StepMasks(
        None,
        None,
        recurrent_keep=keep["h"] if recurrence.recurrent_dropout_rate else None,
        zoneout_keep=keep if signature.has_zoneout_masks else None,
    )
    try:
        program = step_program.trace(
            recurrence, arguments, masks, matrices, derivative=True, prepares=True, for_kernel=True
        )
    except Exception as error:
        # If the cell is at fault, the portable scan raises this again, for the call's own shapes.
        raise Unsupported(
            f"the cell or its derivative cannot be traced for a batch of two rows: {error}"
        ) from error
    if program.effects:
        raise Unsupported(f"the cell has a side effect, {program.effects[0].equation.primitive.name}")
    for dot in program.dots:
        if dot.rows.type.shape != (2, shapes[dot.name][0]) or dot.rows.type.dtype != np.float32:
            raise Unsupported(
                f"the cell multiplies {dot.name!r} by something other than one float32 vector a row"
            )
    wanted = program.d_arguments, program.updated, [(dot.rows, dot.d_products) for dot in program.dots]
    state = [*program.arguments.state.values()]
    return program, [value for value in program.residuals(wanted) if value not in state]


def _width(value: Value) -> int:
    """The elements of one of the two traced rows."""
    return value.type.size // 2
