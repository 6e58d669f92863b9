"""Back ends run one layer in one direction. This module chooses among them."""

from collections.abc import Callable

from jax import Array

from rnnkit.backends import reference, xla
from rnnkit.backends.problem import Operands, Recurrence, Schedule
from rnnkit.cells import State

Backend = Callable[[Recurrence, Operands, Schedule], tuple[State, Array]]

BACKENDS: dict[str, Backend] = {"reference": reference.run, "xla": xla.run}


def choose(implementation: str | None) -> Backend:
    """The named back end, or for None the fastest verified one."""
    return BACKENDS[implementation or "xla"]


__all__ = ["BACKENDS", "Operands", "Recurrence", "Schedule", "choose"]
