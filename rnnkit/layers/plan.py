"""All that is static about a call."""

import dataclasses
import functools
import itertools

from rnnkit.backends import Recurrence
from rnnkit.core.merging import Merge

Slot = tuple[int, int]
"""The numbers of a layer and of one of its directions."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """What happens in a back end's loop and around it. Equal plans share one compiled program.

    The rates are those in force, so a deterministic call has only zoneout, which takes its expectation.
    """

    recurrences: tuple[Recurrence, ...]
    """One for each layer. They differ only in the cell, and in whether it has recurrent dropout."""
    implementations: tuple[str, ...]
    directions: tuple[tuple[str, bool], ...]
    """The name of each direction's parameters, and whether it runs in reverse."""
    merge: Merge
    residual: bool
    input_rates: tuple[float, ...]
    """The dropout rate on the input of each layer."""
    per_sequence: bool
    """Whether the masks on those inputs last for a segment."""
    weight_dropout_rate: float
    by_example: bool
    """Whether the layer has masks that differ from one example to the next."""
    checkpoint_every: int | None
    audit_site: str | None
    """The caller's line, during an audit."""

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        """`jit` asks for it on every call."""
        return hash(tuple(getattr(self, field.name) for field in dataclasses.fields(self)))

    @property
    def shared(self) -> Recurrence:
        """For what all layers have in common."""
        return self.recurrences[0]

    @property
    def slots(self) -> list[Slot]:
        """In the order of a carry's states."""
        return list(itertools.product(range(len(self.input_rates)), range(len(self.directions))))
