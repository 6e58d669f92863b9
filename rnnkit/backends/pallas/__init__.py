"""Persistent kernels for Hopper GPUs: one launch runs a whole sequence, with the weights on the chip.

docs/internals/pallas.md describes the design, and the job of each file.
"""

import functools
import math

from jax import Array

from rnnkit.backends import reference
from rnnkit.backends.autodiff.custom_rule import with_backward_pass
from rnnkit.backends.interface import Operands, Recurrence, Refusal, StepMasks
from rnnkit.backends.pallas import padding, tiling
from rnnkit.backends.pallas.eligibility import refusal
from rnnkit.backends.pallas.tiling import Tuning, tuned
from rnnkit.cells import State

__all__ = ["Tuning", "refusal", "run", "tuned"]


def run(recurrence: Recurrence, operands: Operands, masks: StepMasks) -> tuple[State, Array]:
    """The final state, and `h` after every step."""
    from rnnkit.backends.pallas.passes import Passes  # Pallas is slow to import, and differs in an older JAX.

    if 0 in operands.xs.shape[:-1]:
        return reference.run(recurrence, operands, masks)
    batch = math.prod(operands.state["h"].shape[:-1])
    tiles = tiling.choose(recurrence.cell.gates, recurrence.cell.features, batch)
    if batch > (most := tiling.LONGEST_GRID * tiles.rows):
        raise Refusal(
            "pallas", f"one launch holds at most {most} rows of this width, and the batch has {batch}"
        )

    def run_kernels(recurrence: Recurrence, operands: Operands, masks: StepMasks) -> tuple[State, Array]:
        passes, plain = Passes(recurrence, tiles), functools.partial(reference.run, recurrence)
        function = with_backward_pass(
            forward=passes.forward, backward=passes.backward, plain=plain, opaque=True
        )
        return function(operands, masks)

    return padding.run_padded(run_kernels, tiles, recurrence, operands, masks)
