"""The tuned scan, in plain JAX for any device: only the recurrent matmul and the gates run at every step.

`passes` holds the forward and the backward pass, and `tuning` what depends on the device.
"""

import functools
from collections.abc import Callable
from typing import Any

from jax import lax

from rnnkit.backends import reference
from rnnkit.backends.autodiff.custom_rule import with_backward_pass
from rnnkit.backends.interface import Operands, Recurrence, Results, StepMasks
from rnnkit.backends.xla import passes, tuning


def run(recurrence: Recurrence, operands: Operands, masks: StepMasks) -> Results:
    step = passes.Step(recurrence, operands, masks)

    def tuned(one_pass: Callable[..., Any], *args: Any, **options: Any) -> Any:
        # The platform is known only when the program is lowered. The residuals are the same on each.
        def for_device(settings: tuning.Tuning) -> Callable[[], Any]:
            return lambda: one_pass(step, settings, *args, **options)

        return lax.platform_dependent(cpu=for_device(tuning.CPU), default=for_device(tuning.GPU))

    forward, backward = (functools.partial(tuned, one_pass) for one_pass in (passes.forward, passes.backward))
    plain = functools.partial(reference.run, recurrence)
    return with_backward_pass(forward=forward, backward=backward, plain=plain)(operands, masks)
