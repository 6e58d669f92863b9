"""The two passes of a padded layer: a kernel for what is sequential, and XLA's matmuls for what is not."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rnnkit.backends.interface import Operands, Recurrence, StepMasks
from rnnkit.backends.pallas import backward, forward, scaling, step
from rnnkit.backends.pallas.block import Job
from rnnkit.backends.pallas.step import Constants, Step
from rnnkit.backends.pallas.tiling import Tiling
from rnnkit.cells import State

_MATRIX = "recurrent_kernel"


@dataclasses.dataclass(frozen=True)
class Passes:
    recurrence: Recurrence
    tiling: Tiling

    def forward(
        self, operands: Operands, schedule: StepMasks, taped: bool
    ) -> tuple[tuple[State, Array], Any]:
        job, constants = self._job(operands, schedule, backward=False), _constants(operands)
        matrix, weight_unit = self._matrix(job, operands)
        inputs = forward.Inputs(
            projected=self.recurrence.matmul(operands.xs, operands.kernel),
            state=operands.state,
            constants=constants,
            schedule=_pack(schedule, job.schedule_bits),
            weight_unit=weight_unit,
            largest_h=None if weight_unit is None else _bound_on_h(operands),
        )
        needs = step.needs(job.step, constants, schedule) if taped else None
        outputs = forward.forward(job, needs, matrix.T, inputs)
        return (outputs.state, outputs.hs), (outputs.tape, outputs.multiplied)

    def backward(
        self, operands: Operands, schedule: StepMasks, kept: Any, d_outputs: tuple[State, Array]
    ) -> Operands:
        (tape, multiplied), (d_state, d_hs) = kept, d_outputs
        job, constants = self._job(operands, schedule, backward=True), _constants(operands)
        matrix, weight_unit = self._matrix(job, operands)
        if not self.tiling.sums_bias():
            constants = constants._replace(bias=None)
        inputs = backward.Inputs(
            tape, d_hs, d_state, constants, _pack(schedule, job.schedule_bits), weight_unit
        )
        d_state, d_constants, d_projected, d_products = backward.backward(
            job, step.needs(job.step, constants, schedule), matrix, inputs
        )
        d_bias, d_vectors = jax.tree.map(lambda rows: rows.sum(0), (d_constants.bias, d_constants.vectors))
        if d_bias is None and operands.bias is not None:
            d_bias = d_projected.sum((0, 1), dtype=np.float32)
        matmul = self.recurrence.matmul.for_cotangents()
        xs, kernel = self.recurrence.matmul.round((operands.xs, operands.kernel))
        return Operands(
            kernel=matmul.outer(xs, d_projected),
            bias=d_bias,
            matrices={_MATRIX: matmul.outer(multiplied, d_projected if d_products is None else d_products)},
            vectors=d_vectors,
            state=d_state,
            reset_to=d_constants.reset_to,
            xs=matmul.transposed(d_projected, kernel),
        )

    def _job(self, operands: Operands, schedule: StepMasks, backward: bool) -> Job:
        steps, batch = operands.xs.shape[self.recurrence.time_axis], len(operands.state["h"])
        flags, fields = jax.tree.flatten(schedule)
        bits = jax.tree.unflatten(fields, [1 << index for index in range(len(flags))])
        return Job(Step(self.recurrence), self.tiling, steps, batch, backward, bits)

    def _matrix(self, job: Job, operands: Operands) -> tuple[Array, Array | None]:
        """The recurrent kernel in 16 bits, and if it had to be scaled, what 1 stands for in it."""
        matrix = operands.matrices[_MATRIX]
        if job.operand == self.recurrence.matmul.operand:
            return self.recurrence.matmul.round(matrix), None
        scale, unit = scaling.factors(scaling.largest_finite(matrix))
        return (matrix * scale).astype(job.operand), unit[None]


def _constants(operands: Operands) -> Constants:
    return Constants(operands.bias, operands.vectors, operands.reset_to)


def _pack(schedule: StepMasks, bits: StepMasks) -> Array | None:
    parts = jax.tree.leaves(jax.tree.map(lambda flags, bit: flags.astype(np.int32) * bit, schedule, bits))
    return functools.reduce(jnp.add, parts) if parts else None


def _bound_on_h(operands: Operands) -> Array:
    """An LSTM's new `h` lies in [-1, 1], and a GRU's between the old one and a point of that interval."""
    given = [state["h"] for state in (operands.state, operands.reset_to) if state is not None]
    return jax.lax.max(scaling.largest_finite(jnp.concatenate(given, axis=1), axis=1), np.float32(1))
