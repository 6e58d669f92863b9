"""CPU kernels that are generated from the cell. docs/internals/native.md describes the design.

This module says when they may run, and `eligibility` for which cells. `primitives` and `transforms` fit them
into JAX, `calls` and `plan` size their work, and `codegen` writes them. Those load llvmlite, so they are
imported at first use.
"""

import functools
import hashlib
import platform
import sys
from typing import Any

import jax
import numpy as np

from rnnkit.backends import explanation
from rnnkit.backends.interface import Operands, Recurrence, Results, StepMasks
from rnnkit.backends.machine import Machine
from rnnkit.backends.native import host
from rnnkit.cells import GRUCell
from rnnkit.core.precision import Matmul
from rnnkit.core.validation import Shape

NEVER_DEFAULT = (
    None
    if sys.platform == "linux"
    else f"it has been verified only on Linux, and this is {platform.system()}"
)
_KNOWN_ANSWER = "0844c57c6b477464"


def refusal(recurrence: Recurrence, shape: Shape, machine: Machine) -> str | None:
    """Why the kernels cannot run this call, or None."""
    if machine.platform != "cpu":
        return f"it runs only on a CPU, and the default device's platform is {machine.platform}"
    if recurrence.matmul.accumulator != np.float32:
        return f"the kernels compute in float32, and this call in {recurrence.matmul.accumulator}"
    if recurrence.matmul.asks_for_highest() is None:
        return f"the kernels have no precision {recurrence.matmul.asked_precision()!r}"
    if not all(isinstance(size, int) for size in shape):
        return f"an exported function has to run without rnnkit, and the shape {shape} is symbolic"
    if recurrence.is_sharded:
        return explanation.SHARDED
    if reason := unavailable():
        return reason
    from rnnkit.backends.native.eligibility import unsupported

    return unsupported(recurrence, shape[-1])


def run(recurrence: Recurrence, operands: Operands, masks: StepMasks) -> Results:
    from rnnkit.backends.native import transforms

    return transforms.run(recurrence, operands, masks)


@functools.cache
def unavailable() -> str | None:
    """Why no kernel can run in this process, or None. The first call compiles a small one, and checks it."""
    try:
        if reason := host.obstacle():
            return reason
        from rnnkit.backends.native import calls, transforms  # noqa: F401

        answer = calls.outside_transforms(known_answer)
    except Exception as error:  # Another release of llvmlite or JAX may fail in any way.
        return f"a kernel failed its check at first use: {error!r}"
    return None if answer == _KNOWN_ANSWER else f"a kernel gave a wrong answer at first use: {answer}"


def known_answer() -> str:
    """A digest of a small GRU's outputs, which is the same on every machine."""

    def numbers(*shape: int) -> Any:
        return (np.arange(np.prod(shape), dtype=np.float32).reshape(shape) * 37 % 101 - 50) / 128

    float32, matrices = np.dtype(np.float32), {"recurrent_kernel": numbers(23, 69)}
    operands = Operands(numbers(5, 69), None, matrices, {}, {"h": numbers(7, 23)}, None, numbers(4, 7, 5))
    recurrence = Recurrence(GRUCell(23), Matmul(float32, float32), time_axis=0)
    _, outputs = jax.jit(functools.partial(run, recurrence))(operands, StepMasks(None, None))
    return hashlib.sha256(np.asarray(outputs).tobytes()).hexdigest()[:16]
