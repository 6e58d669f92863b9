"""Tells which path each layer of a function takes, and why."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

SHARDED = "the compiler splits this program over several devices; under shard_map each shard runs the kernels"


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


def explain(function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Choice]:
    """The path that each layer takes in `function(*args, **kwargs)`, in the order traced. Nothing is run.

    `function` may be a layer's `apply`, or a whole model. `args` may be `jax.ShapeDtypeStruct`s.
    """
    question = _Question()
    with _question(question):
        traced = jax.jit(functools.partial(function, **kwargs)).trace(*args)
        # Whether a program is split over devices may show only when it is lowered.
        if jax.device_count() > 1 and any(choice.implementation == "native" for choice in question.choices):
            traced.lower()
    return question.choices


def note(choice: Callable[[], Choice]) -> None:
    """Records a choice, if `explain` is running."""
    if _question.value is not None:
        _question.value.choices.append(choice())


def note_portable(reason: str) -> None:
    """Records that the calls which were traced for the kernels are being lowered as the portable scan."""
    choices = _question.value.choices if _question.value else []
    for index, (implementation, others) in enumerate(choices):
        if implementation == "native":
            choices[index] = Choice(
                "xla", {"native": reason} | {n: why for n, why in others.items() if n != "xla"}
            )
