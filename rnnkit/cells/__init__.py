"""All gate maths. Each cell is written once, and every back end runs that one update."""

from rnnkit.cells.activations import Activation
from rnnkit.cells.base import Cell, Gates, Ops, State, Weight, Weights
from rnnkit.cells.convlstm import ConvLSTMCell
from rnnkit.cells.elman import ElmanCell
from rnnkit.cells.gru import GRUCell
from rnnkit.cells.lru import LRUCell
from rnnkit.cells.lstm import LSTMCell
from rnnkit.cells.mingru import MinGRUCell
from rnnkit.cells.slstm import SLSTMCell

__all__ = [
    "Activation",
    "Cell",
    "ConvLSTMCell",
    "ElmanCell",
    "GRUCell",
    "Gates",
    "LRUCell",
    "LSTMCell",
    "MinGRUCell",
    "Ops",
    "SLSTMCell",
    "State",
    "Weight",
    "Weights",
]
