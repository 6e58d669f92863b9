"""The forward pass: project a window of inputs at once, then step through it."""

import functools
from typing import Any

import jax
from jax import Array

from rnnkit.backends.problem import Operands, Recurrence, Schedule, spread_over_rows
from rnnkit.backends.xla import windows
from rnnkit.backends.xla.tape import Recorder, Tape
from rnnkit.cells import Gates, State


def forward(
    recurrence: Recurrence, operands: Operands, schedule: Schedule
) -> tuple[tuple[State, Array], Tape]:
    """The final state, `h` after every step, and the time-major tape for the backward pass."""
    matmul, time_axis, xs = recurrence.matmul, recurrence.time_axis, operands.xs
    kernel, matrices = matmul.round((operands.kernel, operands.matrices))
    vectors = spread_over_rows(operands.vectors, operands.state)
    # One array for each gate. Slices of a joined one are fused into a gate kernel half as fast.
    kernels = recurrence.split_gates(kernel)

    def project(xs: Array) -> Gates:
        return tuple(matmul(xs, kernel) for kernel in kernels)

    def advance(state: State, projected: Gates, now: Schedule) -> tuple[State, Tape]:
        inputs, ops = recurrence.add_bias(projected, operands.bias), Recorder(matmul, matrices)
        updated = recurrence.advance(state, inputs, vectors, operands.reset_to, now, ops)
        return updated, Tape(state, inputs, ops.products, ops.activations)

    def run_window(length: int, start: Array, carry: Any) -> Any:
        projected = project(windows.read_window(xs, start, length, time_axis))

        def run_step(offset: Array, carry: Any) -> Any:
            (state, hs, tape), t = carry, start + offset
            state, entry = advance(state, windows.read(projected, offset), windows.read(schedule, t))
            return state, windows.write(hs, state["h"], t, time_axis), windows.write(tape, entry, t)

        return windows.loop(length, run_step, carry, recurrence.reverse)

    _, entry = jax.eval_shape(
        lambda: advance(operands.state, project(windows.read(xs, 0, time_axis)), windows.read(schedule, 0))
    )
    steps = xs.shape[time_axis]
    hs = windows.allocate(operands.state["h"], steps, xs, time_axis)
    carry = operands.state, hs, windows.allocate(entry, steps, xs)
    for run in windows.cut(recurrence, xs, recurrence.reverse):
        carry = run.loop(functools.partial(run_window, run.length), carry, recurrence.reverse)
    state, hs, tape = carry
    return (state, hs), tape
