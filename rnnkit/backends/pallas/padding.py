"""Pads any width and any batch axes to whole tiles, and slices the results. JAX differentiates both.

A padded unit has zero weights, so it stays at 0 and reaches no other. A padded row gets no cotangent.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from rnnkit.backends.interface import Operands, Recurrence, StepMasks
from rnnkit.backends.pallas.tiling import Tiling
from rnnkit.cells import State

Run = Callable[[Recurrence, Operands, StepMasks], tuple[State, Array]]

_LONGEST_TILE = 2**31  # Mosaic counts the offsets within a tile in 32 bits.


def run_padded(
    run: Run, tiling: Tiling, recurrence: Recurrence, operands: Operands, masks: StepMasks
) -> tuple[State, Array]:
    """Calls `run` with one batch axis. Time stays before or behind it, so that nothing is transposed."""
    features, gates, steps = recurrence.cell.features, tiling.gates, operands.xs.shape[recurrence.time_axis]
    batch_shape = operands.state["h"].shape[:-1]
    batch = math.prod(batch_shape)
    rows = batch + -batch % tiling.rows
    batch_major = recurrence.time_axis > 0 and tiling.rows * steps * gates * tiling.features < _LONGEST_TILE
    time_axis = len(batch_shape) if batch_major else 0

    def axes(*batch_axes: int) -> tuple[int, ...]:
        return (*batch_axes, steps) if batch_major else (steps, *batch_axes)

    def pad_gates(weight: Array) -> Array:
        leading = weight.shape[:-1]
        by_gate = weight.reshape(*leading, weight.shape[-1] // features, features)
        padded = _pad(by_gate, *by_gate.shape[:-1], tiling.features)
        return padded.reshape(*leading, math.prod(padded.shape[-2:]))

    def pad_state(part: Array) -> Array:
        return _pad(part.reshape(batch, features), rows, tiling.features)

    xs = jnp.moveaxis(operands.xs, recurrence.time_axis, time_axis)
    padded = Operands(
        kernel=pad_gates(operands.kernel),
        bias=jax.tree.map(pad_gates, operands.bias),
        matrices={
            name: _pad(pad_gates(matrix), tiling.features, gates * tiling.features)
            for name, matrix in operands.matrices.items()
        },
        vectors=jax.tree.map(pad_gates, operands.vectors),
        state=jax.tree.map(pad_state, operands.state),
        reset_to=jax.tree.map(pad_state, operands.reset_to),
        xs=_pad(xs.reshape(*axes(batch), xs.shape[-1]), *axes(rows), xs.shape[-1]),
    )
    mask, resets = jax.tree.map(
        lambda flags: _pad(flags.reshape(steps, batch), steps, rows), (masks.mask, masks.resets)
    )
    cell = dataclasses.replace(recurrence.cell, features=tiling.features)
    state, hs = run(
        dataclasses.replace(recurrence, cell=cell, time_axis=int(batch_major)),
        padded,
        StepMasks(mask=mask, resets=resets),
    )
    state = {name: part[:batch, :features].reshape(*batch_shape, features) for name, part in state.items()}
    hs = jax.lax.slice(hs, (0, 0, 0), (*axes(batch), features)).reshape(*axes(*batch_shape), features)
    return state, jnp.moveaxis(hs, time_axis, recurrence.time_axis)


def _pad(array: Array, *shape: int) -> Array:
    if array.shape == shape:
        return array
    return jnp.pad(array, [(0, wanted - size) for size, wanted in zip(array.shape, shape, strict=True)])
