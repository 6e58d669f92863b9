"""The one choice of the back end that a call takes, and why the others were passed over."""

from collections.abc import Callable
from typing import NamedTuple

from rnnkit.backends import cudnn, explanation, machine, native, pallas, parallel, reference, xla
from rnnkit.backends.explanation import Choice
from rnnkit.backends.interface import Recurrence, Refusal, Run, with_zeroed_padding
from rnnkit.core.validation import Shape


class Backend(NamedTuple):
    run: Run
    refusal: Callable[[Recurrence, Shape, machine.Machine], str | None] = lambda *_: None
    """Why it cannot run a recurrence on inputs of a shape on a machine, or None."""
    never_default: str | None = None
    """Why it runs only when asked for by name."""
    platform: str | None = None
    """The only platform that it runs on. It is traced anywhere, and refuses others when it is lowered."""


_UNVERIFIED = "it has not been verified on hardware"

BACKENDS = {  # In order of preference.
    "cudnn": Backend(
        with_zeroed_padding(cudnn.run),
        cudnn.refusal,
        f"{_UNVERIFIED}, and supports neither vmap, sharding nor second derivatives",
    ),
    "pallas": Backend(with_zeroed_padding(pallas.run), pallas.refusal, _UNVERIFIED, "cuda"),
    "native": Backend(native.run, native.refusal, native.NEVER_DEFAULT),
    "parallel": Backend(with_zeroed_padding(parallel.run), parallel.refusal),
    "xla": Backend(with_zeroed_padding(xla.run)),
    "reference": Backend(
        with_zeroed_padding(reference.run),
        never_default="it is the slowest, and meant for checking the others",
    ),
}


def choose(implementation: str | None, recurrence: Recurrence, shape: Shape) -> str:
    """The named back end, or for None the first that may run inputs of this shape by default."""
    if implementation and (reason := BACKENDS[implementation].refusal(recurrence, shape, machine.current())):
        raise Refusal(implementation, reason)
    candidates = (name for name, backend in BACKENDS.items() if not backend.never_default)
    preferred = implementation or next(name for name in candidates if not obstacle(name, recurrence, shape))
    no_gain = _nothing_to_tune(preferred, shape, shape[recurrence.time_axis])
    chosen = "reference" if no_gain else preferred

    def why_not(name: str) -> str:
        if reason := no_gain if name == preferred else obstacle(name, recurrence, shape):
            return reason
        if implementation is not None:
            return f"the layer asks for {implementation}"
        return BACKENDS[name].never_default or f"{preferred} is preferred"

    explanation.note(lambda: Choice(chosen, {name: why_not(name) for name in BACKENDS if name != chosen}))
    return chosen


def obstacle(name: str, recurrence: Recurrence, shape: Shape) -> str | None:
    """Why a back end refuses this call, or could not be compiled for the default device."""
    backend, found = BACKENDS[name], machine.current()
    if (reason := backend.refusal(recurrence, shape, found)) or backend.platform in (None, found.platform):
        return reason
    return f"it runs only on {backend.platform}, and the default device's platform is {found.platform}"


def _nothing_to_tune(name: str, shape: Shape, steps: int) -> str | None:
    """Why a back end leaves inputs of this shape to the reference scan, even when it is asked for by name."""
    if 0 in shape:
        return "the input is empty"
    if name == "xla" and not isinstance(steps, int):
        return "a symbolic length cannot be cut into windows"
    return "a single step has no loop to tune" if name in ("xla", "parallel") and steps == 1 else None
