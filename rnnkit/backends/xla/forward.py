"""The forward pass: project a window of inputs at once, then step through it."""

import math
from typing import Any

import jax
from jax import Array, lax

from rnnkit.backends import windows
from rnnkit.backends.problem import Operands, Recurrence, Schedule, spread_over_rows
from rnnkit.backends.reference import PlainOps
from rnnkit.backends.xla import idle
from rnnkit.backends.xla.tape import Recorder, Tape
from rnnkit.backends.xla.tuning import Tuning, cut
from rnnkit.cells import Gates, State


def forward(
    recurrence: Recurrence, tuning: Tuning, operands: Operands, schedule: Schedule, *, taped: bool
) -> tuple[tuple[State, Any], Tape | None]:
    """The final state, the output of every step, and on request the time-major tape for the backward pass."""
    matmul, time_axis, xs = recurrence.matmul, recurrence.time_axis, operands.xs
    kernel, matrices = matmul.round((operands.kernel, operands.matrices))
    vectors = spread_over_rows(operands.vectors, operands.state["h"])
    # With no tape to write, XLA fuses all gates into one loop, which is half as fast if they are slices of
    # one array. Projecting gate by gate cures that for a copy of the kernel, which short inputs do not repay.
    rows = math.prod(xs.shape[:-1])
    by_gate = tuning.arranges_weights and not taped and (not isinstance(rows, int) or rows > len(kernel))
    kernels = recurrence.split_gates(kernel) if by_gate else (kernel,)
    unit_axes = [axis for axis, size in enumerate(operands.state["h"].shape[:-1]) if size == 1]

    def project(xs: Array) -> Gates:
        products = tuple(matmul(xs, kernel) for kernel in kernels)
        return recurrence.prepare(products, operands.vectors, PlainOps(matmul, {}))

    def advance(state: State, projected: Gates, now: Schedule) -> tuple[State, Tape | None]:
        inputs = recurrence.add_bias(
            projected if by_gate else recurrence.split_gates(*projected), operands.bias
        )
        ops = Recorder(matmul, matrices)
        updated = recurrence.advance(state, inputs, vectors, operands.reset_to, now, ops)
        return updated, Tape(state, inputs, ops.products, ops.activations) if taped else None

    def run_window(length: int, start: Array, carry: Any) -> Any:
        # Batch axes of size 1 are left out: with them, XLA copies the projection into another layout.
        projected = project(
            lax.squeeze(windows.read_window(xs, start, length, time_axis), [1 + a for a in unit_axes])
        )

        def run_step(offset: Array, state: State) -> tuple[State, Any]:
            inputs = tuple(lax.expand_dims(part, unit_axes) for part in windows.read(projected, offset))
            state, entry = advance(state, inputs, windows.read(schedule, start + offset))
            return state, (recurrence.output(state), entry)

        def keep(buffers: Any, results: Any, offset: Array) -> Any:
            hs = windows.write_window(buffers[0], results[0], start + offset, time_axis)
            return hs, windows.write_window(buffers[1], results[1], start + offset)

        return windows.step_through(length, run_step, keep, carry, recurrence.reverse, tuning.unroll)

    def first_entry() -> Tape | None:
        return advance(operands.state, project(windows.read(xs, 0, time_axis)), windows.read(schedule, 0))[1]

    steps, h = xs.shape[time_axis], operands.state["h"]
    hs = windows.allocate(recurrence.output(operands.state), steps, after=h, axis=time_axis)
    tape = windows.allocate(jax.eval_shape(first_entry), steps, after=h) if taped else None
    carry = operands.state, (hs, tape)
    for run in cut(recurrence, tuning, xs, recurrence.reverse):
        carry = run.loop(idle.skipping(recurrence, tuning, schedule, run_window), carry, recurrence.reverse)
    state, (hs, tape) = carry
    return (state, hs), tape
