"""The functional layers, from the user's call down to one back end's run.

`rnn` holds the options and checks a call. `plan` is the static part of it. `call` turns a carry and flags
into operands. `stack` runs the
layers and directions, with `dropout` in its places and `checkpointing` around them.
"""

from rnnkit.layers.rnn import (
    FLAGS,
    GRU,
    LSTM,
    RNN,
    Elman,
    check_step_can_draw,
    flags_of,
    keywords_of,
    make_cell,
    options_of,
)

__all__ = [
    "FLAGS",
    "GRU",
    "LSTM",
    "RNN",
    "Elman",
    "check_step_can_draw",
    "flags_of",
    "keywords_of",
    "make_cell",
    "options_of",
]
