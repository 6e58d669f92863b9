"""The gated recurrent unit, in both published forms."""

import dataclasses

import jax.numpy as jnp

from rnnkit import shapes
from rnnkit.cells.base import Cell, Gates, Ops, State, Weight, Weights


@dataclasses.dataclass(frozen=True)
class GRUCell(Cell):
    """A GRU cell, with gates in the order r, z, n. With `U = recurrent_kernel`::

        x_r, x_z, x_n = x @ kernel + bias
        r = sigmoid(x_r + h @ U_r)
        z = sigmoid(x_z + h @ U_z)
        n = tanh(x_n + r * (h @ U_n + candidate_bias))    if reset_after
        n = tanh(x_n + (r * h) @ U_n)                     otherwise
        h' = (1 - z) * n + z * h

    Attributes:
        features: The width of `h`.
        reset_after: True is PyTorch's and cuDNN's form. False is the original paper's and ONNX's default.
    """

    reset_after: bool = dataclasses.field(default=True, kw_only=True)
    gates = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        shapes.check_flag("reset_after", self.reset_after)

    def weights(self, in_features: int) -> dict[str, Weight]:
        weights = super().weights(in_features)
        if self.reset_after:
            weights["candidate_bias"] = Weight("bias", (self.features,))
        return weights

    def arrange(self, params: Weights) -> Weights:
        if self.reset_after:
            return params
        for_gates, for_candidate = jnp.split(params["recurrent_kernel"], [2 * self.features], axis=1)
        return params | {"recurrent_kernel": for_gates, "candidate_kernel": for_candidate}

    def update(self, state: State, inputs: Gates, vectors: Weights, ops: Ops) -> State:
        h = state["h"]
        x_r, x_z, x_n = inputs
        recurrent = ops.dot("recurrent_kernel", h, 3 if self.reset_after else 2)
        r = ops.sigmoid(x_r + recurrent[0])
        z = ops.sigmoid(x_z + recurrent[1])
        if self.reset_after:
            h_n = r * (recurrent[2] + vectors.get("candidate_bias", 0))
        else:
            (h_n,) = ops.dot("candidate_kernel", r * h, 1)
        n = ops.tanh(x_n + h_n)
        return {"h": (1 - z) * n + z * h}
