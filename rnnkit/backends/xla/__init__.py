"""The tuned scan: only the recurrent matmul and the gates run at every step.

`forward` and `backward` hold the two passes. `cut` gives them windows of time, and `pipeline` orders the
work on those. `tape` derives a backward step from the cell's update, `matmuls` shapes a step's products,
`gradients` forms a window's, `idle` skips padding, and `tuning` holds what depends on the device.

`hints` says how a CPU should run the pieces, with the help of `calls` and `kernel_limits`. The rest can be
read without those, since each hint just calls the functions that it is given.
"""

import functools
from collections.abc import Callable
from typing import Any

from jax import lax

from rnnkit.backends import reference
from rnnkit.backends.autodiff.custom_rule import with_backward_pass
from rnnkit.backends.interface import Operands, Recurrence, StepMasks
from rnnkit.backends.xla import tuning
from rnnkit.backends.xla.backward import backward
from rnnkit.backends.xla.forward import forward
from rnnkit.cells import State


def run(recurrence: Recurrence, operands: Operands, schedule: StepMasks) -> tuple[State, Any]:
    """The final state, and the output of every step."""
    plain = functools.partial(reference.run, recurrence)
    steps = operands.xs.shape[recurrence.time_axis]
    # A length that is symbolic, under jax.export, cannot be cut into windows. One step has no loop to tune.
    if not isinstance(steps, int) or steps < 2:
        return plain(operands, schedule)

    def tuned(one_pass: Callable[..., Any], *args: Any, **options: Any) -> Any:
        # Decided when the program is lowered. The tape is the same for every tuning.
        def for_device(settings: tuning.Tuning) -> Callable[[], Any]:
            return lambda: one_pass(recurrence, settings, *args, **options)

        return lax.platform_dependent(cpu=for_device(tuning.CPU), default=for_device(tuning.GPU))

    return with_backward_pass(
        forward=functools.partial(tuned, forward), backward=functools.partial(tuned, backward), plain=plain
    )(operands, schedule)
