"""The choices in which the two passes differ from one kind of device, or size of input, to another."""

import math
from typing import NamedTuple

from jax import Array

from rnnkit.backends.problem import Recurrence
from rnnkit.backends.windows import Run, runs_of

_WINDOWS = 8  # With this many, a window's buffers are small beside the tape.
_FEWEST_WINDOWS = 4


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


# With fewer rows, adding up the weight gradients costs a fair part of computing them. With more, matmuls
# get no faster and the buffers leave the cache.
CPU = Tuning(fewest_rows=128, most_rows=1024, unroll=1, arranges_weights=True, skips_padding=True)

# A step costs what its kernel launches cost, and unrolled steps share their writes to the tape and the
# loop's bookkeeping. Windows serve only to bound memory.
GPU = Tuning(fewest_rows=16384, most_rows=65536, unroll=8, arranges_weights=False, skips_padding=False)


def cut(recurrence: Recurrence, tuning: Tuning, xs: Array, reverse: bool) -> list[Run]:
    """Windows that cover `xs`: long enough for efficient matmuls, short enough for small buffers."""
    steps, rows = xs.shape[recurrence.time_axis], math.prod(xs.shape[:-1])
    if not isinstance(rows, int):  # A symbolic batch size, under jax.export.
        return [Run(0, 1, steps)]
    # Several windows need a second copy of the weight gradients, which few or short ones do not pay for.
    fewest = max(tuning.fewest_rows, recurrence.cell.features)
    count = min(steps, round(rows / max(fewest, min(rows / _WINDOWS, tuning.most_rows))))
    if count < _FEWEST_WINDOWS:
        return [Run(0, 1, steps)]
    # A rest compiles the loops a second time, so look for an even cut nearby.
    for near in sorted(
        range(max(_FEWEST_WINDOWS, math.ceil(0.6 * count)), math.ceil(1.5 * count)),
        key=lambda n: abs(n - count),
    ):
        if steps % near == 0:
            return [Run(0, near, steps // near)]
    return runs_of(math.ceil(steps / count), steps, reverse)
