"""The forward pass: step through a window, while the next one's inputs are projected all at once."""

import functools
import math
from typing import Any

from jax import Array, lax

from rnnkit.backends import windows
from rnnkit.backends.problem import Operands, Recurrence, Schedule, spread_over_rows
from rnnkit.backends.reference import PlainOps
from rnnkit.backends.xla import hints, idle, matmuls
from rnnkit.backends.xla.pipeline import Stepper
from rnnkit.backends.xla.tape import Recorder, Tape
from rnnkit.backends.xla.tuning import Tuning, cut_into_windows
from rnnkit.cells import Gates, State


def forward(
    recurrence: Recurrence, tuning: Tuning, operands: Operands, schedule: Schedule, *, taped: bool
) -> tuple[tuple[State, Any], Tape | None]:
    """The final state, the output of every step, and on request the time-major tape for the backward pass."""
    matmul, time_axis, xs = recurrence.matmul, recurrence.time_axis, operands.xs
    h, native = operands.state["h"], matmuls.native(matmul, tuning)
    kernel = native.round(matmul.round(operands.kernel))
    recurrent = matmuls.for_forward(matmul, tuning, matmul.round(operands.matrices), h)
    vectors = spread_over_rows(operands.vectors, h)
    # With no tape to write, XLA fuses all gates into one loop, which is half as fast if they are slices of
    # one array. Projecting gate by gate cures that for a copy of the kernel, which short inputs do not repay.
    rows = math.prod(xs.shape[:-1])
    by_gate = tuning.arranges_weights and not taped and (not isinstance(rows, int) or rows > len(kernel))
    kernels = recurrence.split_gates(kernel) if by_gate else (kernel,)
    unit_axes = [axis for axis, size in enumerate(h.shape[:-1]) if size == 1]
    cut = cut_into_windows(recurrence, tuning, xs, taped=taped)

    @cut.shared
    def inputs_of(start: Array) -> Array:
        # Batch axes of size 1 are left out: with them, XLA copies the projection into another layout.
        inputs = windows.read_window(xs, start, cut.length, time_axis)
        inputs = matmul.round(lax.squeeze(inputs, [1 + axis for axis in unit_axes]))
        return hints.row_major(native.round(inputs))

    def project(inputs: Array) -> Gates:
        return tuple(native(inputs, kernel) for kernel in kernels)

    def prepare(products: Gates) -> Gates:
        return recurrence.prepare(products, operands.vectors, PlainOps(matmul, {}))

    def step(start: Array, offset: Array, state: State, projected: Gates) -> tuple[State, Any]:
        parts = tuple(lax.expand_dims(part, unit_axes) for part in windows.read(projected, offset))
        inputs = recurrence.add_bias(parts if by_gate else recurrence.split_gates(*parts), operands.bias)
        now, ops = windows.read(schedule, start + offset), Recorder(recurrent)
        updated = recurrence.advance(state, inputs, vectors, operands.reset_to, now, ops)
        entry = Tape(state, inputs, ops.products, ops.activations) if taped else None
        return updated, (recurrence.output(updated), entry)

    def keep(start: Array, offset: Array, buffers: Any, results: Any) -> Any:
        hs = windows.write_window(buffers[0], results[0], start + offset, time_axis)
        return hs, windows.write_window(buffers[1], results[1], start + offset)

    stepper = Stepper(cut, step, keep, backwards=False, unroll=tuning.unroll)

    def step_and_project_next(start: Array, carry: Any) -> Any:
        inputs, (products, stepped) = inputs_of(cut.after(start)), carry
        return hints.side_by_side(
            lambda: project(inputs), lambda: stepper.run(start, stepped, prepare(products), last=False)
        )

    first, last = cut.ends()
    products = project(inputs_of(first))
    output, entry = stepper.result_types(operands.state, products)
    buffers = windows.allocate(output, cut.steps, h, time_axis), windows.allocate(entry, cut.steps, h)
    skipping = idle.skipper(recurrence, tuning, cut, schedule)
    carry = products, (operands.state, buffers)
    products, stepped = cut.loop(skipping(step_and_project_next), carry, backwards=False)
    step_last = functools.partial(stepper.run, given=prepare(products), last=True)
    state, (hs, tape) = skipping(step_last)(last, stepped)
    return (state, hs), tape
