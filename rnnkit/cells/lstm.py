"""Long short-term memory."""

import dataclasses

import jax.numpy as jnp

from rnnkit import shapes
from rnnkit.cells.base import Cell, Gates, Ops, State, Weight, Weights

_FORGET_GATE = 1


@dataclasses.dataclass(frozen=True)
class LSTMCell(Cell):
    """An LSTM cell, with gates in the order i, f, g, o::

        i, f, g, o = x @ kernel + bias + h @ recurrent_kernel
        c' = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h' = sigmoid(o) * tanh(c')

    Attributes:
        features: The width of `h` and `c`.
        forget_bias: Added to the forget gate's bias by `init`. It is no part of the maths.
    """

    forget_bias: float = dataclasses.field(default=1.0, kw_only=True)
    gates = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        shapes.check_number("forget_bias", self.forget_bias)

    def state_features(self) -> dict[str, int]:
        return {"h": self.features, "c": self.features}

    def weights(self, in_features: int) -> dict[str, Weight]:
        bias = Weight("bias", (self.features,), self.gates, offsets={_FORGET_GATE: self.forget_bias})
        return super().weights(in_features) | {"bias": bias}

    def update(self, state: State, inputs: Gates, vectors: Weights, ops: Ops) -> State:
        recurrent = ops.dot("recurrent_kernel", state["h"], 4)
        i, f, g, o = (from_x + from_h for from_x, from_h in zip(inputs, recurrent, strict=True))
        c = ops.sigmoid(f) * state["c"] + ops.sigmoid(i) * ops.tanh(g)
        # Not ops.tanh: recomputing this one costs about as much as keeping it, and saves memory.
        return {"h": ops.sigmoid(o) * jnp.tanh(c), "c": c}
