"""The plain recurrent cell."""

import dataclasses
from typing import Literal

from rnnkit.cells.base import Gates, Ops, State, Weights
from rnnkit.cells.normalizing import NormalizingCell
from rnnkit.core import validation


@dataclasses.dataclass(frozen=True)
class ElmanCell(NormalizingCell):
    """An Elman cell: `h' = activation(x @ kernel + bias + h @ recurrent_kernel)`.

    Attributes:
        features: The width of `h`.
        activation: `"tanh"` or `"relu"`.
        layer_norm: Normalises each of the two products.
    """

    activation: Literal["tanh", "relu"] = dataclasses.field(default="tanh", kw_only=True)
    gates = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        validation.check_choice("activation", self.activation, ("tanh", "relu"))

    def update(self, state: State, inputs: Gates, vectors: Weights, ops: Ops) -> State:
        (from_h,) = self.normalize(
            ops.dot("recurrent_kernel", state["h"], 1), vectors, "recurrent_scale", ops
        )
        activation = ops.tanh if self.activation == "tanh" else ops.relu
        return {"h": activation(inputs[0] + from_h)}
