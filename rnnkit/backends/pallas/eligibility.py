"""What the kernels cannot run, and why. A bad launch would end the process, so all of it is caught here."""

import jax
import numpy as np

from rnnkit.backends.interface import Recurrence
from rnnkit.backends.machine import Machine
from rnnkit.backends.pallas.tiling import MOST_BLOCKS, UNITS
from rnnkit.cells import GRUCell, LSTMCell
from rnnkit.core.validation import Shape

OLDEST_JAX = 0, 11, 2
HOPPER = 9, 0


def refusal(recurrence: Recurrence, shape: Shape, machine: Machine) -> str | None:
    """Why the kernels cannot run this call, or None. A host with no GPU may still lower them for one."""
    cell, matmul = recurrence.cell, recurrence.matmul
    if type(cell) not in (LSTMCell, GRUCell):
        return f"there are kernels only for LSTMCell and GRUCell, and this cell is a {type(cell).__name__}"
    if not getattr(cell, "reset_after", True):
        return "the kernels multiply once a step, and a GRU with reset_after=False does so twice"
    if options := recurrence.options("forget_bias", "resets"):
        return f"the kernels have no {' and no '.join(options)}"
    if cell.features > MOST_BLOCKS * UNITS:
        return f"the chip holds weights for {MOST_BLOCKS * UNITS} features, and this cell has {cell.features}"
    if matmul.accumulator != np.float32 or matmul.operand.name not in ("float32", "bfloat16", "float16"):
        got = f"{matmul.operand} operands and {matmul.accumulator} state"
        return f"it takes float32, bfloat16 or float16 with float32 state, and this call has {got}"
    precision, highest = matmul.asked_precision(), matmul.asks_for_highest()
    if highest is None or (highest and matmul.operand == np.float32):
        return f"the kernels multiply with at most TF32's ten bits, and have no precision {precision!r}"
    if not all(isinstance(size, int) for size in shape):
        return f"the kernels need known sizes, and the input has the symbolic shape {shape}"
    if jax.__version_info__ < OLDEST_JAX:
        return f"it needs JAX {'.'.join(map(str, OLDEST_JAX))} or later, and this is JAX {jax.__version__}"
    if machine.compute_capability not in (None, HOPPER):
        found = machine.compute_capability or "one that could not be read"
        return f"it needs Hopper's compute capability {HOPPER}, and this GPU has {found}"
    return None
