"""The forward pass: project a window of inputs at once, then step through it."""

import math
from typing import Any

from jax import Array, lax

from rnnkit.backends import windows
from rnnkit.backends.interface import Operands, Recurrence, StepMasks, spread_over_rows
from rnnkit.backends.reference import PlainOps
from rnnkit.backends.xla import idle, matmuls, pipeline
from rnnkit.backends.xla.cut import Stepper
from rnnkit.backends.xla.tape import Recorder, Tape
from rnnkit.backends.xla.tuning import Tuning, cut_into_windows, should_overlap
from rnnkit.cells import Gates, State


def forward(
    recurrence: Recurrence, tuning: Tuning, operands: Operands, schedule: StepMasks, *, taped: bool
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
    def read(start: Array) -> Array:
        # Batch axes of size 1 are left out: with them, XLA copies the projection into another layout.
        inputs = windows.read_window(xs, start, cut.length, time_axis)
        inputs = matmul.round(lax.squeeze(inputs, [1 + axis for axis in unit_axes]))
        return cut.transposed(native.round(inputs))

    def project(inputs: Array) -> Gates:
        return tuple(native(inputs, kernel) for kernel in kernels)

    def step(start: Array, offset: Array, projected: Gates, state: State) -> tuple[State, Any]:
        parts = tuple(lax.expand_dims(part, unit_axes) for part in windows.read(projected, offset))
        inputs = recurrence.add_bias(parts if by_gate else recurrence.split_gates(*parts), operands.bias)
        now, ops = windows.read(schedule, start + offset), Recorder(recurrent)
        updated = recurrence.advance(state, inputs, vectors, operands.reset_to, now, ops)
        entry = Tape(state, inputs, ops.products, ops.activations) if taped else None
        return updated, (recurrence.output(updated), entry)

    def keep(start: Array, offset: Array, buffers: Any, results: Any) -> Any:
        hs = windows.write_window(buffers[0], results[0], start + offset, time_axis)
        return hs, windows.write_window(buffers[1], results[1], start + offset)

    def run_steps(start: Array, offsets: range, products: Gates, carry: Any) -> Any:
        projected = recurrence.prepare(products, operands.vectors, PlainOps(matmul, {}))
        return stepper.run(start, offsets, projected, carry)

    stepper = Stepper(step, keep, descending=cut.reverse, unroll=tuning.unroll)
    output, entry = stepper.result_types(project(read(cut.first)), operands.state)
    buffers = windows.allocate(output, cut.steps, h, time_axis), windows.allocate(entry, cut.steps, h)
    stages = pipeline.Forward(read, project, run_steps)
    run = stages.overlapped if should_overlap(tuning, cut, operands, backward=False) else stages.in_turn
    state, (hs, tape) = run(cut, idle.skipper(recurrence, tuning, cut, schedule), (operands.state, buffers))
    return (state, hs), tape
