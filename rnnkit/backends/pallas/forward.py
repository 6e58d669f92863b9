"""The forward kernel. Each block multiplies all of `h` into its own gates, and shares its part of `h`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from rnnkit.backends.pallas import remote, scaling
from rnnkit.backends.pallas.block import SWIZZLED, Block, Job, Matrix, launch, settle, write
from rnnkit.backends.pallas.exchange import Exchange, slot_of
from rnnkit.backends.pallas.step import Constants, Needs, Record
from rnnkit.backends.pallas.tiling import SLOTS, UNITS


class Inputs(NamedTuple):
    projected: Any
    """The layer's inputs times its kernel."""
    state: Any
    constants: Constants
    schedule: Any
    weight_unit: Any
    """With scaled weights: `[1]`, what 1 stands for in them."""
    largest_h: Any
    """With scaled weights: for each row, a bound on `h` at every step."""


class Outputs(NamedTuple):
    state: Any
    hs: Any
    tape: Any = None
    multiplied: Any = None
    """What each step multiplied by the recurrent kernel: the other factor of that kernel's gradient."""


def forward(job: Job, needs: Needs | None, matrix: Array, inputs: Inputs) -> Outputs:
    """`needs` is None when no backward pass will follow."""
    tiling = job.tiling
    outputs = Outputs(dict.fromkeys(inputs.state, job.per_row()), job.sequence(1, np.float32))
    if needs:
        entries = len(needs.keep(needs.taped))
        shape = job.batch // tiling.rows, tiling.blocks, job.steps, entries, UNITS, tiling.rows
        outputs = outputs._replace(
            tape=jax.ShapeDtypeStruct(shape, np.float32),
            multiplied=job.sequence(1, job.step.recurrence.matmul.operand),
        )
    buffer = plgpu.SMEM((SLOTS, tiling.blocks, tiling.rows, UNITS), job.operand, transforms=SWIZZLED)
    return launch(
        job, lambda *refs: _kernel(needs, *refs), matrix, inputs, outputs, [buffer, remote.BARRIERS]
    )


def _kernel(
    needs: Needs | None,
    block: Block,
    matrix: Matrix,
    inputs: Inputs,
    outputs: Outputs,
    buffer: Any,
    barriers: Any,
) -> None:
    job, gates = block.job, range(block.tiling.gates)
    exchange, constants = Exchange(block, buffer, barriers), block.load_constants(inputs.constants)
    if scaled := inputs.weight_unit is not None:
        scale, unit = scaling.factors(block.spread(block.fetch_rows(inputs.largest_h), 1))
        weight_unit = inputs.weight_unit[0]

    def fetch(step: Array) -> Any:
        time = block.time(step)
        projected = tuple(block.fetch(inputs.projected, time, gate) for gate in gates)
        return block.fetch_schedule(inputs.schedule, time), projected

    def publish(step: Array, state: Any, now: Any) -> None:
        rows = block.compute(job.step.rows, state, constants, block.flags(now))
        block.store_operand(rows * scale if scaled else rows, buffer.at[slot_of(step), 0])
        plgpu.commit_smem()
        exchange.share(step)
        exchange.expect(step)

    def run_step(step: Array, carry: Any) -> Any:
        (state, now, fetched), time = carry, block.time(step)
        # These loads, and the stores that end the step before, are issued while the peers' tiles travel.
        following, fetched_next = fetch(step + 1)

        def multiply(*totals: Any) -> Any:
            for distance in range(block.tiling.blocks):
                if distance == 1:  # The block's own tile needs no waiting.
                    exchange.wait(step)
                for gate in gates:
                    matrix.multiply(totals[gate], distance, gate, buffer.at[slot_of(step), distance])
            return settle(fetched), tuple(total[...] for total in totals)

        projected, products = block.accumulate(len(gates), multiply)
        if scaled:
            products = tuple(product * weight_unit * unit for product in products)
        flags = block.flags(now)
        updated, record = block.compute(
            job.step.advance, Record(state, projected, products), constants, flags
        )
        publish(step + 1, updated, following)

        block.store(updated["h"], outputs.hs, time)
        if needs:
            block.store(block.compute(job.step.rows, state, constants, flags), outputs.multiplied, time)
            for entry, tile in enumerate(needs.keep(record)):
                write(block.tape_entry(outputs.tape, time, entry), tile)
        return updated, following, fetched_next

    first, end = jnp.int32(0), jnp.int32(job.steps)
    state, (now, fetched) = settle(jax.tree.map(block.fetch, inputs.state)), fetch(first)
    publish(first, state, now)
    state, *_ = lax.fori_loop(first, end, run_step, (state, now, fetched))
    jax.tree.map(block.store, state, outputs.state)
    exchange.wait(end)  # The last step has published too, which spares the loop a branch.
    exchange.close()
