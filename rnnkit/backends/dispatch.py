"""The one choice of the back end that a call takes, and why the others were passed over."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from rnnkit.backends import cudnn, machine, pallas, reference, xla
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
    "xla": Backend(with_zeroed_padding(xla.run)),
    "reference": Backend(
        with_zeroed_padding(reference.run),
        never_default="it is the slowest, and meant for checking the others",
    ),
}


class Choice(NamedTuple):
    """The path that one call takes."""

    implementation: str
    passed_over: dict[str, str]
    """For each other path, why not."""

    def __str__(self) -> str:
        return "\n  ".join(
            [self.implementation, *(f"not {name}: {why}" for name, why in self.passed_over.items())]
        )


@dataclasses.dataclass(eq=False)
class _Question:
    """Each is a new cache key for `jit`, so that the calls inside a jitted function are traced again."""

    choices: list[Choice] = dataclasses.field(default_factory=list)


_question = jax.make_user_context(default_value=None)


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

    if _question.value is not None:
        passed_over = {name: why_not(name) for name in BACKENDS if name != chosen}
        _question.value.choices.append(Choice(chosen, passed_over))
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
    return "a single step has no loop to tune" if name == "xla" and steps == 1 else None


def explain(function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Choice]:
    """The path that each layer takes in `function(*args, **kwargs)`, in the order traced. Nothing is run.

    `function` may be a layer's `apply`, or a whole model. `args` may be `jax.ShapeDtypeStruct`s.
    """
    question = _Question()
    with _question(question):
        jax.eval_shape(functools.partial(function, **kwargs), *args)
    return question.choices
