"""The skeleton of both kernels: the launch, and one block's view of the arrays and of its weights.

A block is one warpgroup. Its tiles are `[UNITS, rows]`: the weights are the long, left operand of `wgmma`, so
a small batch wastes nothing, and all gates of a unit end up in the registers of one thread.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rnnkit.backends.interface import StepMasks
from rnnkit.backends.pallas import elementwise, guard
from rnnkit.backends.pallas.step import Constants, Step
from rnnkit.backends.pallas.tiling import UNITS, Tiling

LAYOUT = plgpu.Layout.WGMMA
SWIZZLED = plgpu.TilingTransform((8, UNITS)), plgpu.SwizzleTransform(128)
"""How `wgmma` wants 16-bit operands in shared memory."""

_ALONG_UNITS = plgpu.Layout.WGMMA_TRANSPOSED
"""Each thread holds neighbouring units, as the layer's arrays do."""


@dataclasses.dataclass(frozen=True)
class Job:
    """All that is static about one pass."""

    step: Step
    tiling: Tiling
    steps: int
    batch: int
    backward: bool
    schedule_bits: Any
    """The kernels get a `StepMasks` as one integer for each step and row. This one holds each field's bit."""

    @property
    def operand(self) -> np.dtype:
        """The type that the tensor cores get. float32 is scaled into float16."""
        asked = self.step.recurrence.matmul.operand
        return np.dtype(np.float16) if asked == np.float32 else asked

    def sequence(self, parts: int, dtype: Any) -> jax.ShapeDtypeStruct:
        """The type of an array with the axes of the layer's own, and `parts` times its width."""
        axes = (self.batch, self.steps) if self.step.recurrence.time_axis else (self.steps, self.batch)
        return jax.ShapeDtypeStruct((*axes, parts * self.tiling.features), dtype)

    def per_row(self, parts: int = 1) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.batch, parts * self.tiling.features), np.float32)


class Block:
    """Reads and writes the part of each global array that belongs to this block."""

    def __init__(self, job: Job) -> None:
        self.job, self.tiling, self.shape = job, job.tiling, (UNITS, job.tiling.rows)
        self.cluster = lax.axis_index("cluster")
        self.index = lax.axis_index("block") if self.tiling.blocks > 1 else jnp.int32(0)
        self._rows = pl.ds(self.cluster * self.tiling.rows, self.tiling.rows)

    def peer(self, distance: int | Array) -> Array:
        """The block that comes `distance` after this one, in a ring."""
        return lax.rem(self.index + distance, np.int32(self.tiling.blocks))

    def units(self, part: int = 0) -> Any:
        return pl.ds(part * self.tiling.features + self.index * UNITS, UNITS)

    def time(self, step: Array) -> Array:
        """The time of the pass's step. The loops look one step ahead, so the last is repeated."""
        last = np.int32(self.job.steps - 1)
        step = lax.min(step, last)
        return last - step if self.job.step.recurrence.reverse != self.job.backward else step

    def compute(self, function: Callable[..., Any], *args: Any) -> Any:
        approximate = self.tiling.tuning.approximate_tanh
        return settle(elementwise.on_tiles(function, *args, shape=self.shape, approximate=approximate))

    def fetch(self, ref: Any, time: Array | None = None, part: int = 0) -> Array:
        """Starts to load a tile of a `Job.sequence`, or of a `Job.per_row`. `settle` waits for it."""
        return read(self._window(ref, time, part), _ALONG_UNITS)

    def store(self, tile: Array, ref: Any, time: Array | None = None, part: int = 0) -> None:
        write(self._window(ref, time, part), plgpu.layout_cast(tile.astype(ref.dtype), _ALONG_UNITS))

    def store_operand(self, tile: Array, ref: Any) -> None:
        """Writes a `[rows, UNITS]` buffer for `Matrix.multiply`."""
        ref.transpose((1, 0))[...] = tile.astype(ref.dtype)

    def tape_entry(self, ref: Any, time: Array, entry: int) -> Any:
        """Only the kernels read the tape, so it holds whole tiles, as they lie in registers."""
        return ref.at[self.cluster, self.index, time, entry]

    def fetch_rows(self, ref: Any) -> Array:
        """Starts to load a number for each row."""
        return read(ref.at[self._rows], LAYOUT.reduce(0))

    def fetch_schedule(self, ref: Any, time: Array) -> Array | None:
        return None if ref is None else self.fetch_rows(ref.at[time])

    def flags(self, fetched: Any) -> StepMasks:
        return jax.tree.map(lambda bit: (self.spread(fetched, 1) & bit) != 0, self.job.schedule_bits)

    def spread(self, vector: Array, axis: int) -> Array:
        """The tile that has this vector along `axis`."""
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, self.shape, (axis,)), LAYOUT)

    def load_constants(self, refs: Constants) -> Constants:
        def load_vector(ref: Any, part: int = 0) -> Array:
            return self.spread(read(ref.at[self.units(part)], LAYOUT.reduce(1)), 0)

        gates = range(self.tiling.gates)
        bias = None if refs.bias is None else tuple(load_vector(refs.bias, gate) for gate in gates)
        vectors = jax.tree.map(load_vector, refs.vectors)
        return Constants(bias, vectors, settle(jax.tree.map(self.fetch, refs.reset_to)))

    def accumulate(self, count: int, function: Callable[..., Any]) -> Any:
        """`function(*sums)`, with that many accumulators at zero."""
        return pl.run_scoped(function, *[plgpu.ACC(self.shape, np.dtype(np.float32))] * count)

    def _window(self, ref: Any, time: Array | None, part: int) -> Any:
        index = [self._rows, self.units(part)]
        if time is not None:
            index.insert(self.job.step.recurrence.time_axis, time)
        return ref.at[tuple(index)].transpose((1, 0))


