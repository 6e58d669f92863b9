"""Everything that knows the ONNX format, starting here with the conventions of its recurrent operators.

`reader` and `writer` hold the public functions. Both use `activations`. The other modules serve `reader`,
which imports them only when it is called, because they load the `onnx` package.
"""

from rnnkit.cells import Cell, ElmanCell, GRUCell, LSTMCell
from rnnkit.convert.gates import Orders

OPERATORS: dict[str, type[Cell]] = {"LSTM": LSTMCell, "GRU": GRUCell, "RNN": ElmanCell}
ORDERS: Orders = {LSTMCell: "iofg", GRUCell: "zrn", ElmanCell: "h"}
PEEPHOLES = "iof"
INPUTS = "X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"
"""The operators' inputs, in order. An absent one has the name `""`, and only the LSTM has the last two."""
