"""The backward pass: step back through a window, then form its weight and input gradients at once."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rnnkit.backends import windows
from rnnkit.backends.problem import Operands, Recurrence, Schedule, spread_over_rows
from rnnkit.backends.xla import idle
from rnnkit.backends.xla.tape import MatmulTerms, Tape, retreat, unprepare
from rnnkit.backends.xla.transposes import arrange
from rnnkit.backends.xla.tuning import Tuning, cut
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
    backwards = not recurrence.reverse
    d_state, d_hs = d_outputs[0], d_outputs[1] if recurrence.outputs_state else {"h": d_outputs[1]}
    kernel, matrices = matmul.round(recurrence.matmul.round((operands.kernel, operands.matrices)))
    transposes = arrange(matmul, tuning, matrices, d_state["h"])
    constants = spread_over_rows(operands.vectors, operands.state["h"]), operands.reset_to

    def step_back(t: Array | int, d_state: State) -> tuple[State, Any, MatmulTerms]:
        d_state = d_state | {name: d_state[name] + windows.read(d, t, time_axis) for name, d in d_hs.items()}
        entry, now = windows.read((tape, schedule), t)
        return retreat(recurrence, transposes, constants, entry, now, d_state)

    def run_window(length: int, start: Array, carry: Any) -> Any:
        def run_step(offset: Array, carry: Any) -> Any:
            d_state, more, terms = step_back(start + offset, carry[0])
            return (d_state, _add(carry[1], more)), terms

        d_weights, d_xs, d_state, d_constants, terms = carry
        (d_state, d_constants), terms = windows.step_through(
            length, run_step, windows.write_window, ((d_state, d_constants), terms), backwards, tuning.unroll
        )
        window, d_inputs = windows.read_window(xs, start, length, time_axis), terms.d_inputs(kernel.shape[1])
        # Unless the cell prepares its inputs, this second projection is dead code.
        products = recurrence.matmul(window, kernel)
        d_products, d_vectors = unprepare(recurrence, products, operands.vectors, d_inputs)
        d_kernel = matmul.outer(window, d_products)
        d_bias = None if operands.bias is None else _sum_rows(d_inputs)
        d_matrices = terms.d_matrices(
            matmul, operands.matrices, windows.read_window(tape.state["h"], start, length)
        )
        d_xs = windows.write_window(d_xs, matmul.transposed(d_products, kernel), start, time_axis)
        return _add(d_weights, (d_kernel, d_bias, d_matrices, d_vectors)), d_xs, d_state, d_constants, terms

    d_weights, d_constants = jax.tree.map(
        jnp.zeros_like, ((operands.kernel, operands.bias, operands.matrices, operands.vectors), constants)
    )
    # Allocated this late, d_xs can take the place of the outputs.
    d_h = windows.read(d_hs["h"], 0, time_axis)
    carry = d_weights, windows.allocate_like(xs, xs.shape[time_axis], d_h, time_axis), d_state, d_constants
    *_, step_terms = jax.eval_shape(lambda: step_back(0, d_state))
    body = idle.skipping(recurrence, tuning, schedule, run_window)
    for run in cut(recurrence, tuning, xs, backwards):
        # Carried from window to window, the buffers are allocated once and never cleared.
        terms = windows.allocate(step_terms, run.length, after=windows.read(tape.state["h"], 0))
        carry = run.loop(body, (*carry, terms), backwards)[:-1]
    (d_kernel, d_bias, d_matrices, d_vectors), d_xs, d_state, (d_spread, d_reset_to) = carry
    d_vectors = _add(d_vectors, jax.tree.map(_sum_rows, d_spread))
    return Operands(d_kernel, d_bias, d_matrices, d_vectors, d_state, d_reset_to, d_xs)


def _add(totals: Any, more: Any) -> Any:
    return jax.tree.map(jnp.add, totals, more)


def _sum_rows(array: Array) -> Array:
    return array.sum(tuple(range(array.ndim - 1)))
