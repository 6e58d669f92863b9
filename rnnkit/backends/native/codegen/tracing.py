"""Traces a cell's step for the kernels, and sorts its matmuls by whether they have to wait for the state."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from rnnkit.backends.autodiff import graph, step_program
from rnnkit.backends.autodiff.graph import Value
from rnnkit.backends.autodiff.step_program import Arguments, Dot, StepProgram
from rnnkit.backends.interface import Recurrence, StepMasks
from rnnkit.backends.native.host import Unsupported


class Signature(NamedTuple):
    """All that the code of a step depends on. The length, the batch and the kernel's rows are not in it."""

    recurrence: Recurrence
    gates: int
    """The columns of the input kernel, or 0 without one."""
    bias: bool
    raw: tuple[int, ...]
    """The widths of `Operands.raw`."""
    weights: tuple[tuple[str, tuple[int, ...]], ...]
    """The name and shape of each vector and matrix."""
    has_zoneout_masks: bool
    computes_padding: bool
    """Whether the step itself applies the mask, as it does where the states of padding are returned."""


class Step(NamedTuple):
    """Inference runs the same program as training, so taking a gradient changes no output."""

    program: StepProgram
    residuals: list[Value]
    early: list[Dot]
    """Those that do not depend on the state."""
    recurrent: list[Dot]
    late: list[Dot]
    """Those that the next state does not depend on."""
    blocks: dict[str, tuple[int, int]]
    """The blocks and the heads of each block-diagonal matrix."""


@functools.cache
def trace(signature: Signature) -> Step:
    program, shapes = _program(signature), dict(signature.weights)
    if program.effects:
        raise Unsupported(f"the cell has a side effect, {program.effects[0].equation.primitive.name}")
    blocks: dict[str, tuple[int, int]] = {}
    for dot in program.dots:
        if dot.kind == "convolve":
            raise Unsupported("the kernels have no convolution")
        terms, columns, *others = shapes[dot.name]
        heads = width(dot.rows) // terms if dot.kind == "block_dot" else 1
        if (dot.rows.type.shape, dot.rows.type.dtype) != ((2, heads * terms), np.float32):
            raise Unsupported(
                f"the cell multiplies {dot.name!r} by something other than one float32 vector a row"
            )
        if others or columns % (heads * len(dot.products)):
            raise Unsupported(f"the shape of {dot.name!r} does not fit its gates")
        found = (heads * len(dot.products), heads) if heads > 1 else (1, 1)
        if blocks.setdefault(dot.name, found) != found:
            raise Unsupported(f"the cell cuts {dot.name!r} into blocks in two ways")
    state = program.arguments.state.values()
    early, from_state, for_state = [], set(state), reads(program.updated)
    for dot in program.dots:
        if reads(dot.rows) & from_state:
            from_state |= set(dot.products)
        else:
            early.append(dot)
    for dot in reversed(program.dots):
        if for_state & set(dot.products):
            for_state |= reads(dot.rows)
    recurrent = [dot for dot in program.dots if dot not in early and for_state & set(dot.products)]
    late = [dot for dot in program.dots if dot not in early + recurrent]
    return Step(
        program, _residuals(program), early, recurrent, late, {n: b for n, b in blocks.items() if b != (1, 1)}
    )


def _residuals(program: StepProgram) -> list[Value]:
    """The states are replayed. Nor is an activation kept that follows elementwise from other residuals."""
    wanted = program.d_arguments, program.updated, [(dot.rows, dot.d_products) for dot in program.dots]
    kept = [value for value in program.residuals(wanted) if value not in program.arguments.state.values()]
    products = {*program.arguments.inputs, *(value for dot in program.dots for value in dot.products)}
    for value in kept[::-1]:
        others = set(kept) - {value}
        nodes, read = graph.dependencies([value], others)
        if not (read - others) & products and not any("reduce" in n.equation.primitive.name for n in nodes):
            kept.remove(value)
    return kept


def reads(values: Any) -> set[Value]:
    """All that a tree of values is computed from, as far back as the nearest matmuls."""
    return graph.dependencies(jax.tree.leaves(values), ())[1]


def width(value: Value) -> int:
    """The elements of one of the two traced rows."""
    return value.type.size // 2


def _program(signature: Signature) -> StepProgram:
    def rows(width: int, dtype: Any = np.float32) -> Any:
        return jax.ShapeDtypeStruct((2, width), dtype)

    recurrence, shapes, gates = signature.recurrence, dict(signature.weights), ()
    if signature.gates:
        gates = (rows(signature.gates // recurrence.cell.gates),) * recurrence.cell.gates
    vectors = {name: rows(*shape) for name, shape in shapes.items() if len(shape) == 1}
    matrices: Any = {name: jax.ShapeDtypeStruct(s, np.float32) for name, s in shapes.items() if len(s) > 1}
    state, raw = {name: rows(form.width) for name, form in recurrence.forms.items()}, map(rows, signature.raw)
    arguments = Arguments(state, gates, gates if signature.bias else None, vectors, None, tuple(raw))
    keep = {name: rows(form.units, bool) for name, form in recurrence.forms.items()}
    mask: Any = jax.ShapeDtypeStruct((2,), bool) if signature.computes_padding else None
    masks = StepMasks(
        mask,
        None,
        recurrent_keep=keep["h"] if recurrence.recurrent_dropout_rate else None,
        zoneout_keep=keep if signature.has_zoneout_masks else None,
    )
    try:
        return step_program.trace(
            recurrence, arguments, masks, matrices, derivative=True, prepares=True, for_kernel=True
        )
    except Exception as error:
        # If the cell is at fault, the portable scan raises this again, for the call's own shapes.
        raise Unsupported(
            f"the cell or its derivative cannot be traced for a batch of two rows: {error}"
        ) from error
