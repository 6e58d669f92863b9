"""All gate maths. Each cell is written once, and every back end runs that one update."""

from rnnkit.cells.activations import Activation
from rnnkit.cells.base import Cell, Gates, Ops, State, Weight, Weights
from rnnkit.cells.elman import ElmanCell
from rnnkit.cells.gru import GRUCell
from rnnkit.cells.lstm import LSTMCell

__all__ = [
    "Activation",
    "Cell",
    "ElmanCell",
    "GRUCell",
    "Gates",
    "LSTMCell",
    "Ops",
    "State",
    "Weight",
    "Weights",
]
