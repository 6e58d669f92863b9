"""The functional layers, from the user's call down to one back end's run.

`rnn` is the public class, and `shorthands` make one. `options` checks its options, and `arguments` a call's,
which it sorts into arrays and a static `plan`. `call` turns a carry and flags into operands. `stack` runs the
layers and directions, with `dropout` in its places and `checkpointing` around them. `modules` serves both
Flax interfaces.
"""

from rnnkit.layers.modules import FLAGS, check_step_can_draw, flags_of, keywords_of, options_of
from rnnkit.layers.rnn import RNN
from rnnkit.layers.shorthands import GRU, LRU, LSTM, SLSTM, ConvLSTM, Elman, Features, MinGRU, make_cells

__all__ = [
    "FLAGS",
    "GRU",
    "LRU",
    "LSTM",
    "RNN",
    "SLSTM",
    "ConvLSTM",
    "Elman",
    "Features",
    "MinGRU",
    "check_step_can_draw",
    "flags_of",
    "keywords_of",
    "make_cells",
    "options_of",
]
