"""Tells which path each layer of a function takes, and why."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from rnnkit.core import sharding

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
    undecided: list[int] = dataclasses.field(default_factory=list)
    """The indices of the native choices outside any `shard_map`, which a sharded program overturns."""


_question = jax.make_user_context(default_value=None)


def explain(function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Choice]:
    """The path that each layer takes in `function(*args, **kwargs)`, in the order traced. Nothing is run.

    `function` may be a layer's `apply`, or a whole model. `args` may be `jax.ShapeDtypeStruct`s. A stack
    gives one entry if all its layers take the same path, and otherwise one for each.
    """
    question = _Question()
    with _question(question):
        traced = jax.jit(functools.partial(function, **kwargs)).trace(*args)
        # Whether a program is split over devices may show only when it is lowered.
        if jax.device_count() > 1 and question.undecided:
            traced.lower()
    return question.choices


def is_running() -> bool:
    return _question.value is not None


def note(choice: Callable[[], Choice]) -> None:
    """Records a choice, if `explain` is running."""
    if (question := _question.value) is not None:
        question.choices.append(choice())
        if question.choices[-1].implementation == "native" and not sharding.manual_axes():
            question.undecided.append(len(question.choices) - 1)


@contextlib.contextmanager
def one_entry_if_alike() -> Iterator[None]:
    """Keeps only the first of the block's choices, if they are all of one path."""
    question = _question.value or _Question()
    first = len(question.choices)
    yield
    if len({choice.implementation for choice in question.choices[first:]}) == 1:
        del question.choices[first + 1 :]
        question.undecided = [index for index in question.undecided if index <= first]


def note_portable(reason: str) -> None:
    """Records that the calls which were traced for the kernels are being lowered as the portable scan."""
    while (question := _question.value) and question.undecided:
        index = question.undecided.pop()
        others = {name: why for name, why in question.choices[index].passed_over.items() if name != "xla"}
        question.choices[index] = Choice("xla", {"native": reason} | others)
