"""How ONNX's three recurrent operators are spelled, for reading and for writing."""

from rnnkit.cells import Cell, ElmanCell, GRUCell, LSTMCell

CELLS: dict[str, type[Cell]] = {"LSTM": LSTMCell, "GRU": GRUCell, "RNN": ElmanCell}
INPUTS = "X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"
"""In order. An absent one has the name `""`, and the last two are only the LSTM's."""
