"""The two passes of the tuned scan, over windows of time.

The forward pass projects a window's inputs at once, then steps through it. The backward pass steps back
through a window, then forms its weight and input gradients at once.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from rnnkit.backends import windows
from rnnkit.backends.autodiff import step_program, weight_gradients
from rnnkit.backends.autodiff.graph import Value, Walker, result_types
from rnnkit.backends.autodiff.step_program import Arguments, StepProgram
from rnnkit.backends.interface import Operands, Recurrence, Results, StepMasks, spread_over_rows
from rnnkit.backends.reference import PlainOps
from rnnkit.backends.xla.tuning import Tuning

T = TypeVar("T")


class Step:
    """The step program for these types of operands, traced when a pass first needs it."""

    def __init__(self, recurrence: Recurrence, operands: Operands, masks: StepMasks) -> None:
        def one_step(operands: Operands, masks: StepMasks) -> Any:
            h = operands.state["h"]
            inputs = recurrence.split_gates(
                jnp.zeros_like(h, shape=(*h.shape[:-1], operands.kernel.shape[1]))
            )
            arguments = Arguments(operands.state, inputs, None, *_constants(operands))
            return arguments, windows.read_step(masks, 0), operands.matrices

        trace = functools.partial(step_program.trace, recurrence, *result_types(one_step, operands, masks))
        self.recurrence, self.program = recurrence, functools.cache(trace)


def forward(
    step: Step, tuning: Tuning, operands: Operands, masks: StepMasks, *, taped: bool
) -> tuple[Results, list[Array]]:
    """The results, and if `taped` the time-major residuals for the backward pass."""
    recurrence, program = step.recurrence, step.program(derivative=taped)
    matmul, axis, xs, h = recurrence.matmul, recurrence.time_axis, operands.xs, operands.state["h"]
    kernel, matrices = matmul.round((operands.kernel, operands.matrices))
    ops, constants, residuals = PlainOps(matmul, matrices), _constants(operands), _residuals(program)
    # With no residuals to write, XLA fuses all gates into one loop, which is half as fast if they are slices
    # of one array. Projecting gate by gate cures that for a copy of the kernel, which only many rows repay.
    rows = math.prod(xs.shape[:-1])
    by_gate = tuning.arranges_weights and not taped and (not isinstance(rows, int) or rows > len(kernel))
    kernels = recurrence.split_gates(kernel) if by_gate else (kernel,)

    def run_window(start: Array, length: int, carry: T) -> T:
        window = jnp.moveaxis(windows.read(xs, start, length, axis), axis, 0)
        products = tuple(matmul(window, kernel) for kernel in kernels)
        projected = recurrence.prepare(products, operands.vectors, PlainOps(matmul, {}))

        def run_step(state: Any, offset: Array) -> Any:
            parts = windows.read_step(projected, offset)
            inputs = recurrence.add_bias(parts if by_gate else recurrence.split_gates(*parts), operands.bias)
            walker = Walker().give(program.arguments, Arguments(state, inputs, None, *constants))
            walker.give(program.masks, windows.read_step(masks, start + offset))
            for dot in program.dots:
                walker.give(dot.products, ops.dot(dot.name, walker(dot.rows), len(dot.products)))
            for node in program.effects:
                walker.run(node)
            return walker((program.updated, (recurrence.outputs(program.updated), residuals)))

        def keep(buffers: Any, results: Any, offset: Array) -> Any:
            outputs = jax.tree.map(lambda steps: jnp.moveaxis(steps, 0, axis), results[0])
            time = start + offset
            return windows.write(buffers[0], outputs, time, axis), windows.write(buffers[1], results[1], time)

        return _run_steps(run_step, keep, carry, length, tuning, recurrence.reverse)

    steps, length = xs.shape[axis], tuning.window_length(recurrence, xs)
    outputs = windows.allocate(recurrence.outputs(operands.state), steps, h, axis)
    carry = operands.state, (outputs, windows.allocate([value.type for value in residuals], steps, h))
    state, (outputs, kept) = windows.loop(run_window, carry, steps, length, recurrence.reverse)
    return (state, outputs), kept


def backward(
    step: Step, tuning: Tuning, operands: Operands, masks: StepMasks, kept: list[Array], d_results: Results
) -> Operands:
    """The cotangents of the operands."""
    recurrence, program = step.recurrence, step.program(derivative=True)
    d_state, d_outputs = d_results[0], recurrence.output_parts(d_results[1])
    matmul, axis, xs = recurrence.matmul.for_cotangents(), recurrence.time_axis, operands.xs
    constants, residuals, d_arguments = _constants(operands), _residuals(program), program.d_arguments
    matrices, multiply = matmul.round(recurrence.matmul.round(operands.matrices)), matmul.transposed
    if tuning.arranges_weights and math.prod(d_state["h"].shape[:-1]) != 1:
        # XLA would transpose them at every step. The barrier keeps it from folding this copy back in.
        matrices, multiply = lax.optimization_barrier({n: m.T for n, m in matrices.items()}), matmul.__call__
    # The sides of a window's matmuls that are no residuals. Gates that share their cotangents are kept once.
    sides = [d_arguments.inputs, *(dot.d_products for dot in program.dots)]
    sides = list(dict.fromkeys(sides + [(dot.rows,) for dot in program.dots if dot.rows not in residuals]))

    def run_step(start: Array, carry: Any, offset: Array) -> Any:
        (d_state, d_constants), time = carry, start + offset
        d_now = windows.read_step(d_outputs, time, axis)
        d_updated = d_state | {name: d_state[name] + d for name, d in d_now.items()}
        walker = Walker().give((program.arguments.vectors, program.arguments.reset_to), constants)
        walker.give((residuals, program.masks), windows.read_step((kept, masks), time))
        walker.give(program.d_updated, d_updated)
        joined = functools.cache(lambda side: jnp.concatenate(walker(side), axis=-1))
        for dot in reversed(program.dots):
            walker.give(dot.d_rows, multiply(joined(dot.d_products), matrices[dot.name]))
        d_constants = _add(d_constants, walker((d_arguments.vectors, d_arguments.reset_to)))
        return (walker(d_arguments.state), d_constants), [joined(side) for side in sides]

    def prepare(projection: Array, vectors: Any) -> Array:
        return recurrence.prepare((projection,), vectors, PlainOps(matmul, {}))[0]

    def run_window(start: Array, length: int, carry: Any) -> Any:
        cotangents, d_weights, d_xs = carry
        run = functools.partial(run_step, start)
        buffers = windows.allocate(jax.eval_shape(run, cotangents, start)[1], length, cotangents[0]["h"])
        cotangents, buffers = _run_steps(
            run, windows.write, (cotangents, buffers), length, tuning, not recurrence.reverse
        )
        arrays = dict(zip(sides, buffers, strict=True))
        arrays |= {(v,): windows.read(array, start, length) for v, array in zip(residuals, kept, strict=True)}
        window, d_inputs = jnp.moveaxis(windows.read(xs, start, length, axis), axis, 0), arrays[sides[0]]
        # Unless the cell prepares its inputs, this second projection is dead code.
        _, prepare_vjp = jax.vjp(prepare, recurrence.matmul(window, operands.kernel), operands.vectors)
        d_projection, d_vectors = prepare_vjp(d_inputs)
        d_kernel, d_window = weight_gradients.of_projection(
            recurrence.matmul, window, operands.kernel, d_projection
        )
        uses = [(dot.name, arrays[dot.rows,], arrays[dot.d_products]) for dot in program.dots]
        d_matrices = jax.tree.map(jnp.zeros_like, operands.matrices)
        d_matrices |= weight_gradients.of_matrices(recurrence.matmul, uses)
        d_bias = None if operands.bias is None else _sum_rows(d_inputs)
        d_xs = windows.write(d_xs, jnp.moveaxis(d_window, 0, axis), start, axis)
        return cotangents, _add(d_weights, (d_kernel, d_bias, d_matrices, d_vectors)), d_xs

    steps, length = xs.shape[axis], tuning.window_length(recurrence, xs)
    d_constants, d_weights = jax.tree.map(jnp.zeros_like, (constants, operands[:4]))
    # Allocated this late, d_xs can take the place of the outputs.
    d_xs = windows.allocate_like(xs, steps, windows.read_step(d_outputs["h"], 0, axis), axis)
    carry = (d_state, d_constants), d_weights, d_xs
    cotangents, d_weights, d_xs = windows.loop(run_window, carry, steps, length, not recurrence.reverse)
    (d_state, (d_spread, d_reset_to)), (d_kernel, d_bias, d_matrices, d_vectors) = cotangents, d_weights
    d_vectors = _add(d_vectors, jax.tree.map(_sum_rows, d_spread))
    return Operands(d_kernel, d_bias, d_matrices, d_vectors, d_state, d_reset_to, d_xs)


def _run_steps(
    run_step: Callable[..., Any], keep: Callable[..., Any], both: T, steps: int, tuning: Tuning, down: bool
) -> T:
    """Runs `run_step(carry, offset) -> (carry, results)` over a window, on `both = (carry, buffers)`.

    `keep(buffers, results, offset)` stores the results of several steps, so a GPU launches one write for all.
    """

    def block(first: Array, size: int, both: Any) -> Any:
        offsets = first + jnp.arange(size, dtype=jnp.int32)
        carry, results = lax.scan(run_step, both[0], offsets, reverse=down, unroll=True)
        return carry, keep(both[1], results, first)

    return windows.loop(block, both, steps, tuning.unroll, down)


def _residuals(program: StepProgram) -> list[Value]:
    if program.d_arguments is None:
        return []
    return program.residuals((program.d_arguments, [(dot.rows, dot.d_products) for dot in program.dots]))


def _constants(operands: Operands) -> tuple[Any, Any]:
    """What every step reads besides its matrices."""
    return spread_over_rows(operands.vectors, operands.state["h"]), operands.reset_to


def _add(totals: T, more: T) -> T:
    return jax.tree.map(jnp.add, totals, more)


def _sum_rows(array: Array) -> Array:
    return array.sum(tuple(range(array.ndim - 1)))
