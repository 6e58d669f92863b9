"""The plain recurrent cell."""

import dataclasses
from typing import Literal

from rnnkit import shapes
from rnnkit.cells.base import Gates, Ops, State, Weight, Weights
from rnnkit.cells.normalizing import NormalizingCell


@dataclasses.dataclass(frozen=True)
class ElmanCell(NormalizingCell):
    """An Elman cell: `h' = activation(x @ kernel + bias + h @ recurrent_kernel)`.

    Attributes:
        features: The width of `h`.
        activation: `"tanh"` or `"relu"`.
        layer_norm: Normalises the sum of the two products.
    """

    activation: Literal["tanh", "relu"] = dataclasses.field(default="tanh", kw_only=True)
    gates = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        shapes.check_choice("activation", self.activation, ("tanh", "relu"))

    def weights(self, in_features: int) -> dict[str, Weight]:
        return super().weights(in_features) | self.scales("scale")

    def update(self, state: State, inputs: Gates, vectors: Weights, ops: Ops) -> State:
        (from_h,) = ops.dot("recurrent_kernel", state["h"], 1)
        (total,) = self.shift(self.normalize((inputs[0] + from_h,), 0, vectors, "scale", ops), vectors)
        activation = ops.tanh if self.activation == "tanh" else ops.relu
        return {"h": activation(total)}
