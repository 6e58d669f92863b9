"""The gated recurrent unit, in both published forms."""

import dataclasses

import jax.numpy as jnp

from rnnkit.cells.activations import GatedCell
from rnnkit.cells.base import Gates, Ops, State, Weight, Weights
from rnnkit.cells.normalizing import NormalizingCell
from rnnkit.core import validation


@dataclasses.dataclass(frozen=True)
class GRUCell(GatedCell, NormalizingCell):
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
        layer_norm: Normalises each of the two products: r and z together, and n alone.
        activation: Takes the place of tanh. It is a function, or a name such as `"relu"`.
        gate_activation: Takes the place of each sigmoid.
        clip: Limits the input of each activation to `[-clip, clip]`, as in ONNX.
    """

    reset_after: bool = dataclasses.field(default=True, kw_only=True)
    gates = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        validation.check_flag("reset_after", self.reset_after)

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

    def recurrent_matrices(self) -> tuple[str, ...]:
        return ("recurrent_kernel",) if self.reset_after else ("recurrent_kernel", "candidate_kernel")

    def prepare(self, products: Gates, vectors: Weights, ops: Ops) -> Gates:
        for_gates = self.normalize(products[:2], vectors, "input_scale", ops)
        return for_gates + self.normalize(products[2:], vectors, "input_scale", ops, first=2)

    def update(self, state: State, inputs: Gates, vectors: Weights, ops: Ops) -> State:
        h = state["h"]
        x_r, x_z, x_n = inputs
        recurrent = ops.dot("recurrent_kernel", h, 3 if self.reset_after else 2)
        h_r, h_z = self.normalize(recurrent[:2], vectors, "recurrent_scale", ops)
        r = self.gate(x_r + h_r, ops)
        z = self.gate(x_z + h_z, ops)
        product = recurrent[2:] if self.reset_after else ops.dot("candidate_kernel", r * h, 1)
        (h_n,) = self.normalize(product, vectors, "recurrent_scale", ops, first=2)
        if self.reset_after:
            h_n = r * (h_n + vectors.get("candidate_bias", 0))
        n = self.activate(x_n + h_n, ops)
        return {"h": (1 - z) * n + z * h}
