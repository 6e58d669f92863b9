"""What both kernels share: the launch, and one block's view of the arrays and of its weights.

A block is one warpgroup. Its tiles are `[UNITS, rows]`: the weights are the long, left operand of `wgmma`, so
a small batch wastes nothing, and all gates of a unit end up in the registers of one thread.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import PyTree

from rnnkit.backends.autodiff import graph
from rnnkit.backends.autodiff.step_program import Arguments, StepProgram
from rnnkit.backends.interface import Operands, Recurrence, StepMasks
from rnnkit.backends.pallas import elementwise, guard
from rnnkit.backends.pallas.tiling import UNITS, Tiling

Ref: TypeAlias = Any
"""A reference to memory inside a kernel. Pallas has no public type that covers them all."""
Buffer: TypeAlias = Any
"""An array or its type outside a kernel, and a `Ref` to that array inside."""
Tree = TypeVar("Tree")

LAYOUT = plgpu.Layout.WGMMA
SWIZZLED = plgpu.TilingTransform((8, UNITS)), plgpu.SwizzleTransform(128)
"""The arrangement that `wgmma` needs for 16-bit operands in shared memory."""

_ALONG_UNITS = plgpu.Layout.WGMMA_TRANSPOSED
"""In this layout a thread holds neighbouring units, which are also neighbours in the layer's arrays."""


class Constants(NamedTuple):
    """What every step reads besides the matrix, as buffers, as tiles or as a program's values."""

    bias: PyTree
    """None, or a tuple by gate. In a buffer the gates are joined."""
    vectors: PyTree
    reset_to: PyTree

    @classmethod
    def of(cls, given: Operands | Arguments) -> "Constants":
        return cls(given.bias, given.vectors, given.reset_to)


@dataclasses.dataclass(frozen=True)
class KernelSpec:
    """All that is static about one kernel."""

    recurrence: Recurrence
    program: StepProgram
    tiling: Tiling
    steps: int
    batch: int
    backward: bool
    mask_bits: StepMasks
    """The kernels get all masks as one integer for each step and row. This holds the bit of each."""

    @functools.cached_property
    def residuals(self) -> list[graph.Value]:
        """The values that the forward kernel stores and the backward kernel loads. Inference has none."""
        return self.program.residuals((self.program.d_arguments, self.program.dots[0].d_products))

    @property
    def operand(self) -> np.dtype:
        """The type that the tensor cores get. float32 is scaled into float16."""
        asked = self.recurrence.matmul.operand
        return np.dtype(np.float16) if asked == np.float32 else asked

    def sequence(self, parts: int, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        """The type of an array with the axes of the layer's own, and `parts` times its width."""
        axes = (self.batch, self.steps) if self.recurrence.time_axis else (self.steps, self.batch)
        return jax.ShapeDtypeStruct((*axes, parts * self.tiling.features), dtype)

    def per_row(self, parts: int = 1) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.batch, parts * self.tiling.features), np.float32)


class Block:
    """Reads and writes the part of each global array that belongs to this block."""

    def __init__(self, spec: KernelSpec) -> None:
        self.spec, self.tiling, self.shape = spec, spec.tiling, (UNITS, spec.tiling.rows)
        self.cluster = lax.axis_index("cluster")
        self.index = lax.axis_index("block") if self.tiling.blocks > 1 else jnp.int32(0)
        self._rows = pl.ds(self.cluster * self.tiling.rows, self.tiling.rows)

    def peer(self, distance: int | Array) -> Array:
        """The block that comes `distance` after this one, in a ring."""
        return lax.rem(self.index + distance, np.int32(self.tiling.blocks))

    def units(self, part: int = 0) -> slice | pl.Slice:
        return pl.ds(part * self.tiling.features + self.index * UNITS, UNITS)

    def time(self, step: Array) -> Array:
        """The index in time of a step. The loops load one step ahead, so the last index is repeated."""
        last = np.int32(self.spec.steps - 1)
        step = lax.min(step, last)
        return last - step if self.spec.recurrence.reverse != self.spec.backward else step

    def walker(self, constants: Constants, packed_masks: PyTree[Array]) -> graph.Walker:
        """A walker over tiles for one step, which knows the constants and the step's masks."""
        program = self.spec.program
        masks = jax.tree.map(lambda bit: (self.broadcast(packed_masks, 1) & bit) != 0, self.spec.mask_bits)
        walker = elementwise.walker(self.shape, self.tiling.tuning.approximate_tanh)
        return walker.give((Constants.of(program.arguments), program.masks), (constants, masks))

    def load(self, ref: Ref, time: Array | None = None, part: int = 0) -> Array:
        """Starts to load a tile of a `sequence` or a `per_row` array. `to_wgmma_layout` waits for it."""
        return read(self._window(ref, time, part), _ALONG_UNITS)

    def store(self, tile: Array, ref: Ref, time: Array | None = None, part: int = 0) -> None:
        write(self._window(ref, time, part), plgpu.layout_cast(tile.astype(ref.dtype), _ALONG_UNITS))

    def store_operand(self, tile: Array, ref: Ref) -> None:
        """Writes a `[rows, UNITS]` buffer for `ResidentWeights.multiply`."""
        ref.transpose((1, 0))[...] = tile.astype(ref.dtype)

    def residual(self, ref: Ref, time: Array, index: int) -> Ref:
        """Only the kernels read the residuals, so they are stored as whole tiles."""
        return ref.at[self.cluster, self.index, time, index]

    def load_rows(self, ref: Ref) -> Array:
        """Starts to load a number for each row."""
        return read(ref.at[self._rows], LAYOUT.reduce(0))

    def load_masks(self, ref: Ref, time: Array) -> Array | None:
        return None if ref is None else self.load_rows(ref.at[time])

    def broadcast(self, vector: Array, axis: int) -> Array:
        """The tile that has this vector along `axis`."""
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, self.shape, (axis,)), LAYOUT)

    def load_constants(self, refs: Constants) -> Constants:
        def load_vector(ref: Ref, part: int = 0) -> Array:
            return self.broadcast(read(ref.at[self.units(part)], LAYOUT.reduce(1)), 0)

        gates = range(self.tiling.gates)
        bias = None if refs.bias is None else tuple(load_vector(refs.bias, gate) for gate in gates)
        vectors = jax.tree.map(load_vector, refs.vectors)
        return Constants(bias, vectors, to_wgmma_layout(jax.tree.map(self.load, refs.reset_to)))

    def accumulate(self, count: int, function: Callable[..., Tree]) -> Tree:
        """Calls `function` with that many accumulators, which start at zero."""
        return pl.run_scoped(function, *[plgpu.ACC(self.shape, np.dtype(np.float32))] * count)

    def _window(self, ref: Ref, time: Array | None, part: int) -> Ref:
        index: list[object] = [self._rows, self.units(part)]
        if time is not None:
            index.insert(self.spec.recurrence.time_axis, time)
        return ref.at[tuple(index)].transpose((1, 0))


