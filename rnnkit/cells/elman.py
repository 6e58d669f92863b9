"""The plain recurrent cell."""

import dataclasses

from rnnkit.cells.activations import ActivatingCell
from rnnkit.cells.base import Gates, Ops, State, Weights
from rnnkit.cells.normalizing import NormalizingCell


@dataclasses.dataclass(frozen=True)
class ElmanCell(ActivatingCell, NormalizingCell):
    """An Elman cell: `h' = activation(x @ kernel + bias + h @ recurrent_kernel)`.

    Attributes:
        features: The width of `h`.
        activation: A function, or a name such as `"relu"`. By default `"tanh"`.
        clip: Limits the input of the activation to `[-clip, clip]`, as in ONNX.
        layer_norm: Normalises each of the two products.
    """

    gates = 1

    def update(self, state: State, inputs: Gates, vectors: Weights, ops: Ops) -> State:
        (from_h,) = self.normalize(
            ops.dot("recurrent_kernel", state["h"], 1), vectors, "recurrent_scale", ops
        )
        return {"h": self.activate(inputs[0] + from_h, ops)}
