"""The choices in which the two passes differ from one kind of device to another."""

from typing import NamedTuple


class Tuning(NamedTuple):
    fewest_rows: int
    """A window of `steps` gives matmuls of `steps * batch size` rows."""
    most_rows: int
    unroll: int
    """Steps in one iteration of the compiled loop."""
    arranges_weights: bool
    """Whether to copy weights into the forms that XLA's CPU kernels prefer."""


# With fewer rows, adding up the weight gradients costs a fair part of computing them. With more, matmuls
# get no faster and the buffers leave the cache.
CPU = Tuning(fewest_rows=128, most_rows=1024, unroll=1, arranges_weights=True)

# A step costs what its kernel launches cost, and unrolled steps share their writes to the tape and the
# loop's bookkeeping. Windows serve only to bound memory.
GPU = Tuning(fewest_rows=16384, most_rows=65536, unroll=8, arranges_weights=False)