def settle(tiles: Any) -> Any:
    """Brings tiles into the layout in which the gates are computed."""
    return jax.tree.map(lambda tile: plgpu.layout_cast(tile, LAYOUT), tiles)


def read(ref: Any, layout: Any = LAYOUT) -> Array:
    """Starts a load. The thread waits only where the value is used."""
    load: Any = plgpu.load  # Its signature differs in the JAX that mypy sees.
    return load(ref, layout=layout, optimized=False)


def write(ref: Any, tile: Array) -> None:
    """A store to global memory. Newer JAX refuses a plain one that fills only half of each 32-byte sector."""
    if store := getattr(plgpu, "store", None):
        store(ref, tile, optimized=False)
    else:
        ref[...] = tile


def each_time(number: int) -> Array:
    """Hides a constant, or all that follows from it is computed before the loop and fills the registers."""
    return lax.optimization_barrier(jnp.int32(number))


class Matrix:
    """The weights between this block's gates and every block's units, on the chip for the whole pass."""

    def __init__(self, block: Block, ref: Any, shared: Any, barrier: Any) -> None:
        """`ref` has its summed axis last: forward it is the transpose of the recurrent kernel."""
        tiling, backward = block.tiling, block.job.backward
        pairs = [(distance, gate) for distance in range(tiling.blocks) for gate in range(tiling.gates)]
        self._shared, self._gates, self._in_registers = shared, tiling.gates, {}
        for number, (distance, gate) in enumerate(pairs):
            own, other = block.units(gate), pl.ds(block.peer(distance) * UNITS, UNITS)
            source = ref.at[other, own] if backward else ref.at[own, other]
            if number < shared.shape[0]:
                plgpu.copy_gmem_to_smem(source, shared.at[number], barrier)
            else:
                self._in_registers[number] = read(source)
        plgpu.barrier_wait(barrier)

    def multiply(self, total: Any, distance: int, gate: int, operand: Any) -> None:
        """Starts to add to `total` the product of one weight tile and a buffer from `store_operand`."""
        number = distance * self._gates + gate
        if number in self._in_registers:
            tile = self._in_registers[number]
        else:
            tile = self._shared.at[each_time(number)]
        plgpu.wgmma(total, tile, operand.transpose((1, 0)))


def launch(
    job: Job, body: Callable[..., None], matrix: Array, inputs: Any, outputs: Any, scratch: Any
) -> Any:
    """Runs `body(block, matrix, inputs, outputs, *scratch)` on every block, with references for arrays."""
    tiling = job.tiling
    arrays, input_tree = jax.tree.flatten(inputs)
    types, output_tree = jax.tree.flatten(outputs)
    shared_tiles = tiling.gates * tiling.blocks - tiling.register_tiles(job.backward)

    def kernel(matrix_ref: Any, *refs: Any) -> None:
        input_refs, output_refs = refs[: len(arrays)], refs[len(arrays) : len(arrays) + len(types)]
        shared, barrier, *others = refs[len(arrays) + len(types) :]
        block = Block(job)
        resident = Matrix(block, matrix_ref, shared, barrier)
        body(
            block,
            resident,
            jax.tree.unflatten(input_tree, input_refs),
            jax.tree.unflatten(output_tree, output_refs),
            *others,
        )

    clustered = tiling.blocks > 1
    call = plgpu.kernel(
        kernel,
        out_type=types,
        scratch_types=[
            plgpu.SMEM((shared_tiles, UNITS, UNITS), job.operand, transforms=SWIZZLED),
            plgpu.Barrier(num_arrivals=shared_tiles),
            *scratch,
        ],
        grid=(job.batch // tiling.rows,),
        grid_names=("cluster",),
        cluster=(tiling.blocks,) if clustered else (),
        cluster_names=("block",) if clustered else (),
        kernel_name=f"rnnkit_{'backward' if job.backward else 'forward'}",
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            # Mosaic would put two barriers around every store. The kernels place the few that they need.
            unsafe_no_auto_barriers=True,
            reduction_scratch_bytes=1024,
            # Layouts are given by hand, not inferred.
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
    )
    return jax.tree.unflatten(output_tree, guard.call_kernel(call, matrix, *arrays))
