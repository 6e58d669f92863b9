"""The backward pass: step back through a window, while the window after it has its gradients formed."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rnnkit.backends import windows
from rnnkit.backends.problem import Operands, Recurrence, Schedule, spread_over_rows
from rnnkit.backends.xla import gradients, hints, idle, matmuls
from rnnkit.backends.xla.gradients import Factors, Sums, Totals, add, sum_rows
from rnnkit.backends.xla.pipeline import Stepper
from rnnkit.backends.xla.tape import MatmulTerms, Tape, retreat
from rnnkit.backends.xla.tuning import Tuning, cut_into_windows
from rnnkit.cells import State


def backward(
    recurrence: Recurrence,
    tuning: Tuning,
    operands: Operands,
    schedule: Schedule,
    tape: Tape,
    d_outputs: tuple[State, Any],
) -> Operands:
    """The cotangents of the operands, from those of the final state and of every step's output."""
    matmul, time_axis, xs = recurrence.matmul.for_cotangents(), recurrence.time_axis, operands.xs
    d_state, d_hs = d_outputs[0], d_outputs[1] if recurrence.outputs_state else {"h": d_outputs[1]}
    kernel, matrices = matmul.round(recurrence.matmul.round((operands.kernel, operands.matrices)))
    transposes = matmuls.for_backward(matmul, tuning, matrices, d_state["h"])
    constants = spread_over_rows(operands.vectors, operands.state["h"]), operands.reset_to
    cut = cut_into_windows(recurrence, tuning, xs, taped=True)

    def step(start: Array, offset: Array, carry: Any, _: None) -> tuple[Any, MatmulTerms]:
        (d_state, d_constants), t = carry, start + offset
        d_state = d_state | {name: d_state[name] + windows.read(d, t, time_axis) for name, d in d_hs.items()}
        entry, now = windows.read((tape, schedule), t)
        d_state, more, terms = retreat(recurrence, transposes, constants, entry, now, d_state)
        return (d_state, add(d_constants, more)), terms

    def keep(_: Array, offset: Array, buffers: MatmulTerms, terms: MatmulTerms) -> MatmulTerms:
        return windows.write_window(buffers, terms, offset)

    @cut.shared
    def factor(start: Array, terms: MatmulTerms, sums: Sums) -> tuple[Factors, Sums]:
        inputs = windows.read_window(xs, start, cut.length, time_axis)
        h = windows.read_window(tape.state["h"], start, cut.length)
        factors, more = gradients.factor(recurrence, operands, inputs, h, terms)
        return factors, add(sums, more)

    stepper = Stepper(cut, step, keep, backwards=True, unroll=tuning.unroll)
    multiply = functools.partial(gradients.multiply, recurrence, kernel)
    accumulate = cut.shared(functools.partial(gradients.accumulate, recurrence))
    skipping = idle.skipper(recurrence, tuning, cut, schedule)

    def step_and_multiply(start: Array, carry: Any) -> Any:
        """`factors` are those of the window that was just stepped through, which is `cut.after(start)`."""
        totals, stepped, factors, sums = carry

        def step_and_factor() -> Any:
            d_states, terms = stepper.run(start, stepped, last=False)
            return (d_states, terms), *factor(start, terms, sums)

        products, others = hints.side_by_side(lambda: multiply(factors), step_and_factor)
        return accumulate(totals, products, cut.after(start)), *others

    d_kernel, d_matrices, sums, d_constants = jax.tree.map(
        jnp.zeros_like, (operands.kernel, operands.matrices, Sums(operands.bias, operands.vectors), constants)
    )
    # Allocated this late, d_xs can take the place of the outputs.
    d_h = windows.read(d_hs["h"], 0, time_axis)
    totals = Totals(d_kernel, d_matrices, windows.allocate_like(xs, cut.steps, d_h, time_axis))
    terms = windows.allocate(stepper.result_types((d_state, d_constants)), cut.length, after=d_h)
    # Steps that are not run must add nothing. Unlike plain zeros, these are sharded like the rows.
    terms = jax.tree.map(lambda buffer: 0 * buffer, terms)

    # The last window's steps have no matmuls beside them, and the first window's matmuls no steps.
    first, last = cut.ends()
    stepped = skipping(functools.partial(stepper.run, last=True))(last, ((d_state, d_constants), terms))
    carry = totals, stepped, *factor(last, stepped[1], sums)
    totals, stepped, factors, sums = cut.loop(skipping(step_and_multiply), carry, backwards=True)
    totals = accumulate(totals, multiply(factors), first)

    d_state, (d_spread, d_reset_to) = stepped[0]
    d_vectors = add(sums.d_vectors, jax.tree.map(sum_rows, d_spread))
    return Operands(
        totals.d_kernel, sums.d_bias, totals.d_matrices, d_vectors, d_state, d_reset_to, totals.d_xs
    )
