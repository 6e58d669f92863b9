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
from rnnkit.backends.autodiff.step_program import Arguments, Dot, StepProgram
from rnnkit.backends.interface import Operands, Recurrence, Results, StepMasks, spread_over_rows
from rnnkit.backends.operations import Executor
from rnnkit.backends.xla.tuning import Tuning
from rnnkit.cells import forms
from rnnkit.core import products

T = TypeVar("T")


class Step:
    """The step program for these types of operands, traced when a pass first needs it."""

    def __init__(self, recurrence: Recurrence, operands: Operands, masks: StepMasks) -> None:
        def one_step(operands: Operands, masks: StepMasks) -> Any:
            like, inputs = operands.some_state, tuple[Array, ...]()
            if operands.kernel is not None:
                inputs = recurrence.split_gates(
                    jnp.zeros_like(like, shape=(*like.shape[:-1], operands.kernel.shape[1]))
                )
            raw = windows.read_step(operands.raw, 0, recurrence.time_axis)
            arguments = Arguments(operands.state, inputs, None, *_constants(operands), raw)
            return arguments, windows.read_step(masks, 0), operands.matrices

        trace = functools.partial(step_program.trace, recurrence, *result_types(one_step, operands, masks))
        self.recurrence, self.program = recurrence, functools.cache(trace)


def forward(
    step: Step, tuning: Tuning, operands: Operands, masks: StepMasks, *, taped: bool
) -> tuple[Results, list[Array]]:
    """The results, and if `taped` the time-major residuals for the backward pass."""
    recurrence, program = step.recurrence, step.program(derivative=taped)
    matmul, axis, xs, like = recurrence.matmul, recurrence.time_axis, operands.xs, operands.some_state
    kernel, matrices = matmul.round((operands.kernel, operands.matrices))
    executor, constants, residuals = Executor(matmul, matrices), _constants(operands), _residuals(program)
    # With no residuals to write, XLA fuses all gates into one loop, which is half as fast if they are slices
    # of one array. Projecting gate by gate cures that for a copy of the kernel, which only many rows repay.
    rows = math.prod(xs.shape[:-1])
    by_gate = tuning.arranges_weights and not taped and (not isinstance(rows, int) or rows > xs.shape[-1])
    kernels = () if kernel is None else recurrence.split_gates(kernel) if by_gate else (kernel,)

    # The loop carries images in their own shape. If it flattened them, XLA would compute the gates twice.
    images = recurrence.forms if recurrence.spatial_shape else {}
    outputs = recurrence.outputs(program.updated, program.output)

    def run_window(start: Array, length: int, carry: T) -> T:
        window = jnp.moveaxis(windows.read(xs, start, length, axis), axis, 0)
        projected = tuple(matmul(window, kernel) for kernel in kernels)
        projected = projected and recurrence.prepare(projected, operands.vectors, Executor(matmul, {}))

        def run_step(state: Any, offset: Array) -> Any:
            parts = windows.read_step(projected, offset)
            parts = recurrence.split_gates(*parts) if len(parts) == 1 else parts
            inputs, raw = (
                recurrence.add_bias(parts, operands.bias),
                windows.read_step(operands.raw, start + offset, axis),
            )
            state = state | forms.flatten(images, state)
            walker = Walker().give(program.arguments, Arguments(state, inputs, None, *constants, raw))
            walker.give(program.masks, windows.read_step(masks, start + offset))
            for dot in program.dots:
                walker.give(
                    dot.products, executor.multiply(dot.kind, dot.name, walker(dot.rows), len(dot.products))
                )
            for node in program.effects:
                walker.run(node)
            state, results = walker((program.updated, (outputs, residuals)))
            return state | forms.restore(images, state), results

        def keep(buffers: Any, results: Any, offset: Array) -> Any:
            moved = jax.tree.map(lambda steps: jnp.moveaxis(steps, 0, axis), results[0])
            time = start + offset
            return windows.write(buffers[0], moved, time, axis), windows.write(buffers[1], results[1], time)

        return _run_steps(run_step, keep, carry, length, tuning, recurrence.reverse)

    steps, length = xs.shape[axis], tuning.window_length(recurrence, xs)
    types = jax.tree.map(lambda value: value.type, (outputs, residuals))
    buffers = windows.allocate(types[0], steps, like, axis), windows.allocate(types[1], steps, like)
    state, (found, kept) = windows.loop(
        run_window,
        (operands.state | forms.restore(images, operands.state), buffers),
        steps,
        length,
        recurrence.reverse,
    )
    return (state | forms.flatten(images, state), found), kept


