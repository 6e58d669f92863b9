"""The plainest scan: all the work inside the loop, and every derivative left to JAX."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from rnnkit.backends.interface import Operands, Recurrence, Results, StepMasks, spread_over_rows
from rnnkit.backends.operations import Executor
from rnnkit.cells import Gates, State


def run(recurrence: Recurrence, operands: Operands, masks: StepMasks) -> Results:
    def scanned(state: State, at_step: tuple[Any, ...]) -> Results:
        x, sides, now = at_step
        state, output = step(recurrence, operands._replace(state=state, xs=x, sides=sides), now)
        return state, recurrence.outputs(state, output)

    axis = recurrence.time_axis
    inputs = jax.tree.map(lambda array: jnp.moveaxis(array, axis, 0), (operands.xs, operands.sides))
    state, outputs = lax.scan(scanned, operands.state, (*inputs, masks), reverse=recurrence.reverse)
    return state, jax.tree.map(lambda part: jnp.moveaxis(part, 0, axis), outputs)


def step(recurrence: Recurrence, operands: Operands, now: StepMasks) -> tuple[State, Array]:
    """The next state and the output, for operands and masks with no time axis."""
    gates: Gates = ()
    if operands.kernel is not None:
        gates = recurrence.split_gates(recurrence.matmul(operands.xs, operands.kernel))
        gates = recurrence.prepare(gates, operands.vectors, Executor(recurrence.matmul, {}))
    inputs = *recurrence.add_bias(gates, operands.bias), *operands.raw
    vectors, executor = (
        spread_over_rows(operands.vectors, operands.xs),
        Executor(recurrence.matmul, operands.matrices),
    )
    return recurrence.advance(operands.state, inputs, vectors, operands.reset_to, now, executor)
