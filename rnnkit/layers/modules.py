"""What the Linen and NNX modules have in common."""

import dataclasses
from typing import Any

from rnnkit.core import validation
from rnnkit.layers import options
from rnnkit.layers.rnn import RNN

FLAGS = "deterministic", "time_major", "return_carry", "return_states"
"""The static flags of a module's call. Constructors take them too, because Flax's transforms may not."""


def keywords_of(cls: Any) -> list[dataclasses.Field[Any]]:
    """The keyword options of a cell class, or of `RNN`."""
    return [field for field in dataclasses.fields(cls) if field.kw_only]


def options_of(rnn: object) -> dict[str, Any]:
    """The keywords that make this layer from its cell."""
    if not isinstance(rnn, RNN):
        raise TypeError(f"rnn must be a functional layer, such as rnnkit.LSTM(256), got {rnn!r}")
    return {field.name: getattr(rnn, field.name) for field in keywords_of(RNN)}


def flags_of(module: object, **given: bool | None) -> dict[str, Any]:
    """The static flags of a module's call. Where one is None, the module's attribute stands in."""
    flags = {name: getattr(module, name) if flag is None else flag for name, flag in given.items()}
    for name, flag in flags.items():
        validation.check_flag(name, flag)
    return flags


def check_step_can_draw(rnn: RNN, deterministic: bool) -> None:
    """Refuses a module's `step` that would draw a new key where a mask has to last."""
    on_inputs = rnn.dropout_mode == "sequence" and any(options.input_rates(rnn))
    if not deterministic and (on_inputs or rnn.recurrent_dropout_rate or rnn.weight_dropout_rate):
        raise ValueError(
            "this layer has masks that last for a whole sequence, and a new key at each step would change "
            "them: pass the same key= to every step, or deterministic=True to turn dropout off"
        )