def to_wgmma_layout(tiles: Tree) -> Tree:
    """Brings tiles into the layout in which the gates are computed."""
    return jax.tree.map(lambda tile: plgpu.layout_cast(tile, LAYOUT), tiles)


def read(ref: Ref, layout: Any = LAYOUT) -> Array:
    """Starts a load. The thread waits only where the value is used."""
    load: Any = plgpu.load  # Its signature differs in the JAX that mypy sees.
    return load(ref, layout=layout, optimized=False)


def write(ref: Ref, tile: Array) -> None:
    """Stores to global memory. Newer JAX refuses a plain store that fills half of each 32-byte sector."""
    if store := getattr(plgpu, "store", None):
        store(ref, tile, optimized=False)
    else:
        ref[...] = tile


def opaque_constant(number: int) -> Array:
    """Hides a constant from the compiler, which would fill registers by hoisting its uses out of the loop."""
    return lax.optimization_barrier(jnp.int32(number))


class ResidentWeights:
    """The weights between this block's gates and every block's units, on the chip for the whole pass."""

    def __init__(self, block: Block, ref: Ref, shared: Ref, barrier: Ref) -> None:
        """`ref` has its summed axis last: forward it is the transpose of the recurrent kernel."""
        tiling, backward = block.tiling, block.spec.backward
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

    def multiply(self, total: Ref, distance: int, gate: int, operand: Ref) -> None:
        """Starts to add to `total` the product of one weight tile and a buffer from `store_operand`."""
        number = distance * self._gates + gate
        if number in self._in_registers:
            tile = self._in_registers[number]
        else:
            tile = self._shared.at[opaque_constant(number)]
        plgpu.wgmma(total, tile, operand.transpose((1, 0)))


def launch(
    spec: KernelSpec,
    body: Callable[..., None],
    matrix: Array,
    inputs: PyTree[Array],
    outputs: Tree,
    scratch: list[Any],
) -> Tree:
    """Runs `body(block, weights, inputs, outputs, *scratch)` on every block, with references for arrays."""
    tiling = spec.tiling
    arrays, input_tree = jax.tree.flatten(inputs)
    types, output_tree = jax.tree.flatten(outputs)
    shared_tiles = tiling.gates * tiling.blocks - tiling.register_tiles(spec.backward)

    def kernel(matrix_ref: Ref, *refs: Ref) -> None:
        input_refs, output_refs = refs[: len(arrays)], refs[len(arrays) : len(arrays) + len(types)]
        shared, barrier, *others = refs[len(arrays) + len(types) :]
        block = Block(spec)
        weights = ResidentWeights(block, matrix_ref, shared, barrier)
        body(
            block,
            weights,
            jax.tree.unflatten(input_tree, input_refs),
            jax.tree.unflatten(output_tree, output_refs),
            *others,
        )

    clustered = tiling.blocks > 1
    call = plgpu.kernel(
        kernel,
        out_type=types,
        scratch_types=[
            plgpu.SMEM((shared_tiles, UNITS, UNITS), spec.operand, transforms=SWIZZLED),
            plgpu.Barrier(num_arrivals=shared_tiles),
            *scratch,
        ],
        grid=(spec.batch // tiling.rows,),
        grid_names=("cluster",),
        cluster=(tiling.blocks,) if clustered else (),
        cluster_names=("block",) if clustered else (),
        kernel_name=f"rnnkit_{'backward' if spec.backward else 'forward'}",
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
