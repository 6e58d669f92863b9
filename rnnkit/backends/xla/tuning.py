"""The choices in which the two passes differ from one kind of device, or size of input, to another."""

import math
from typing import NamedTuple

from jax import Array

from rnnkit.backends.problem import Recurrence
from rnnkit.backends.xla.pipeline import Cut

_WINDOWS = 16  # With this many, a window's buffers are small beside the tape.
_FEWEST_WINDOWS = 4
_UNTAPED_ELEMENTS = 2**17  # In the projection of a window.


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
    return Cut(steps, steps if count < _FEWEST_WINDOWS else math.ceil(steps / count), recurrence.reverse)
