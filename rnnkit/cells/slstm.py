"""The LSTM with exponential gates."""

import dataclasses

import jax
import jax.numpy as jnp

from rnnkit.cells.base import Cell, Gates, Ops, State, Weight, Weights
from rnnkit.core import validation


@dataclasses.dataclass(frozen=True)
class SLSTMCell(Cell):
    """The sLSTM of Beck et al. (2024), as the `xlstm` package computes it::

        i, f, z, o = x @ kernel + h @ block_diagonal(recurrent_kernel) + bias
        m' = max(i, log(sigmoid(f)) + m), or i where n = 0
        i, f = exp(i - m'), exp(log(sigmoid(f)) + m - m')
        c' = f * c + i * tanh(z)
        n' = f * n + i
        h' = sigmoid(o) * c' / n'

    Attributes:
        features: The width of each part of the state.
        num_heads: The units form this many groups, and each unit reads only the `h` of its own.
        forget_bias: Added to the forget gate's bias by `init`. It is no part of the maths.
    """

    num_heads: int = dataclasses.field(default=1, kw_only=True)
    forget_bias: float = dataclasses.field(default=1.0, kw_only=True)
    gates = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        validation.check_count("num_heads", self.num_heads)
        validation.check_number("forget_bias", self.forget_bias)
        if self.features % self.num_heads:
            raise ValueError(f"num_heads={self.num_heads} must divide features={self.features}")

    def state_features(self) -> dict[str, int]:
        return dict.fromkeys(("h", "c", "n", "m"), self.features)

    def weights(self, in_features: int) -> dict[str, Weight]:
        head = self.features // self.num_heads
        blocks = Weight("recurrent_kernel", (head, head), self.gates * self.num_heads)
        bias = Weight("bias", (self.features,), self.gates, offsets={1: self.forget_bias})
        return super().weights(in_features) | {"recurrent_kernel": blocks, "bias": bias}

    def update(self, state: State, inputs: Gates, vectors: Weights, ops: Ops) -> State:
        i, f, z, o = map(jnp.add, inputs, ops.block_dot("recurrent_kernel", state["h"], 4))
        kept = jax.nn.log_sigmoid(f) + state["m"]
        m = jnp.where(state["n"] == 0, i, jnp.maximum(i, kept))
        i, f = jnp.exp(i - m), jnp.exp(jnp.minimum(kept - m, 0))
        c, n = f * state["c"] + i * ops.tanh(z), f * state["n"] + i
        return {"h": ops.sigmoid(o) * c / n, "c": c, "n": n, "m": m}
