"""Back ends run one layer in one direction.

`interface` says what they are given, and `dispatch` picks one. `autodiff` and `windows` are shared by them.
"""

from rnnkit.backends.dispatch import BACKENDS, Choice, choose, explain
from rnnkit.backends.interface import Operands, Recurrence, Refusal, StepMasks

__all__ = ["BACKENDS", "Choice", "Operands", "Recurrence", "Refusal", "StepMasks", "choose", "explain"]
