"""Which back end a call takes, and why the others were passed over."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from rnnkit.backends import cudnn, machine, pallas, reference, xla
from rnnkit.backends.interface import Operands, Problem, Recurrence, Refusal, StepMasks
from rnnkit.cells import State


class Backend(NamedTuple):
    run: Callable[[Recurrence, Operands, StepMasks], tuple[State, Array]]
    """The final state, and `h` after each step. The layer zeroes `h` at masked steps."""
    refusal: Callable[[Problem, machine.Machine], str | None] | None = None
    """Why it cannot run a problem on a machine. None: it runs everything, everywhere."""
    never_default: str | None = None
    """Why it runs only when asked for by name."""
    platform: str | None = None
    """The only platform that it runs on. It is traced anywhere, and refuses others when it is lowered."""


BACKENDS = {  # In order of preference.
    "cudnn": Backend(
        cudnn.run,
        cudnn.refusal,
        "it has not been verified on hardware, and supports neither vmap, sharding nor second derivatives",
    ),
    "pallas": Backend(pallas.run, pallas.refusal, "it has not been verified on hardware", "cuda"),
    "xla": Backend(xla.run),
    "reference": Backend(reference.run, never_default="it is the slowest, and meant for checking the others"),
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


def choose(implementation: str | None, problem: Problem) -> str:
    """The named back end, or for None the first that may run this problem by default."""
    if implementation is not None and (reason := refusal(implementation, problem)):
        raise Refusal(implementation, reason)
    chosen = implementation or next(
        name for name, backend in BACKENDS.items() if not (backend.never_default or obstacle(name, problem))
    )

    def why_not(name: str) -> str:
        if reason := obstacle(name, problem):
            return reason
        if implementation is not None:
            return f"the layer asks for {implementation}"
        return BACKENDS[name].never_default or f"{chosen} is preferred"

    if _question.value is not None:
        _question.value.choices.append(
            Choice(chosen, {name: why_not(name) for name in BACKENDS if name != chosen})
        )
    return chosen


def refusal(name: str, problem: Problem) -> str | None:
    """Why a back end cannot run this problem on the default device, or None."""
    check = BACKENDS[name].refusal
    return check(problem, machine.current()) if check else None


def obstacle(name: str, problem: Problem) -> str | None:
    """`refusal`, or why a program that the back end accepts could not be compiled for the default device."""
    needed, found = BACKENDS[name].platform, machine.current().platform
    elsewhere = f"it runs only on {needed}, and the default device's platform is {found}"
    return refusal(name, problem) or (None if needed in (None, found) else elsewhere)


def explain(function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Choice]:
    """The path that each layer takes in `function(*args, **kwargs)`, in the order traced. Nothing is run.

    `function` may be a layer's `apply`, or a whole model. `args` may be `jax.ShapeDtypeStruct`s.
    """
    question = _Question()
    with _question(question):
        jax.eval_shape(functools.partial(function, **kwargs), *args)
    return question.choices
