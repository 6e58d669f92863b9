"""The choices in which the two passes differ from one kind of device, or size of input, to another."""

import math
from typing import NamedTuple

from jax import Array

from rnnkit.backends.interface import Operands, Recurrence
from rnnkit.backends.xla.cut import Cut

_WINDOWS = 16  # With this many, a window's buffers are small beside the tape.
_FEWEST_WINDOWS = 4
_FEWEST_OVERLAPPED = 6  # With fewer, a second set of buffers would add too much to the tape.
_UNTAPED_ELEMENTS = 2**17  # In the projection of a window.
_WORTH_A_THREAD = 8e6  # Multiplications. Fewer take about as long as waking the thread.
_BUSY_STEP = 1e7  # With more, a step's own matmul keeps the other thread busy.


class Tuning(NamedTuple):
    fewest_rows: int
    """A window of `steps` gives matmuls of `steps * batch size` rows."""
    most_rows: int
    unroll: int
    """Steps in one iteration of the compiled loop."""
    arranges_weights: bool
    """Whether to copy weights into the forms that XLA's CPU kernels prefer."""
    skips_padding: bool
    """Whether to branch around windows of padding. A GPU would wait for the host at each branch."""
    overlaps: bool
    """Whether a window's matmuls may run beside another's steps."""


# With fewer rows, adding up the weight gradients costs a fair part of computing them. With more, matmuls
# get no faster and the buffers leave the cache.
CPU = Tuning(
    fewest_rows=128, most_rows=1024, unroll=1, arranges_weights=True, skips_padding=True, overlaps=True
)

# A step costs what its kernel launches cost, and unrolled steps share their writes to the tape and the
# loop's bookkeeping. Windows serve only to bound memory.
GPU = Tuning(
    fewest_rows=16384, most_rows=65536, unroll=8, arranges_weights=False, skips_padding=False, overlaps=False
)


def cut_into_windows(recurrence: Recurrence, tuning: Tuning, xs: Array, *, taped: bool) -> Cut:
    """Windows that cover `xs`: long enough for efficient matmuls, short enough for small buffers."""
    steps, rows = xs.shape[recurrence.time_axis], math.prod(xs.shape[:-1])
    if not isinstance(rows, int):  # A symbolic batch size, under jax.export.
        return Cut(steps, steps, recurrence.reverse)
    # Several windows need a second copy of the weight gradients, which few or short ones do not pay for.
    fewest = max(tuning.fewest_rows, recurrence.cell.features)
    if not taped:  # Then memory is no concern, and short windows of a narrow cell would be all overhead.
        fewest = max(fewest, _UNTAPED_ELEMENTS // (recurrence.cell.gates * recurrence.cell.features))
    count = min(steps, round(rows / max(fewest, min(rows / _WINDOWS, tuning.most_rows))))
    if count < _FEWEST_WINDOWS:
        return Cut(steps, steps, recurrence.reverse)
    # A rest adds a second loop to the program, so look for an even cut nearby.
    near = range(max(_FEWEST_WINDOWS, math.ceil(0.6 * count)), math.ceil(1.5 * count))
    count = min((n for n in near if steps % n == 0), key=lambda n: abs(n - count), default=count)
    return Cut(steps, math.ceil(steps / count), recurrence.reverse)


def should_overlap(tuning: Tuning, cut: Cut, operands: Operands, *, backward: bool) -> bool:
    """Whether it pays to run a window's matmuls beside the steps of another."""
    if not tuning.overlaps or cut.count < (_FEWEST_OVERLAPPED if backward else _FEWEST_WINDOWS):
        return False
    (*batch_shape, width), (inputs, gates) = operands.state["h"].shape, operands.kernel.shape
    batch = math.prod(batch_shape)
    in_window = cut.length * batch * gates * (2 * inputs + width if backward else inputs)
    in_step = batch * sum(matrix.size for matrix in operands.matrices.values())
    return in_window >= _WORTH_A_THREAD and in_step <= _BUSY_STEP
