"""Back ends run one layer in one direction. `choice` picks among them."""

from rnnkit.backends.dispatch import BACKENDS, Choice, choose, explain
from rnnkit.backends.interface import Operands, Problem, Recurrence, Refusal, StepMasks

__all__ = [
    "BACKENDS",
    "Choice",
    "Operands",
    "Problem",
    "Recurrence",
    "Refusal",
    "StepMasks",
    "choose",
    "explain",
]
