"""The backward kernel. Each block multiplies its own gates' cotangents into a partial sum for every unit.

Sending those sums moves fewer bytes than sharing every gate's cotangents would, lets one travel while the
next is computed, and leaves each block free to choose its own scale.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import PyTree

from rnnkit.backends.autodiff import graph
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
    read,
    to_wgmma_layout,
)
from rnnkit.backends.pallas.exchange import Exchange
from rnnkit.backends.pallas.tiling import SLOTS, UNITS
from rnnkit.cells import Gates, State

Loaded = tuple[list[Array], Array | None, Array]
"""A step's residuals, packed masks and output cotangent, which are loaded during the step before it."""
Carry = tuple[State, Constants, Loaded]


class Inputs(NamedTuple):
    residuals: Buffer
    d_hs: Buffer
    d_state: dict[str, Buffer]
    constants: Constants
    masks: Buffer | None
    inverse_weight_scale: Buffer | None
    """It has the shape `[1]`, and is None unless the weights are scaled."""


class Outputs(NamedTuple):
    d_state: dict[str, Buffer]
    d_constants: Constants
    """For each row, the sum over time."""
    d_projected: Buffer
    d_products: Buffer | None
    """None where it would equal `d_projected`."""


def backward(spec: KernelSpec, matrix: Array, inputs: Inputs) -> Outputs:
    tiling, program = spec.tiling, spec.program
    d_gates = spec.sequence(tiling.gates, spec.recurrence.matmul.for_cotangents().operand)
    d_state, d_constants = jax.tree.map(
        lambda array: spec.per_row(array.shape[-1] // tiling.features), (inputs.d_state, inputs.constants)
    )
    same = program.dots[0].d_products == program.d_arguments.inputs
    scratch = [
        plgpu.SMEM((tiling.gates, tiling.rows, UNITS), spec.operand, transforms=SWIZZLED),
        plgpu.Barrier(),
        plgpu.SMEM((SLOTS, max(1, tiling.blocks - 1), UNITS, tiling.rows), np.float32),
        remote.BARRIERS,
    ]
    outputs = Outputs(d_state, d_constants, d_gates, None if same else d_gates)
    return launch(spec, _kernel, matrix, inputs, outputs, scratch)


def _kernel(
    block: Block,
    weights: ResidentWeights,
    inputs: Inputs,
    outputs: Outputs,
    operands: Ref,
    operands_read: Ref,
    received: Ref,
    barriers: Ref,
) -> None:
    spec, gates = block.spec, range(block.tiling.gates)
    program, (dot,) = spec.program, spec.program.dots
    exchange, constants = Exchange(block, received, barriers), block.load_constants(inputs.constants)
    weight_factors = [] if inputs.inverse_weight_scale is None else [inputs.inverse_weight_scale[0]]
    scaled = spec.operand == np.float16

    def load(step: Array) -> Loaded:
        time, indices = block.time(step), range(len(spec.residuals))
        residuals = [read(block.residual(inputs.residuals, time, index)) for index in indices]
        return residuals, block.load_masks(inputs.masks, time), block.load(inputs.d_hs, time)

    def store_operands(d_products: Gates) -> Callable[[Array], Array]:
        """Writes the matmul's operands, and returns the function that undoes their scaling in a product."""
        factors = weight_factors
        if scaled:
            # Cotangents may grow or shrink without bound, so each row gets a new scale at every step.
            largest = functools.reduce(lax.max, map(lax.abs, d_products)).max(0)
            scale, inverse_scale = scaling.factors(block.broadcast(largest, 1))
            d_products, factors = tuple(tile * scale for tile in d_products), [*factors, inverse_scale]
        for gate in gates:
            block.store_operand(d_products[gate], operands.at[gate])
        plgpu.commit_smem()
        return lambda product: functools.reduce(jnp.multiply, factors, product)

    def multiply(
        step: Array, unscale: Callable[[Array], Array], meanwhile: Callable[[], PyTree[Array]]
    ) -> tuple[Array, PyTree[Array]]:
        """Sends each peer its partial sum. Returns the block's own, and what `meanwhile` returned."""

        def partial_sum(distance: int, previous: Ref | None, total: Ref) -> tuple[Array, PyTree[Array]]:
            for gate in gates:
                weights.multiply(total, distance % block.tiling.blocks, gate, operands.at[gate])
                if gate == 0 and previous is not None:  # The tensor cores have work while that sum is sent.
                    finished = plgpu.wgmma_accumulator_load(previous, wait_n=1)
                    exchange.send_partial_sum(step, distance - 1, unscale(finished))
            other = meanwhile() if previous is None else None
            if distance == block.tiling.blocks:  # The block's own sum comes last, while the others travel.
                return unscale(total[...]), other
            return block.accumulate(1, functools.partial(partial_sum, distance + 1, total))[0], other

        return block.accumulate(1, functools.partial(partial_sum, 1, None))

    def run_step(step: Array, carry: Carry) -> Carry:
        (d_state, d_constants, (residuals, masks, d_h)), time = carry, block.time(step)
        walker = block.walker(constants, masks).give(spec.residuals, residuals)
        walker.give((program.d_updated, program.d_output), (d_state, d_h))
        # All that does not wait for the matmul is computed now, which frees the residuals' registers.
        for node in graph.dependencies(jax.tree.leaves(program.d_arguments), spec.residuals)[0]:
            if dot.d_rows not in graph.dependencies(node.operands, spec.residuals)[1]:
                walker.run(node)
        d_inputs, d_products = to_wgmma_layout(walker((program.d_arguments.inputs, dot.d_products)))
        unscale, d_step = store_operands(d_products), Constants.of(program.d_arguments)

        def move_data() -> tuple[PyTree[Array], Loaded]:
            exchange.expect(step)
            for gate in gates:
                block.store(d_inputs[gate], outputs.d_projected, time, gate)
                if outputs.d_products is not None:
                    block.store(d_products[gate], outputs.d_products, time, gate)
            return add(d_constants[:2], d_step[:2]), load(step + 1)

        def add(totals: PyTree[Array], terms: PyTree[graph.Value]) -> PyTree[Array]:
            return jax.tree.map(jnp.add, totals, to_wgmma_layout(walker(terms)))

        own_sum, ((d_bias, d_vectors), (residuals, masks, d_h)) = multiply(step, unscale, move_data)
        d_h = to_wgmma_layout(d_h)
        # Every warp reads all operands, and the next step overwrites them. A scale needs all warps anyway.
        if not scaled:
            plgpu.barrier_arrive(operands_read)
            plgpu.barrier_wait(operands_read)
        exchange.wait(step)
        walker.give(dot.d_rows, exchange.reduce(step, own_sum))
        d_constants = Constants(d_bias, d_vectors, add(d_constants.reset_to, d_step.reset_to))
        return to_wgmma_layout(walker(program.d_arguments.state)), d_constants, (residuals, masks, d_h)

    first, end = jnp.int32(0), jnp.int32(spec.steps)
    zeros = to_wgmma_layout(jax.tree.map(jnp.zeros_like, constants))
    residuals, masks, d_h = load(first)
    d_state = to_wgmma_layout(jax.tree.map(block.load, inputs.d_state))
    carry = d_state, zeros, (residuals, masks, to_wgmma_layout(d_h))
    d_state, (d_bias, *d_others), _ = lax.fori_loop(first, end, run_step, carry)
    bias_ref, *other_refs = outputs.d_constants
    jax.tree.map(block.store, (d_state, d_others), (outputs.d_state, other_refs))
    for gate, tile in enumerate(d_bias or ()):
        block.store(tile, bias_ref, part=gate)
    exchange.close()
