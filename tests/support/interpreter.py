"""Runs the kernels in Pallas's interpreter, which has no remote shared memory. `Remote` alone is swapped.

The stand-in keeps the hardware's rules for a barrier: a phase ends when it has had its one arrival and
exactly the bytes announced, and a wait sees only a parity. Each block is a thread, so they do run ahead of
each other.
"""

import collections
import contextlib
import dataclasses
import functools
import threading
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from rnnkit.backends.pallas import remote

PATIENCE = 120
"""Seconds after which a wait counts as a deadlock."""


@dataclasses.dataclass
class Slot:
    phase: int = 0
    arrived: bool = False
    bytes_due: int = 0
    being_read: bool = False
    tiles: dict = dataclasses.field(default_factory=dict)


class Cluster:
    """The state of all blocks. Methods run on the host, under the lock."""

    def __init__(self):
        self.changed, self.slots, self.barriers_passed = threading.Condition(), {}, collections.Counter()

    def until(self, condition):
        assert self.changed.wait_for(condition, PATIENCE), "deadlock"

    def init_barriers(self, block):
        assert block not in self.slots, "a block left without waiting for its peers"
        self.slots[block], self.barriers_passed[block] = collections.defaultdict(Slot), 0

    def cluster_barrier(self, block, blocks):
        self.barriers_passed[block] += 1
        count = self.barriers_passed[block]
        self.changed.notify_all()
        if count == 1:
            self.until(
                lambda: len(self.slots) == blocks and all(self.barriers_passed[b] for b in range(blocks))
            )
        else:
            left = self.slots.pop(block)
            assert not any(slot.arrived or slot.bytes_due for slot in left.values()), "left with bytes due"
            self.until(lambda: not self.slots)

    def count(self, slot, change):
        slot.bytes_due += change
        if slot.arrived and slot.bytes_due == 0:
            slot.phase, slot.arrived = slot.phase + 1, False

    def expect(self, block, index, size):
        slot = self.slots[block][index]
        assert not slot.arrived, "two arrivals in one phase"
        slot.arrived = True
        self.count(slot, size)

    def send(self, block, index, peer, position, tile):
        for own in self.slots[block].values():
            own.being_read = False  # What a block sends depends on all that it has received.
        slot = self.slots[peer][index]
        assert not slot.being_read, "overwrote a slot that its block may still read"
        assert position not in slot.tiles, "two tiles for one position"
        slot.tiles[position] = tile
        self.count(slot, -tile.nbytes)

    def wait(self, block, index, parity):
        slot = self.slots[block][index]
        self.until(lambda: slot.phase % 2 != parity)
        tiles, slot.tiles, slot.being_read = slot.tiles, {}, True
        return [np.array(sorted(tiles), np.int32), np.stack([tiles[position] for position in sorted(tiles)])]


@dataclasses.dataclass
class StandIn:
    cluster: Cluster
    buffer: Any
    barriers: Any

    def call(self, method, *args, results=()):
        def on_host(_, *args):
            with self.cluster.changed:
                values = method(*(np.array(a) if np.ndim(a) else int(a) for a in args))
                self.cluster.changed.notify_all()
            return [np.int32(0), *(values or ())]

        # Reading and writing a cell of shared memory keeps the call in order with the kernel's other steps.
        types = [jax.ShapeDtypeStruct((), np.int32), *results]
        cell, *values = jax.pure_callback(on_host, types, self.barriers[0, 0], lax.axis_index("block"), *args)
        self.barriers[0, 0] = cell
        return values

    def init_barriers(self):
        self.call(self.cluster.init_barriers)

    def cluster_barrier(self):
        self.call(self.cluster.cluster_barrier, jnp.int32(lax.axis_size("block")))

    def expect(self, slot, size):
        self.call(self.cluster.expect, slot, jnp.int32(size))

    def broadcast(self, slot, peers):
        for position, peer in enumerate(peers, 1):
            self.store(slot, self.buffer[slot, 0], peer, position)

    def store(self, slot, tile, peer, position):
        self.call(self.cluster.send, slot, peer, jnp.int32(position), tile)

    def wait(self, slot, parity):
        peers = lax.axis_size("block") - 1
        types = [
            jax.ShapeDtypeStruct((peers,), np.int32),
            jax.ShapeDtypeStruct((peers, *self.buffer.shape[2:]), self.buffer.dtype),
        ]
        positions, tiles = self.call(self.cluster.wait, slot, parity, results=types)
        for index in range(peers):
            self.buffer[slot, positions[index]] = tiles[index]


@contextlib.contextmanager
def interpreted():
    """Memory starts as NaN, and a read out of bounds is an error."""
    with (
        plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams()),
        mock.patch.object(remote, "Remote", functools.partial(StandIn, Cluster())),
    ):
        yield
