"""Lays a step program out in memory, as the stages and matmuls of a forward or a backward pass.

Work that does not have to wait for the loop over time runs before or after it, on a whole window at once.
Each step of a row has these areas, besides the call's own arrays:

| Area | Holds | Lasts for |
|---|---|---|
| "previous", "next" | The state before and after the step | Until it is read |
| "d_previous", "d_next" | Their cotangents | Until it is read |
| "step" | What passes between the stages and matmuls of a step | A step |
| "window" | What passes between the loop and the work around it | A window |
| "residuals" | What the backward pass needs of a step | Both passes |
| "fixed" | What depends on the weights alone. All steps share it | A task |
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from rnnkit.backends.autodiff.graph import Value, Walker
from rnnkit.backends.autodiff.step_program import Dot
from rnnkit.backends.interface import OUTPUT
from rnnkit.backends.native.codegen import tracing
from rnnkit.backends.native.codegen.builder import Format
from rnnkit.backends.native.codegen.complex import ComplexExpressions
from rnnkit.backends.native.codegen.expressions import Pieces, Place
from rnnkit.backends.native.codegen.stages import Memory, Stage
from rnnkit.backends.native.codegen.tracing import Signature, reads, width
from rnnkit.backends.native.host import Unsupported
from rnnkit.core.precision import Matmul


class Product(NamedTuple):
    """A product of the rows at `source` with a matrix, or in the backward pass with its transpose."""

    name: str
    source: Place
    result: Place


Work = list[Stage | Product]


class Layout:
    """What the two passes share.

    Args:
        can_pair: Whether the layer is in bfloat16, and the processor multiplies pairs of those.
    """

    backward: bool
    before: Work
    during: Work
    after: Work
    setup: Stage
    """Computes the "fixed" area."""
    lasting_state: Place | None
    """Where each step leaves its state in "window", if anything but the next step reads it."""

    def __init__(self, signature: Signature, can_pair: bool) -> None:
        self.signature, self.step = signature, tracing.trace(signature)
        self.paired = can_pair and not self.step.blocks
        """Whether the rows and matrices of all products but the weight gradients are pairs of bfloat16."""
        self.recurrent = {dot.name for dot in self.step.recurrent}
        self.residual_size = sum(map(width, self.step.residuals))
        self.widths = {name: form.width for name, form in signature.recurrence.forms.items()}
        self.output_width = width(self.step.program.output)
        areas: dict[str, list[Any]] = {
            "weights": ["bias", *(("vectors", name) for name, _ in signature.weights)],
            "xs": [] if signature.gates else [("raw", 0)],
            "outputs": [("outputs", OUTPUT), ("d_outputs", OUTPUT)],
        }
        formats = {area: self.format(kind) for kind in signature.recurrence.narrow for area in areas[kind]}
        self.memory, self.expressions = Memory(formats), ComplexExpressions()
        self.state = {name: self.memory.allocate("state", n).offset for name, n in self.widths.items()}
        """The offset of each part in an area that holds a state."""
        self._walker = Walker(self.expressions.apply, self.expressions.constant)
        arguments, masks = self.step.program.arguments, self.step.program.masks
        flags: dict[Hashable, Any] = {"mask": masks.mask, "recurrent_keep": masks.recurrent_keep}
        flags |= {("zoneout_keep", name): keep for name, keep in (masks.zoneout_keep or {}).items()}
        flags = {area: value for area, value in flags.items() if value is not None}
        self.flags = {area: width(value) for area, value in flags.items()}
        arrays = flags | {("vectors", name): vector for name, vector in arguments.vectors.items()}
        for area, value in (arrays | {("raw", n): raw for n, raw in enumerate(arguments.raw)}).items():
            self._give([value], Place(area))
        self._give(arguments.bias or (), Place("bias"))
        self._give_state(arguments.state, Place("previous"))
        self._writes: dict[tuple[Any, ...], Place] = {}
        self._pending: list[tuple[Pieces, Place]] = []

    def format(self, kind: str) -> Format:
        """That of the "weights", the "xs" or the "outputs", as a matmul reads them."""
        recurrence = self.signature.recurrence
        return Format(recurrence.matmul.operand.name, 2 if kind in recurrence.narrow else 4)

    def shape(self, name: str, in_features: Any) -> tuple[Any, ...]:
        """The shape of a weight. Only the kernel's depends on `in_features`."""
        applied = {"kernel": (in_features, self.signature.gates), "bias": (self.signature.gates,)}
        return (applied | dict(self.signature.weights))[name]

    def blocks(self, name: str) -> tuple[int, int]:
        """The blocks and the heads of a matrix."""
        return self.step.blocks.get(name, (1, 1))

    def terms_and_columns(self, name: str, in_features: Any) -> tuple[Any, ...]:
        """The shape of each block of a matrix, as this pass multiplies by it."""
        rows, columns = self.shape(name, in_features)
        terms, columns = (rows, columns // self.blocks(name)[0])[:: -1 if self.backward else 1]
        return (terms + 1) // 2 if self.paired else terms, columns

    def _give(self, values: Any, place: Place) -> Place:
        """Says that these values lie one after the other from `place` on."""
        at = place
        for value in values:
            if value.type.dtype.kind == "c":
                raise Unsupported("the cell hands a complex array to one of the activations of ops")
            self._walker.give(
                value, self.expressions.stored(at, width(value), is_bool=value.type.dtype == bool)
            )
            at = at.after(width(value))
        return place

    def _give_state(self, values: dict[str, Value], place: Place) -> None:
        for name, offset in self.state.items():
            self._give([values[name]], place.after(offset))

    def _allocate_state(self) -> Place:
        return self.memory.allocate("window", self.memory.size("state"))

    def _row(self, values: Any) -> Pieces:
        return [piece for value in values for piece in self.expressions.first_row(self._walker(value))]

    def _rounded(self, values: Any, matmul: Matmul) -> Pieces:
        pieces = self._row(values)
        return pieces if matmul.operand == np.float32 else self.expressions.map(matmul.operand.name, pieces)

    def _factor(self, values: Any, matmul: Matmul, area: str) -> Place:
        """Where the rows of a product are, in the form that the matmul reads."""
        pieces = self._rounded(values, matmul)
        return self._in_memory(self.expressions.paired(pieces) if self.paired else pieces, area)

    def _in_memory(self, pieces: Pieces, area: str) -> Place:
        """Where an array is in an area. Unless it is there already, the next stage writes it."""
        (_, first), key = pieces[0], (area, *pieces)
        if len(pieces) == 1 and first.operation == "load" and first.detail.area == area:
            return first.detail
        if key not in self._writes:
            self._writes[key] = self.memory.allocate(area, sum(length for length, _ in pieces))
            self._pending.append((pieces, self._writes[key]))
        return self._writes[key]

    def _write(self, values: Any, place: Place) -> None:
        self._pending.append((self._row(values), place))

    def _write_state(self, values: dict[str, Value], place: Place) -> None:
        for name, offset in self.state.items():
            self._write([values[name]], place.after(offset))

    def _stage(self, area: str) -> Stage:
        writes, self._pending = self._pending, []
        return Stage(self.memory, area, writes)

    def _products(self, dots: list[Dot], area: str, factor: Callable[[Dot], Place]) -> Work:
        """Matmuls that write to an area. One stage prepares the rows of all that wait for no other."""

        def sides(dot: Dot) -> Any:
            return (dot.d_products, (dot.d_rows,)) if self.backward else ((dot.rows,), dot.products)

        work: Work = []
        while dots:
            missing = {value for dot in dots for value in sides(dot)[1]}
            ready = [(dot, factor(dot)) for dot in dots if not reads(sides(dot)[0]) & missing]
            work.append(self._stage(area))
            for dot, source in ready:
                results, dots = sides(dot)[1], [other for other in dots if other is not dot]
                place = self.memory.allocate(area, sum(map(width, results)))
                work.append(Product(dot.name, source, self._give(results, place)))
        return work


class Forward(Layout):
    backward = False

    def __init__(self, signature: Signature, can_pair: bool, keeps_residuals: bool) -> None:
        super().__init__(signature, can_pair)
        (program, residuals, early, recurrent, late, _), recurrence = self.step, signature.recurrence

        def products(dots: list[Dot], area: str) -> Work:
            return self._products(dots, area, lambda dot: self._factor([dot.rows], recurrence.matmul, area))

        self.projection = self._give(
            program.arguments.inputs, self.memory.allocate("window", signature.gates)
        )
        self.lasting_state, area = (self._allocate_state(), "window") if late else (None, "step")
        self.before, self.during, self.after = products(early, "window"), products(recurrent, area), []
        self._write_state(program.updated, Place("next"))
        if self.lasting_state:
            self.during.append(self._stage(area))
            self._give_state(program.updated, self.lasting_state)
            self.after = products(late, area)
        for name, value in (
            (program.updated if recurrence.return_states else {}) | {OUTPUT: program.output}
        ).items():
            self._write([value], Place(("outputs", name)))
        if keeps_residuals:
            self._write(residuals, Place("residuals"))
        (self.after if late else self.during).append(self._stage(area))
        self.setup = Stage.of_fixed(self.memory)


class Backward(Layout):
    """The states are not residuals: `replay` computes them again.

    Args:
        wants_raw: Whether the cotangent of each raw input is wanted.
        wants_reset_to: Likewise for the state that a reset restores.
    """

    backward = True

    def __init__(
        self, signature: Signature, can_pair: bool, wants_raw: tuple[bool, ...], wants_reset_to: bool
    ) -> None:
        super().__init__(signature, can_pair)
        (program, residuals, early, recurrent, late, _), recurrence = self.step, signature.recurrence
        matmul, d_arguments = recurrence.matmul, program.d_arguments
        d_raw = {index: d for index, d in enumerate(d_arguments.raw) if wants_raw[index]}
        needed = reads((d_arguments[:-1], d_raw, [dot.d_products for dot in program.dots]))

        def products(dots: list[Dot], area: str) -> Work:
            def factor(dot: Dot) -> Place:
                return self._factor(dot.d_products, matmul.for_cotangents(), "window")

            return self._products([dot for dot in dots[::-1] if dot.d_rows in needed], area, factor)

        def rows(dot: Dot) -> Place:
            return self._in_memory(self._rounded([dot.rows], matmul), "window")

        self._give(residuals, Place("residuals"))
        self._give([program.d_output], Place(("d_outputs", OUTPUT)))
        self._give_state(program.d_updated, Place("d_next"))
        for name, d_part in program.d_updated.items() if recurrence.return_states else ():
            returned = self.expressions.stored(Place(("d_outputs", name)), self.widths[name])
            self._walker.give(d_part, self.expressions.map("add", self._walker(d_part), returned))
        self.lasting_state = self._allocate_state()
        self.lasting_cotangent = self._allocate_state() if early or wants_reset_to else None
        self._write_state(program.updated, Place("next"))
        self.replay, area = self._stage("window"), "window" if early else "step"
        self._give_state(program.updated, self.lasting_state)
        self.before, self.during, self.after = products(late, "window"), products(recurrent, area), []
        self._write_state(d_arguments.state, Place("d_previous"))
        if early:
            self.during.append(self._stage(area))
            self.after = products(early, area)
        self.uses = [
            (d.name, rows(d), self._in_memory(self._row(d.d_products), "window")) for d in program.dots
        ]
        """For each matmul, the name of its matrix and the two factors of that matrix's gradient."""
        if signature.gates:
            self.d_projection = self._in_memory(self._row(d_arguments.inputs), "window")
            self.d_projection_factor = self._factor(d_arguments.inputs, matmul.for_cotangents(), "window")
        terms = {name: [d] for name, d in d_arguments.vectors.items()}
        terms |= {"bias": d_arguments.bias} if d_arguments.bias else {}
        self.d_vectors = {name: self._in_memory(self._row(d), "window") for name, d in terms.items()}
        """One step's term of the gradient of the bias and of each vector."""
        for index, d in d_raw.items():
            self._write([d], Place(("d_raw", index)))
        (self.after if early else self.during).append(self._stage(area))
        self.setup = Stage.of_fixed(self.memory)


forward, backward = functools.cache(Forward), functools.cache(Backward)