def backward(
    step: Step, tuning: Tuning, operands: Operands, masks: StepMasks, kept: list[Array], d_results: Results
) -> Operands:
    """The cotangents of the operands."""
    recurrence, program = step.recurrence, step.program(derivative=True)
    d_state, (d_history, d_ys) = d_results[0], recurrence.output_parts(d_results[1])
    matmul, axis, xs = recurrence.matmul.for_cotangents(), recurrence.time_axis, operands.xs
    constants, residuals, d_arguments = _constants(operands), _residuals(program), program.d_arguments
    dense = {dot.name: operands.matrices[dot.name] for dot in program.dots if dot.kind == "dot"}
    dense, multiply = matmul.round(recurrence.matmul.round(dense)), matmul.transposed
    if tuning.arranges_weights and math.prod(operands.some_state.shape[:-1]) != 1:
        # XLA would transpose them at every step. The barrier keeps it from folding this copy back in.
        dense, multiply = lax.optimization_barrier({n: m.T for n, m in dense.items()}), matmul.__call__
    # What a window gathers from its steps: the cotangents of the inputs, and the sides of its matmuls that
    # are no residuals. Gates that share their cotangents are kept once.
    gathered = [
        d_arguments.inputs,
        *((d,) for d in d_arguments.raw),
        *(dot.d_products for dot in program.dots),
    ]
    gathered += [(dot.rows,) for dot in program.dots if dot.rows not in residuals]
    gathered = list(dict.fromkeys(filter(None, gathered)))

    def product_vjp(dot: Dot, rows: Array, d_products: Array) -> tuple[Array, Array]:
        """For the kinds of product that have no tuned form. XLA drops the cotangent that is not read."""
        product = functools.partial(products.KINDS[dot.kind], recurrence.matmul, gates=len(dot.products))
        return jax.vjp(product, rows, operands.matrices[dot.name])[1](d_products)

    def run_step(start: Array, carry: Any, offset: Array) -> Any:
        (d_state, d_constants), time = carry, start + offset
        d_now, d_y, raw = windows.read_step((d_history, d_ys, operands.raw), time, axis)
        d_updated = d_state | {name: d_state[name] + d for name, d in d_now.items()}
        walker = Walker().give(program.arguments[3:], (*constants, raw))
        walker.give((residuals, program.masks), windows.read_step((kept, masks), time))
        walker.give((program.d_updated, program.d_output), (d_updated, d_y))
        joined = functools.cache(lambda values: jnp.concatenate(walker(values), axis=-1))
        for dot in reversed(program.dots):
            if dot.kind == "dot":
                walker.give(dot.d_rows, multiply(joined(dot.d_products), dense[dot.name]))
            else:
                walker.give(dot.d_rows, product_vjp(dot, walker(dot.rows), joined(dot.d_products))[0])
        d_constants = _add(d_constants, walker((d_arguments.vectors, d_arguments.reset_to)))
        return (walker(d_arguments.state), d_constants), [joined(values) for values in gathered]

    def prepare(projection: Array, vectors: Any) -> Array:
        return recurrence.prepare((projection,), vectors, Executor(matmul, {}))[0]

    def run_window(start: Array, length: int, carry: Any) -> Any:
        cotangents, d_weights, d_inputs = carry
        run, like = functools.partial(run_step, start), next(iter(cotangents[0].values()))
        buffers = windows.allocate(jax.eval_shape(run, cotangents, start)[1], length, like)
        cotangents, buffers = _run_steps(
            run, windows.write, (cotangents, buffers), length, tuning, not recurrence.reverse
        )
        arrays = dict(zip(gathered, buffers, strict=True))
        arrays |= {(v,): windows.read(array, start, length) for v, array in zip(residuals, kept, strict=True)}
        d_kernel, d_bias, d_matrices, d_vectors = jax.tree.map(jnp.zeros_like, operands[:4])
        d_windows = [arrays[d,] for d in d_arguments.raw]
        if operands.kernel is not None:
            window, d_gates = (
                jnp.moveaxis(windows.read(xs, start, length, axis), axis, 0),
                arrays[gathered[0]],
            )
            # Unless the cell prepares its inputs, this second projection is dead code.
            _, prepare_vjp = jax.vjp(prepare, recurrence.matmul(window, operands.kernel), operands.vectors)
            d_projection, d_vectors = prepare_vjp(d_gates)
            d_kernel, d_window = weight_gradients.of_projection(
                recurrence.matmul, window, operands.kernel, d_projection
            )
            d_bias, d_windows = None if d_bias is None else _sum_rows(d_gates), [d_window, *d_windows]
        uses = [(dot, arrays[dot.rows,], arrays[dot.d_products]) for dot in program.dots]
        plain = [(dot.name, rows, d) for dot, rows, d in uses if dot.kind == "dot"]
        d_matrices |= weight_gradients.of_matrices(recurrence.matmul, plain)
        for dot, *sides in (use for use in uses if use[0].kind != "dot"):
            d_matrices[dot.name] += product_vjp(dot, *sides)[1]
        d_inputs = windows.write(d_inputs, [jnp.moveaxis(d, 0, axis) for d in d_windows], start, axis)
        return cotangents, _add(d_weights, (d_kernel, d_bias, d_matrices, d_vectors)), d_inputs

    steps, length = xs.shape[axis], tuning.window_length(recurrence, xs)
    d_constants, d_weights = jax.tree.map(jnp.zeros_like, (constants, operands[:4]))
    # Allocated this late, d_xs can take the place of the outputs.
    d_inputs = windows.allocate_like([xs, *operands.sides], steps, windows.read_step(d_ys, 0, axis), axis)
    carry = (d_state, d_constants), d_weights, d_inputs
    cotangents, d_weights, (d_xs, *d_sides) = windows.loop(
        run_window, carry, steps, length, not recurrence.reverse
    )
    (d_state, (d_spread, d_reset_to)), (d_kernel, d_bias, d_matrices, d_vectors) = cotangents, d_weights
    d_vectors = _add(d_vectors, jax.tree.map(_sum_rows, d_spread))
    return Operands(d_kernel, d_bias, d_matrices, d_vectors, d_state, d_reset_to, d_xs, tuple(d_sides))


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
    return spread_over_rows(operands.vectors, operands.some_state), operands.reset_to


def _add(totals: T, more: T) -> T:
    return jax.tree.map(jnp.add, totals, more)


def _sum_rows(array: Array) -> Array:
    return array.sum(tuple(range(array.ndim - 1)))
