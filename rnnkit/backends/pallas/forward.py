"""The forward kernel. Each block multiplies all of `h` into its own gates, and shares its part of `h`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from rnnkit.backends.pallas import remote, scaling
from rnnkit.backends.pallas.block import (
    SWIZZLED,
    Block,
    Buffer,
    Constants,
    KernelSpec,
    Ref,
    ResidentWeights,
    launch,
    to_wgmma_layout,
    write,
)
from rnnkit.backends.pallas.exchange import Exchange, slot_of
from rnnkit.backends.pallas.tiling import SLOTS, UNITS
from rnnkit.cells import Gates, State

Loaded = tuple[Array | None, Gates]
"""A step's packed masks and projected inputs, which are loaded during the step before it."""


class Inputs(NamedTuple):
    projected: Buffer
    """The layer's inputs times its kernel."""
    state: dict[str, Buffer]
    constants: Constants
    masks: Buffer | None
    inverse_weight_scale: Buffer | None
    """It has the shape `[1]`. This and the next field are None unless the weights are scaled."""
    largest_h: Buffer | None
    """For each row, a bound on `h` at every step."""


class Outputs(NamedTuple):
    state: dict[str, Buffer]
    hs: Buffer
    residuals: Buffer = None
    """The tiles of `KernelSpec.residuals`. This and the next field are None if no backward pass follows."""
    matmul_rows: Buffer = None
    """What each step multiplied by the recurrent kernel. That kernel's gradient needs it."""


def forward(spec: KernelSpec, matrix: Array, inputs: Inputs) -> Outputs:
    tiling = spec.tiling
    outputs = Outputs(dict.fromkeys(inputs.state, spec.per_row()), spec.sequence(1, np.float32))
    if spec.residuals:
        shape = spec.batch // tiling.rows, tiling.blocks, spec.steps, len(spec.residuals), UNITS, tiling.rows
        outputs = outputs._replace(
            residuals=jax.ShapeDtypeStruct(shape, np.float32),
            matmul_rows=spec.sequence(1, spec.recurrence.matmul.operand),
        )
    buffer = plgpu.SMEM((SLOTS, tiling.blocks, tiling.rows, UNITS), spec.operand, transforms=SWIZZLED)
    return launch(spec, _kernel, matrix, inputs, outputs, [buffer, remote.BARRIERS])


def _kernel(
    block: Block, weights: ResidentWeights, inputs: Inputs, outputs: Outputs, buffer: Ref, barriers: Ref
) -> None:
    spec, gates = block.spec, range(block.tiling.gates)
    program, (dot,) = spec.program, spec.program.dots
    exchange, constants = Exchange(block, buffer, barriers), block.load_constants(inputs.constants)
    scaled = inputs.inverse_weight_scale is not None
    if inputs.inverse_weight_scale is not None:
        scale, inverse_scale = scaling.factors(block.broadcast(block.load_rows(inputs.largest_h), 1))
        inverse_weight_scale = inputs.inverse_weight_scale[0]

    def load(step: Array) -> Loaded:
        time = block.time(step)
        projected = tuple(block.load(inputs.projected, time, gate) for gate in gates)
        return block.load_masks(inputs.masks, time), projected

    def send_rows(step: Array, state: State, masks: Array | None) -> None:
        """Gives every block of the cluster this block's part of what the step multiplies."""
        rows = to_wgmma_layout(block.walker(constants, masks).give(program.arguments.state, state)(dot.rows))
        block.store_operand(rows * scale if scaled else rows, buffer.at[slot_of(step), 0])
        plgpu.commit_smem()
        exchange.all_gather(step)
        exchange.expect(step)

    def run_step(step: Array, carry: tuple[State, Loaded]) -> tuple[State, Loaded]:
        (state, (masks, loaded)), time = carry, block.time(step)
        # These loads, and the stores that end the step before, are issued while the peers' tiles travel.
        next_masks, next_loaded = load(step + 1)

        def multiply(*totals: Ref) -> tuple[Gates, Gates]:
            for distance in range(block.tiling.blocks):
                if distance == 1:  # The block's own tile needs no waiting.
                    exchange.wait(step)
                for gate in gates:
                    weights.multiply(totals[gate], distance, gate, buffer.at[slot_of(step), distance])
            return to_wgmma_layout(loaded), tuple(total[...] for total in totals)

        projected, products = block.accumulate(len(gates), multiply)
        if scaled:
            products = tuple(product * inverse_weight_scale * inverse_scale for product in products)
        walker = block.walker(constants, masks)
        walker.give(
            (program.arguments.state, program.arguments.inputs, dot.products), (state, projected, products)
        )
        updated, residuals = to_wgmma_layout(walker((program.updated, spec.residuals)))
        send_rows(step + 1, updated, next_masks)

        block.store(updated["h"], outputs.hs, time)
        if residuals:
            block.store(to_wgmma_layout(walker(dot.rows)), outputs.matmul_rows, time)
            for index, tile in enumerate(residuals):
                write(block.residual(outputs.residuals, time, index), tile)
        return updated, (next_masks, next_loaded)

    first, end = jnp.int32(0), jnp.int32(spec.steps)
    state, (masks, loaded) = to_wgmma_layout(jax.tree.map(block.load, inputs.state)), load(first)
    send_rows(first, state, masks)
    state, _ = lax.fori_loop(first, end, run_step, (state, (masks, loaded)))
    jax.tree.map(block.store, state, outputs.state)
    exchange.wait(end)  # The last step sends its rows too, so that the loop needs no branch.
    exchange.close()
