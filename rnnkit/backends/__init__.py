"""Back ends run one layer in one direction.

`interface` says what they are given, `dispatch` picks one, and `explanation` tells which.
`autodiff` and `windows` are shared by them.
"""

from rnnkit.backends.dispatch import BACKENDS, choose
from rnnkit.backends.explanation import Choice, explain
from rnnkit.backends.interface import Operands, Recurrence, Refusal, StepMasks

__all__ = ["BACKENDS", "Choice", "Operands", "Recurrence", "Refusal", "StepMasks", "choose", "explain"]
