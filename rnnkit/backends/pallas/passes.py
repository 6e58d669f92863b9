"""The two passes of a padded layer. A kernel runs the recurrence, and XLA runs the matmuls around it."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rnnkit.backends.autodiff import step_program, weight_gradients
from rnnkit.backends.interface import Operands, Recurrence, StepMasks
from rnnkit.backends.pallas import backward, forward, scaling
from rnnkit.backends.pallas.block import Constants, KernelSpec
from rnnkit.backends.pallas.tiling import Tiling
from rnnkit.cells import State

_MATRIX = "recurrent_kernel"
_NUMBER, _FLAG = jax.ShapeDtypeStruct((1,), np.float32), jax.ShapeDtypeStruct((), np.bool_)


class Residuals(NamedTuple):
    """What the forward kernel keeps for the backward pass. `forward.Outputs` describes both fields."""

    tiles: Array
    matmul_rows: Array


@dataclasses.dataclass(frozen=True)
class Passes:
    recurrence: Recurrence
    tiling: Tiling

    def forward(
        self, operands: Operands, masks: StepMasks, taped: bool
    ) -> tuple[tuple[State, Array], Residuals]:
        spec = self._spec(operands, masks, derivative=taped, backward=False)
        matrix, inverse_scale = self._matrix(spec, operands)
        inputs = forward.Inputs(
            projected=self.recurrence.matmul(operands.xs, operands.kernel),
            state=operands.state,
            constants=Constants.of(operands),
            masks=_pack(masks, spec.mask_bits),
            inverse_weight_scale=inverse_scale,
            largest_h=None if inverse_scale is None else _bound_on_h(operands),
        )
        state, hs, *residuals = forward.forward(spec, matrix.T, inputs)
        return (state, hs), Residuals(*residuals)

    def backward(
        self, operands: Operands, masks: StepMasks, residuals: Residuals, d_outputs: tuple[State, Array]
    ) -> Operands:
        (d_state, d_hs), matmul = d_outputs, self.recurrence.matmul
        in_kernel = operands if self.tiling.sums_bias() else operands._replace(bias=None)
        spec = self._spec(in_kernel, masks, derivative=True, backward=True)
        matrix, inverse_scale = self._matrix(spec, operands)
        inputs = backward.Inputs(
            residuals.tiles,
            d_hs,
            d_state,
            Constants.of(in_kernel),
            _pack(masks, spec.mask_bits),
            inverse_scale,
        )
        d_state, d_constants, d_projected, d_products = backward.backward(spec, matrix, inputs)
        d_bias, d_vectors = jax.tree.map(lambda rows: rows.sum(0), (d_constants.bias, d_constants.vectors))
        if d_bias is None and operands.bias is not None:
            d_bias = d_projected.sum((0, 1), dtype=np.float32)
        d_kernel, d_xs = weight_gradients.of_projection(matmul, operands.xs, operands.kernel, d_projected)
        dot = _MATRIX, residuals.matmul_rows, d_projected if d_products is None else d_products
        d_matrices = weight_gradients.of_matrices(matmul, [dot])
        return Operands(d_kernel, d_bias, d_matrices, d_vectors, d_state, d_constants.reset_to, d_xs)

    def _spec(self, operands: Operands, masks: StepMasks, *, derivative: bool, backward: bool) -> KernelSpec:
        """Traces the step for one unit of one row, as `elementwise` needs it."""
        gates = (_NUMBER,) * self.tiling.gates
        bias = None if operands.bias is None else gates
        arguments = step_program.Arguments(operands.state, gates, bias, operands.vectors, operands.reset_to)
        program = step_program.trace(
            self.recurrence,
            jax.tree.map(lambda _: _NUMBER, arguments),
            jax.tree.map(lambda _: _FLAG, masks),
            {_MATRIX: jnp.zeros((1, len(gates)), np.float32)},
            derivative=derivative,
            for_kernel=True,
        )
        steps, batch = operands.xs.shape[self.recurrence.time_axis], len(operands.state["h"])
        flags, fields = jax.tree.flatten(masks)
        bits = jax.tree.unflatten(fields, [1 << index for index in range(len(flags))])
        return KernelSpec(self.recurrence, program, self.tiling, steps, batch, backward, bits)

    def _matrix(self, spec: KernelSpec, operands: Operands) -> tuple[Array, Array | None]:
        """The recurrent kernel in 16 bits, and the inverse of its scale if it had to be scaled."""
        matrix = operands.matrices[_MATRIX]
        if spec.operand == self.recurrence.matmul.operand:
            return self.recurrence.matmul.round(matrix), None
        scale, inverse_scale = scaling.factors(scaling.largest_finite(matrix))
        return (matrix * scale).astype(spec.operand), inverse_scale[None]


def _pack(masks: StepMasks, bits: StepMasks) -> Array | None:
    """One integer for each step and row, with a bit for each mask."""
    parts = jax.tree.leaves(jax.tree.map(lambda flags, bit: flags.astype(np.int32) * bit, masks, bits))
    return functools.reduce(jnp.add, parts) if parts else None


def _bound_on_h(operands: Operands) -> Array:
    """An LSTM's new `h` lies in [-1, 1], and a GRU's between the old one and a point of that interval."""
    given = [state["h"] for state in (operands.state, operands.reset_to) if state is not None]
    return jax.lax.max(scaling.largest_finite(jnp.concatenate(given, axis=1), axis=1), np.float32(1))
