"""What the blocks of a cluster send each other at every step, and why nothing is overwritten too early.

Step k uses slot k % 2. A block sends for step k only after all of its warps have received step k - 1 from
every peer, and each peer sent that only after all of its warps were done with step k - 2. So the slot is
free, its barrier is in the right phase, and no acknowledgement is needed. Callers keep their half of this
by passing a barrier of the whole block, such as `commit_smem`, between `wait` and the next step's sending.
"""

import math
from typing import Any

import numpy as np
from jax import Array, lax

from rnnkit.backends.pallas import remote
from rnnkit.backends.pallas.block import Block, each_time, read
from rnnkit.backends.pallas.tiling import SLOTS


def slot_of(step: Array) -> Array:
    return step & (SLOTS - 1)


class Exchange:
    """Tiles travel through `buffer[slot, position]`. A cluster of one block sends nothing."""

    def __init__(self, block: Block, buffer: Any, barriers: Any) -> None:
        self._block, self._buffer = block, buffer
        self._distances = range(1, block.tiling.blocks)
        if self._distances:
            self._remote = remote.Remote(buffer, barriers)
            self._remote.open()
            self._remote.meet()

    def expect(self, step: Array) -> None:
        """Once in every step: one tile will come from each peer."""
        if self._distances:
            size = math.prod(self._buffer.shape[2:]) * self._buffer.dtype.itemsize
            self._remote.expect(slot_of(step), len(self._distances) * size)

    def wait(self, step: Array) -> None:
        if self._distances:
            self._remote.wait(slot_of(step), lax.div(step, np.int32(SLOTS)) & 1)

    def share(self, step: Array) -> None:
        """Sends position 0 to all, so that position d of each block holds that of the block d after it."""
        if self._distances:
            self._remote.broadcast(
                slot_of(step), [self._block.peer(distance) for distance in self._distances[::-1]]
            )

    def contribute(self, step: Array, distance: int, term: Array) -> None:
        """Sends a term of the sum that the block `distance` after this one forms."""
        peer = self._block.peer(each_time(distance))
        self._remote.store(slot_of(step), term, peer, distance - 1)

    def total(self, step: Array, own_term: Array) -> Array:
        """After `wait`: the sum of all blocks' terms, always in the same order."""
        terms = (self._buffer.at[slot_of(step), distance - 1] for distance in self._distances)
        return sum(map(read, terms), own_term)

    def close(self) -> None:
        """After the last `wait`. A block's memory must outlive the copies that read it."""
        if self._distances:
            self._remote.meet()
