"""The tuned scan: only the recurrent matmul and the gates run at every step.

`forward` and `backward` hold the two passes, which work through time in the pieces that `windows` cuts.
`tape` derives a backward step from the cell's update, and `derivatives` hands the passes to JAX.
"""

import functools

from jax import Array

from rnnkit.backends import reference
from rnnkit.backends.problem import Operands, Recurrence, Schedule
from rnnkit.backends.xla.backward import backward
from rnnkit.backends.xla.derivatives import with_backward_pass
from rnnkit.backends.xla.forward import forward
from rnnkit.cells import State


def run(recurrence: Recurrence, operands: Operands, schedule: Schedule) -> tuple[State, Array]:
    """The final state, and `h` after every step."""
    plain = functools.partial(reference.run, recurrence)
    steps = operands.xs.shape[recurrence.time_axis]
    # A length that is symbolic, under jax.export, cannot be cut into windows. One step has no loop to tune.
    if not isinstance(steps, int) or steps < 2:
        return plain(operands, schedule)
    tuned = with_backward_pass(
        forward=functools.partial(forward, recurrence),
        backward=functools.partial(backward, recurrence),
        plain=plain,
    )
    return tuned(operands, schedule)
