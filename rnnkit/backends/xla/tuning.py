"""The choices in which the two passes differ from one kind of device, or size of input, to another."""

import math
from typing import NamedTuple

from jax import Array

from rnnkit.backends.interface import Recurrence

_WINDOWS = 16  # With this many, a window's buffers are small beside the residuals.
_FEWEST_WINDOWS = 4


class Tuning(NamedTuple):
    fewest_rows: int
    """A window of `steps` gives matmuls of `steps * batch size` rows."""
    most_rows: int
    unroll: int
    """Steps in one iteration of the compiled loop."""
    arranges_weights: bool
    """Whether to copy weights into the forms that XLA's CPU kernels prefer."""

    def window_length(self, recurrence: Recurrence, xs: Array) -> int:
        """Enough steps for efficient matmuls, and few enough for small buffers."""
        steps, rows = xs.shape[recurrence.time_axis], math.prod((*xs.shape[:-1], *recurrence.spatial_shape))
        if not isinstance(rows, int):  # A symbolic batch size, under jax.export.
            return steps
        # Several windows need a second copy of the weight gradients, which few or short ones do not pay for.
        wanted = max(self.fewest_rows, recurrence.cell.features, min(rows / _WINDOWS, self.most_rows))
        count = min(steps, round(rows / wanted))
        if count < _FEWEST_WINDOWS:
            return steps
        # A rest adds a second loop to the program, so look for an even cut nearby.
        near = range(max(_FEWEST_WINDOWS, math.ceil(0.6 * count)), math.ceil(1.5 * count))
        count = min((n for n in near if steps % n == 0), key=lambda n: abs(n - count), default=count)
        return math.ceil(steps / count)


# With fewer rows, adding up the weight gradients costs a fair part of computing them. With more, matmuls
# get no faster and the buffers leave the cache.
CPU = Tuning(fewest_rows=128, most_rows=1024, unroll=1, arranges_weights=True)

# A step costs what its kernel launches cost, and unrolled steps share their writes of residuals and the
# loop's bookkeeping. Windows serve only to bound memory.
GPU = Tuning(fewest_rows=16384, most_rows=65536, unroll=8, arranges_weights=False)
