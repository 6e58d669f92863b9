"""How a call is cut into tasks, blocks of rows and windows of time: one function of its sizes and the pool.

No choice here changes an output's bits. Those of the weight gradients follow the groups and the windows.
"""

import math
from typing import Generic, NamedTuple, TypeVar

N = TypeVar("N")

TILE_ROWS = 6
"""The most rows that the matmul multiplies at once."""

NARROW_ROWS = 3
"""The most rows that it multiplies by a 16-bit matrix in place."""

WORTH_A_HELPER = 100_000
"""The multiply-adds that repay handing them to a thread that is already waiting."""

_WORTH_A_THREAD = 150_000  # The multiply-adds that the caller could do while it wakes one thread.
_IN_CACHE = 2**17  # Floats. Recurrent matrices up to this size stay in a core's own cache.
_BLOCK_ROWS, _WIDE_BLOCK_ROWS = 24, 96  # Larger matrices need more rows to repay reading them.
_FORWARD_ENTRIES, _BACKWARD_ENTRIES = 96, 192  # Steps times rows in a window.
_GROUP_ENTRIES = 32  # With fewer, adding up the weight gradients of a group takes much of its time.
_SHORTEST_INTERVAL = 8


class Sizes(NamedTuple):
    members: int
    """Independent layers that run in one call, as under `vmap` over parameters."""
    steps: int
    rows: int
    in_features: int
    """The rows of the input kernel, or 0 without one."""
    units: int
    """The numbers that a step's elementwise work takes in, besides the state."""
    windowed: int
    """The elements of the matrices that multiply a whole window at once, such as the input kernel."""
    recurrent: int
    """The elements of the matrices that multiply at each step."""


class Plan(NamedTuple, Generic[N]):
    """What a kernel reads when it runs: integers here, and `builder.Int`s while its code is written."""

    workers: N
    packs: N
    """The tasks up to this number pack the matrices."""
    runs: N
    """Then each task up to this number runs one group of one member's rows through all steps."""
    tasks: N
    """The rest add up the groups' weight gradients."""
    parts: N
    """The tasks for each member in the first and last phase."""
    packs_kernel: N
    packs_matrices: N
    """Whether the windows' matrices, and whether the step's, are packed or read where they are."""
    packs_in_turn: N
    """Whether each member packs its own matrices when it starts, into its worker's copy."""
    groups: N
    """Row r belongs to group r % groups, which balances a batch that is sorted by length."""
    block_rows: N
    """A group runs this many rows at a time."""
    window: N
    """The steps whose inputs are projected at once, or whose weight gradients are formed at once."""
    steps: N
    rows: N
    in_features: N
    in_pitch: N
    """Bytes from one row of a window's inputs to the next."""
    row_stride: N
    time_stride: N
    """With `row_stride`: where a step of a row lies in the inputs and outputs."""
    reverse: N


