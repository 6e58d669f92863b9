"""How a layer is cut up among the blocks of a Hopper GPU, and what each block has room for."""

import dataclasses
from contextlib import AbstractContextManager

import jax

from rnnkit.core import validation

UNITS = 64
"""The hidden units of one block: the long side of a `wgmma` instruction."""
MOST_BLOCKS = 8
"""The largest cluster that CUDA promises to launch on every Hopper GPU."""
LONGEST_GRID = 65535
"""CUDA's limit on the axes of a launch that hold the clusters, and the lanes of a `vmap`."""
SLOTS = 2
"""Steps alternate between two buffers, so a block may send while a peer still reads the step before."""

_KIB = 1024
_SHARED_BYTES = 224 * _KIB  # Of 227. The rest holds barriers and the scratch space of a reduction.
_WEIGHT_TILE_BYTES = UNITS * UNITS * 2
_MANY_REGISTER_TILES = 8  # This many take half of a thread's 255 registers.
_RESIDENT_BLOCKS = 120  # Of an H100's 132 multiprocessors, about this many can be filled with clusters.


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Choices that only a measurement can settle. `benchmarks.hardware` times them."""

    wide_rows: bool | None = None
    """Whether a cluster takes 16 rows and not 8, where they fit. None: if 8 would overfill the GPU."""
    fill_registers: bool = False
    """Keeps some weights in registers even where all fit shared memory, which `wgmma` reads more slowly."""
    approximate_tanh: bool = False
    """Takes both activations from the hardware's tanh, which is faster and promises only 11 bits."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None or name != "wide_rows":
                validation.check_flag(name, value)


_tuning = jax.make_user_context(default_value=Tuning())


def tuned(**choices: bool) -> AbstractContextManager[None]:
    """A context in which the kernels are traced with these fields of `Tuning`."""
    return _tuning(Tuning(**choices))


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A cluster of `blocks` runs `rows` sequences from start to end. A block owns `UNITS` of every gate."""

    gates: int
    blocks: int
    rows: int
    tuning: Tuning

    @property
    def features(self) -> int:
        return self.blocks * UNITS

    def buffer_bytes(self, backward: bool) -> int:
        """Shared memory for all but the weights."""
        tile = UNITS * self.rows
        if backward:  # The gates' cotangents in 16 bits, and each peer's share of a float32 sum.
            return self.gates * tile * 2 + SLOTS * (self.blocks - 1) * tile * 4
        return SLOTS * self.blocks * tile * 2

    def overflow(self, backward: bool) -> int:
        """How many of a block's `UNITS` by `UNITS` weight tiles do not fit its shared memory."""
        room = (_SHARED_BYTES - self.buffer_bytes(backward)) // _WEIGHT_TILE_BYTES
        return max(0, self.gates * self.blocks - room)

    def register_tiles(self, backward: bool) -> int:
        """How many weight tiles stay in registers, at 16 registers a thread for each."""
        wanted = self.gates if self.tuning.fill_registers and self.rows == 8 and self.blocks > 1 else 0
        return max(wanted, self.overflow(backward))

    def sums_bias(self) -> bool:
        """Whether the backward kernel has registers left for the bias's gradient, which spares XLA a pass."""
        return self.register_tiles(backward=True) < _MANY_REGISTER_TILES


def choose(gates: int, features: int, batch: int) -> Tiling:
    """A step takes as long as one block's work, so the blocks are as many and as small as can run at once."""
    tuning, blocks = _tuning.value, -(-features // UNITS)
    narrow, wide = (Tiling(gates, blocks, rows, tuning) for rows in (8, 16))
    overfull = -(-batch // narrow.rows) * blocks > _RESIDENT_BLOCKS
    wanted = overfull if tuning.wide_rows is None else tuning.wide_rows
    # Twice the rows take twice the registers, which leaves none for weights.
    return wide if wanted and not wide.overflow(backward=True) else narrow
