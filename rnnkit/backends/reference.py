"""The plainest scan: all the work inside the loop, and every derivative left to JAX."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from rnnkit.backends import normalization
from rnnkit.backends.interface import Operands, Recurrence, Results, StepMasks, spread_over_rows
from rnnkit.cells import Gates, State, Weights


@dataclasses.dataclass
class PlainOps:
    """Each operation is just computed."""

    matmul: Callable[[Array, Array], Array]
    matrices: Weights

    def dot(self, name: str, rows: Array, gates: int) -> Gates:
        if name not in self.matrices:
            raise ValueError(
                f"the cell multiplies by {name!r}, but its matrices are {list(self.matrices)} here. Only "
                "update has any, under the names that arrange gives them."
            )
        return tuple(jnp.split(self.matmul(rows, self.matrices[name]), gates, axis=-1))

    def sigmoid(self, x: Array) -> Array:
        return jax.nn.sigmoid(x)

    def tanh(self, x: Array) -> Array:
        return jnp.tanh(x)

    def relu(self, x: Array) -> Array:
        return jax.nn.relu(x)

    def normalize(self, x: Array) -> Array:
        return normalization.normalize(x)[0]


def run(recurrence: Recurrence, operands: Operands, masks: StepMasks) -> Results:
    ops = PlainOps(recurrence.matmul, operands.matrices)

    def step(state: State, at_step: tuple[Array, StepMasks]) -> Results:
        x, now = at_step
        projected = recurrence.split_gates(recurrence.matmul(x, operands.kernel))
        inputs = recurrence.add_bias(
            recurrence.prepare(projected, operands.vectors, PlainOps(recurrence.matmul, {})), operands.bias
        )
        vectors = spread_over_rows(operands.vectors, x)
        state = recurrence.advance(state, inputs, vectors, operands.reset_to, now, ops)
        return state, recurrence.outputs(state)

    xs = jnp.moveaxis(operands.xs, recurrence.time_axis, 0)
    state, outputs = lax.scan(step, operands.state, (xs, masks), reverse=recurrence.reverse)
    return state, jax.tree.map(lambda part: jnp.moveaxis(part, 0, recurrence.time_axis), outputs)
