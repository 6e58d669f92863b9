"""What the blocks of a cluster send each other at every step, and why nothing is overwritten too early.

Step k uses slot k % 2. A block sends for step k only after all of its warps have received step k - 1 from
every peer, and each peer sent that only after all of its warps were done with step k - 2. So the slot is
free, its barrier is in the right phase, and no acknowledgement is needed. For this to hold, a kernel
must pass a barrier of the whole block, such as `commit_smem`, between `wait` and the next step's sending.
"""

import math

import numpy as np
from jax import Array, lax

from rnnkit.backends.pallas import remote
from rnnkit.backends.pallas.block import Block, Ref, opaque_constant, read
from rnnkit.backends.pallas.tiling import SLOTS


def slot_of(step: Array) -> Array:
    return step & (SLOTS - 1)


class Exchange:
    """Tiles travel through `buffer[slot, position]`. A cluster of one block sends nothing."""

    def __init__(self, block: Block, buffer: Ref, barriers: Ref) -> None:
        self._block, self._buffer = block, buffer
        self._distances = range(1, block.tiling.blocks)
        if self._distances:
            self._remote = remote.Remote(buffer, barriers)
            self._remote.init_barriers()
            self._remote.cluster_barrier()

    def expect(self, step: Array) -> None:
        """Announces that one tile will come from each peer. Each step must call this once."""
        if self._distances:
            size = math.prod(self._buffer.shape[2:]) * self._buffer.dtype.itemsize
            self._remote.expect(slot_of(step), len(self._distances) * size)

    def wait(self, step: Array) -> None:
        if self._distances:
            self._remote.wait(slot_of(step), lax.div(step, np.int32(SLOTS)) & 1)

    def all_gather(self, step: Array) -> None:
        """Sends position 0 to all, so that position d of each block holds that of the block d after it."""
        if self._distances:
            self._remote.broadcast(
                slot_of(step), [self._block.peer(distance) for distance in self._distances[::-1]]
            )

    def send_partial_sum(self, step: Array, distance: int, tile: Array) -> None:
        """Sends this block's part of the sum that the block `distance` after it forms."""
        peer = self._block.peer(opaque_constant(distance))
        self._remote.store(slot_of(step), tile, peer, distance - 1)

    def reduce(self, step: Array, own_sum: Array) -> Array:
        """Adds up all blocks' partial sums, always in the same order. Call `wait` first."""
        received = (self._buffer.at[slot_of(step), distance - 1] for distance in self._distances)
        return sum(map(read, received), own_sum)

    def close(self) -> None:
        """Keeps the block's memory alive until the copies that read it are done. Call `wait` first."""
        if self._distances:
            self._remote.cluster_barrier()