def interval(sizes: Sizes, cores: int) -> int:
    """The window of training. To save memory it covers a quarter of the steps, where that is cheap.

    Each window reads and writes all weight gradients, so large matrices need long ones.
    """
    _, groups, block_rows = _split(sizes, cores, backward=True)
    fewest = max(_BACKWARD_ENTRIES // 4, sizes.recurrent // 2**13)
    entries = min(_BACKWARD_ENTRIES, max(fewest, sizes.steps * sizes.rows // groups // 4))
    return min(sizes.steps, max(_SHORTEST_INTERVAL, entries // block_rows))


def make(
    sizes: Sizes,
    cores: int,
    *,
    interval: int,
    backward: bool,
    growth: float | None,
    time_major: bool,
    reverse: bool,
) -> Plan[int]:
    """In a 16-bit layer, `growth` is the size of a packed matrix over that of the stored one."""
    members, steps, rows, in_features, *_ = sizes
    workers, groups, block_rows = _split(sizes, cores, backward)
    parts = math.ceil(workers / members)
    packs_kernel, packs_matrices = _packing(sizes, interval * block_rows if backward else None)
    if growth is not None and steps > 2:  # Read in place, each number would be converted at every step.
        packs_matrices = block_rows > NARROW_ROWS or growth < 1 or (growth == 1 and packs_matrices)
    packs = members * parts * (packs_kernel or packs_matrices)
    runs = packs + members * groups
    return Plan(
        workers=workers,
        packs=packs,
        runs=runs,
        tasks=runs + (members * parts if backward and groups > 1 else 0),
        parts=parts,
        packs_kernel=int(packs_kernel),
        packs_matrices=int(packs_matrices),
        packs_in_turn=int(members > workers),
        groups=groups,
        block_rows=block_rows,
        window=interval or min(steps, math.ceil(_FORWARD_ENTRIES / block_rows)),
        steps=steps,
        rows=rows,
        in_features=in_features,
        in_pitch=64 * (math.ceil(in_features / 16) | 1),  # An odd number of cache lines.
        row_stride=1 if time_major else steps,
        time_stride=rows if time_major else 1,
        reverse=int(reverse),
    )


def _packing(sizes: Sizes, backward_entries: int | None) -> tuple[bool, bool]:
    """Whether the windows' matrices, and whether the step's, are used often enough to repay a copy.

    A large copy costs more for each element, because its pages are new and it crowds the original out of the
    shared cache. With a few rows, reading the matrix bounds a product, and a copy gains little.
    """
    steps, rows, millions = sizes.steps, sizes.rows, sizes.recurrent / 2**20
    if backward_entries is None:
        total = (sizes.recurrent + sizes.windowed) / 2**20
        # In place, rows that lie whole pages apart compete for the same few places in a cache.
        is_aliased = sizes.units % 1024 == 0 and rows > TILE_ROWS
        needed, windows = max(32, 12 * total if is_aliased else 20 * total**2), max(3, 8 * total)
        return steps * rows > windows * _FORWARD_ENTRIES, steps * math.ceil(rows / TILE_ROWS) >= needed
    gains = rows > TILE_ROWS or sizes.recurrent <= _IN_CACHE
    return steps * rows > 8 * backward_entries, gains and steps > max(1, 4 * millions)


def _split(sizes: Sizes, cores: int, backward: bool) -> tuple[int, int, int]:
    """The workers, the groups of each member, and the rows of a block."""
    # A gate's activation takes about as long as 32 multiply-adds, and a lone row as long as three.
    per_row = sizes.recurrent + sizes.windowed + 32 * sizes.units
    work = sizes.members * sizes.steps * max(sizes.rows, 3) * per_row * (2 if backward else 1)
    workers = max(1, min(cores, math.isqrt(work // _WORTH_A_THREAD)))
    # Each group reads all matrices at every step, and a larger one needs more rows to repay that. Workers
    # without a group help with the columns of each matmul. They read only their part, but meet at every step.
    fewest_rows = min(_BLOCK_ROWS, max(1, round(sizes.recurrent / _IN_CACHE)))
    groups = max(1, min(math.ceil(workers / sizes.members), sizes.rows // fewest_rows))
    if backward:  # Each group has its own weight gradients, which should be small beside its residuals.
        fewest_entries = max(_GROUP_ENTRIES, (sizes.recurrent + sizes.windowed) // (3 * sizes.units))
        groups = max(1, min(groups, sizes.steps * sizes.rows // fewest_entries))
    rows = math.ceil(sizes.rows / groups)
    # A helper would only wait, unless a step's matmul or the projection of a window is worth sharing.
    in_window = sizes.windowed // 4 if sizes.recurrent else per_row
    largest = max(max(rows, 3) * sizes.recurrent, _FORWARD_ENTRIES * in_window)
    workers = min(workers, sizes.members * groups * max(1, largest // WORTH_A_HELPER))
    most_rows = _WIDE_BLOCK_ROWS if sizes.recurrent > _IN_CACHE else _BLOCK_ROWS
    return workers, groups, math.ceil(rows / math.ceil(rows / most_rows))
