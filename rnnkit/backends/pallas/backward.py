"""The backward kernel. Each block multiplies its own gates' cotangents into a term of every unit's sum.

Sending those terms moves fewer bytes than sharing every gate's cotangents would, lets a term travel while
the next is computed, and leaves each block free to choose its own scale.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from rnnkit.backends.pallas import elementwise, remote, scaling
from rnnkit.backends.pallas.block import SWIZZLED, Block, Job, Matrix, launch, read, settle
from rnnkit.backends.pallas.exchange import Exchange
from rnnkit.backends.pallas.step import Constants, Needs
from rnnkit.backends.pallas.tiling import SLOTS, UNITS


class Inputs(NamedTuple):
    tape: Any
    d_hs: Any
    d_state: Any
    constants: Constants
    schedule: Any
    weight_unit: Any
    """With scaled weights: `[1]`, what 1 stands for in them."""


class Outputs(NamedTuple):
    d_state: Any
    d_constants: Constants
    """Summed over time, for each row."""
    d_projected: Any
    d_products: Any
    """None where it would equal `d_projected`."""


def backward(job: Job, needs: Needs, matrix: Array, inputs: Inputs) -> Outputs:
    tiling = job.tiling
    d_gates = job.sequence(tiling.gates, job.step.recurrence.matmul.for_cotangents().operand)
    d_state, d_constants = jax.tree.map(
        lambda array: job.per_row(array.shape[-1] // tiling.features), (inputs.d_state, inputs.constants)
    )
    outputs = Outputs(d_state, d_constants, d_gates, d_gates if needs.separate_products else None)
    scratch = [
        plgpu.SMEM((tiling.gates, tiling.rows, UNITS), job.operand, transforms=SWIZZLED),
        plgpu.Barrier(),
        plgpu.SMEM((SLOTS, max(1, tiling.blocks - 1), UNITS, tiling.rows), np.float32),
        remote.BARRIERS,
    ]
    return launch(job, functools.partial(_kernel, needs), matrix, inputs, outputs, scratch)


def _kernel(
    needs: Needs,
    block: Block,
    matrix: Matrix,
    inputs: Inputs,
    outputs: Outputs,
    operands: Any,
    operands_read: Any,
    inbox: Any,
    barriers: Any,
) -> None:
    job, gates = block.job, range(block.tiling.gates)
    exchange, constants = Exchange(block, inbox, barriers), block.load_constants(inputs.constants)
    weight_unit = None if inputs.weight_unit is None else inputs.weight_unit[0]
    scaled = job.operand == np.float16

    def fetch(step: Array) -> Any:
        time, entries = block.time(step), range(inputs.tape.shape[3])
        tape = [read(block.tape_entry(inputs.tape, time, entry)) for entry in entries]
        return tape, block.fetch_schedule(inputs.schedule, time), block.fetch(inputs.d_hs, time)

    def publish(d_products: Any) -> Any:
        """Writes the operands, and returns the function that undoes their scaling in a product."""
        units = [] if weight_unit is None else [weight_unit]
        if scaled:
            # Cotangents may grow or shrink without bound, so each row gets a new scale at every step.
            largest = functools.reduce(lax.max, map(lax.abs, d_products)).max(0)
            scale, unit = scaling.factors(block.spread(largest, 1))
            d_products, units = [d_product * scale for d_product in d_products], [*units, unit]
        for gate in gates:
            block.store_operand(d_products[gate], operands.at[gate])
        plgpu.commit_smem()
        return lambda product: functools.reduce(jnp.multiply, units, product)

    def multiply(step: Array, unscale: Callable[[Array], Array], meanwhile: Callable[[], Any]) -> Any:
        """Sends each peer its term. Returns the block's own, and what `meanwhile` returned."""

        def form_term(distance: int, previous: Any, total: Any) -> Any:
            for gate in gates:
                matrix.multiply(total, distance % block.tiling.blocks, gate, operands.at[gate])
                if gate == 0 and previous is not None:  # The tensor cores have work while that term is sent.
                    term = plgpu.wgmma_accumulator_load(previous, wait_n=1)
                    exchange.contribute(step, distance - 1, unscale(term))
            other = meanwhile() if previous is None else None
            if distance == block.tiling.blocks:  # The block's own term comes last, while the others travel.
                return unscale(total[...]), other
            return block.accumulate(1, functools.partial(form_term, distance + 1, total))[0], other

        return block.accumulate(1, functools.partial(form_term, 1, None))

    def run_step(step: Array, carry: Any) -> Any:
        d_state, d_constants, tape, now, d_h = carry
        record, flags, time = needs.restore(tape), block.flags(now), block.time(step)
        d_state = d_state | {"h": d_state["h"] + d_h}
        d_record, more = block.compute(job.step.pull_advance, record, constants, flags, d_state)
        unscale = publish(d_record.products)

        def move_data() -> Any:
            exchange.expect(step)
            for gate in gates:
                block.store(d_record.inputs[gate], outputs.d_projected, time, gate)
                if needs.separate_products:
                    block.store(d_record.products[gate], outputs.d_products, time, gate)
            return _add(d_constants, more), fetch(step + 1)

        own_term, (d_constants, (tape, now, d_h)) = multiply(step, unscale, move_data)
        d_h = settle(d_h)
        # Every warp reads all operands, and the next step overwrites them. A scale needs all warps anyway.
        if not scaled:
            plgpu.barrier_arrive(operands_read)
            plgpu.barrier_wait(operands_read)
        exchange.wait(step)
        any_state = dict.fromkeys(d_state, elementwise.NUMBER)  # `rows` is linear in it.
        through_rows = block.compute(
            job.step.pull_rows, any_state, constants, flags, exchange.total(step, own_term)
        )
        return *_add((d_record.state, d_constants), through_rows), tape, now, d_h

    first, end = jnp.int32(0), jnp.int32(job.steps)
    zeros = settle(jax.tree.map(jnp.zeros_like, constants))
    tape, now, d_h = fetch(first)
    carry = settle(jax.tree.map(block.fetch, inputs.d_state)), zeros, tape, now, settle(d_h)
    d_state, d_constants, *_ = lax.fori_loop(first, end, run_step, carry)
    (d_bias, *d_others), (bias_ref, *other_refs) = d_constants, outputs.d_constants
    jax.tree.map(block.store, (d_state, d_others), (outputs.d_state, other_refs))
    for gate, tile in enumerate(d_bias or ()):
        block.store(tile, bias_ref, part=gate)
    exchange.close()


def _add(totals: Any, more: Any) -> Any:
    return jax.tree.map(jnp.add, totals, more)
