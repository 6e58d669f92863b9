"""The backward pass: step back through a window, then form its weight and input gradients at once."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rnnkit.backends import windows
from rnnkit.backends.interface import Operands, Recurrence, StepMasks, spread_over_rows
from rnnkit.backends.xla import gradients, idle, matmuls, pipeline
from rnnkit.backends.xla.cut import Stepper
from rnnkit.backends.xla.gradients import Factors, Sums, Totals, add, sum_rows
from rnnkit.backends.xla.tape import MatmulTerms, Tape, retreat
from rnnkit.backends.xla.tuning import Tuning, cut_into_windows, should_overlap
from rnnkit.cells import State


class _Carry(NamedTuple):
    cotangents: tuple[State, Any]
    """Of the state, and of the constants that every step reads."""
    terms: MatmulTerms
    """Buffers for one window."""
    sums: Sums


def backward(
    recurrence: Recurrence,
    tuning: Tuning,
    operands: Operands,
    schedule: StepMasks,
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

    def step(start: Array, offset: Array, _: None, carry: Any) -> tuple[Any, MatmulTerms]:
        (d_state, d_constants), t = carry, start + offset
        d_state = d_state | {name: d_state[name] + windows.read(d, t, time_axis) for name, d in d_hs.items()}
        entry, now = windows.read((tape, schedule), t)
        d_state, more, terms = retreat(recurrence, transposes, constants, entry, now, d_state)
        return (d_state, add(d_constants, more)), terms

    def keep(_: Array, offset: Array, buffers: MatmulTerms, terms: MatmulTerms) -> MatmulTerms:
        return windows.write_window(buffers, terms, offset)

    @cut.shared
    def factor_terms(start: Array, terms: MatmulTerms, sums: Sums) -> tuple[Factors, Sums]:
        inputs = windows.read_window(xs, start, cut.length, time_axis)
        h = windows.read_window(tape.state["h"], start, cut.length)
        factors, more = gradients.factor(recurrence, operands, inputs, h, terms)
        inputs, rows = cut.transposed((factors.inputs, factors.rows))
        return factors._replace(inputs=inputs, rows=rows), add(sums, more)

    def factor(start: Array, carry: _Carry) -> tuple[Factors, _Carry]:
        factors, sums = factor_terms(start, carry.terms, carry.sums)
        return factors, carry._replace(sums=sums)

    def run_steps(start: Array, offsets: range, carry: _Carry) -> _Carry:
        return _Carry(*stepper.run(start, offsets, None, (carry.cotangents, carry.terms)), carry.sums)

    d_kernel, d_matrices, sums, d_constants = jax.tree.map(
        jnp.zeros_like, (operands.kernel, operands.matrices, Sums(operands.bias, operands.vectors), constants)
    )
    stepper = Stepper(step, keep, descending=not cut.reverse, unroll=tuning.unroll)
    # Allocated this late, d_xs can take the place of the outputs.
    d_h = windows.read(d_hs["h"], 0, time_axis)
    totals = Totals(d_kernel, d_matrices, windows.allocate_like(xs, cut.steps, d_h, time_axis))
    terms = windows.allocate(stepper.result_types(None, (d_state, d_constants)), cut.length, after=d_h)
    # Steps that are not run must add nothing. Unlike plain zeros, these are sharded like the rows.
    carry = _Carry((d_state, d_constants), jax.tree.map(lambda buffer: 0 * buffer, terms), sums)

    multiply = functools.partial(gradients.multiply, recurrence, kernel)
    accumulate = cut.shared(functools.partial(gradients.accumulate, recurrence))
    stages = pipeline.Backward(run_steps, factor, multiply, accumulate)
    run = stages.overlapped if should_overlap(tuning, cut, operands, backward=True) else stages.in_turn
    carry, totals = run(cut, idle.skipper(recurrence, tuning, cut, schedule), carry, totals)

    (d_state, (d_spread, d_reset_to)), (d_bias, d_vectors) = carry.cotangents, carry.sums
    d_vectors = add(d_vectors, jax.tree.map(sum_rows, d_spread))
    return Operands(totals.d_kernel, d_bias, totals.d_matrices, d_vectors, d_state, d_reset_to, totals.d_xs)
