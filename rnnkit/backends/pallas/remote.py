"""The hardware's writes into the shared memory of another block of the cluster, and the barriers they signal.

Pallas's own `async_store_smem` arrives on the remote barrier, which costs a GPU-wide fence for each peer.
Here a block tells its own barrier how many bytes to expect, and the hardware subtracts each write from
that count as it lands.

Pallas's interpreter cannot run this file, so it holds only instructions. The protocol is in `exchange`.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, nvvm

from rnnkit.backends.pallas.block import LAYOUT, SWIZZLED, Ref
from rnnkit.backends.pallas.tiling import SLOTS

BARRIERS = plgpu.SMEM((SLOTS, 2), np.int32)
"""Room for a 64-bit barrier for each slot. `inline_mgpu` takes no `plgpu.Barrier`."""

_PLAIN, _SCALAR = plgpu.RefType(), plgpu.Layout.WG_SPLAT(())
_WARPS, _LANES = 4, 32


@dataclasses.dataclass(frozen=True)
class Remote:
    buffer: Ref
    """`[slot, position, ...]` in shared memory, at the same address in every block."""
    barriers: Ref

    def init_barriers(self) -> None:
        """No peer may write to this block between this call and the next `cluster_barrier`."""

        @plgpu.inline_mgpu(arg_types=(_PLAIN,))
        def initialize(_: object, memory: ir.Value) -> None:
            nvvm.mbarrier_init(_barrier(memory).get_ptr(), _integer(1), predicate=_is_thread(0))
            nvvm.fence_mbarrier_init()

        for slot in range(SLOTS):
            initialize(self.barriers.at[slot])

    def cluster_barrier(self) -> None:
        """Waits for every thread of the cluster."""

        @plgpu.inline_mgpu()
        def arrive_and_wait(_: object) -> None:
            nvvm.cluster_arrive()
            nvvm.cluster_wait()

        arrive_and_wait()

    def expect(self, slot: Array, size: int) -> None:
        """The slot's current phase ends once `size` bytes have landed, whether before this call or after."""

        @plgpu.inline_mgpu(arg_types=(_PLAIN,))
        def arrive(_: object, memory: ir.Value) -> None:
            _barrier(memory).arrive_expect_tx(size, predicate=_is_thread(0))

        arrive(self.barriers.at[slot])

    def wait(self, slot: Array, parity: Array) -> None:
        """Waits for the end of the slot's phase of this parity."""

        @plgpu.inline_mgpu(arg_types=(_PLAIN, _SCALAR))
        def wait_for_phase(_: object, memory: ir.Value, parity: Any) -> None:
            _barrier(memory).wait_parity(
                arith.trunci(ir.IntegerType.get_signless(1), parity.registers.item())
            )

        wait_for_phase(self.barriers.at[slot], parity)

    def broadcast(self, slot: Array, peers: Sequence[Array]) -> None:
        """Copies the committed, swizzled tile at position 0 to position 1 of the first peer, 2 of the next...

        `wgmma` may read such a copy after `wait` with no fence.
        """
        size = math.prod(self.buffer.shape[2:]) * self.buffer.dtype.itemsize

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(SWIZZLED), _PLAIN, [_SCALAR] * len(peers)))
        def bulk_copy(_: object, tile: Any, memory: ir.Value, peers: Any) -> None:
            # One thread sends to each peer. A warp issues its copies one by one, so the warps take turns.
            peer, position = _integer(0), _integer(0)
            for turn, candidate in enumerate(peers):
                mine = _is_thread(turn % _WARPS * _LANES + turn // _WARPS)
                peer = arith.select(mine, candidate.registers.item(), peer)
                position = arith.select(mine, _integer(turn + 1), position)
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.ne, position, _integer(0))):
                source, barrier = mgpu.utils.memref_ptr(tile), mgpu.utils.memref_ptr(memory)
                offset = arith.muli(position, _integer(size))
                target = mgpu.utils.getelementptr(source, [offset], ir.IntegerType.get_signless(8))
                target, remote_barrier = (
                    mgpu.utils.get_cluster_ptr(pointer, peer, generic=False) for pointer in (target, barrier)
                )
                # The barrier is the peer's, as PTX requires, but the operation wants a local pointer's type.
                retyped = llvm.inttoptr(barrier.type, llvm.ptrtoint(offset.type, remote_barrier))
                nvvm.cp_async_bulk_shared_cluster_shared_cta(target, source, retyped, _integer(size))

        bulk_copy(self.buffer.at[slot, 0], self.barriers.at[slot], list(peers))

    def store(self, slot: Array, tile: Array, peer: Array, position: int) -> None:
        """Sends a tile straight from registers, for ordinary loads to read after `wait`."""

        @plgpu.inline_mgpu(arg_types=(LAYOUT, _PLAIN, _PLAIN, _SCALAR))
        def store_async(_: object, tile: Any, target: Any, memory: ir.Value, peer: Any) -> None:
            tile.store_tiled_async(
                mgpu.memref_reshape(target, (1, 1, *tile.shape)),
                _barrier(memory),
                cluster_dim=gpu.Dimension.x,
                cluster_idx=arith.index_cast(ir.IndexType.get(), peer.registers.item()),
                swizzle=16,  # Mosaic's name for none.
                optimized=False,
            )

        store_async(tile, self.buffer.at[slot, position], self.barriers.at[slot], peer)


def _barrier(memory: ir.Value) -> mgpu.BarrierRef:
    no_phases: Any = None  # The caller knows the parity, so Mosaic need not track it.
    return mgpu.BarrierRef(mgpu.utils.memref_ptr(memory), _integer(0), no_phases, 1)


def _integer(value: int) -> ir.Value:
    return mgpu.c(value, ir.IntegerType.get_signless(32))


def _is_thread(index: int) -> ir.Value:
    return arith.cmpi(arith.CmpIPredicate.eq, mgpu.thread_idx(), _integer(index))
