"""The minimal GRU, whose gates do not read the state."""

import dataclasses

import jax
import jax.numpy as jnp

from rnnkit.cells.base import Cell, Gates, Ops, State, Weight, Weights
from rnnkit.core import validation


@dataclasses.dataclass(frozen=True)
class MinGRUCell(Cell):
    """The minGRU of Feng et al. (2024)::

        x_z, x_h = x @ kernel + bias
        z = sigmoid(x_z)
        h' = (1 - z) * h + z * x_h

    Attributes:
        features: The width of `h`.
        positive: Puts `g(x_h)` in the place of `x_h`, as the paper's version in log space does. `g(v)` is
            `v + 0.5` for `v >= 0`, and otherwise `sigmoid(v)`.
    """

    positive: bool = dataclasses.field(default=False, kw_only=True)
    gates = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        validation.check_flag("positive", self.positive)

    def weights(self, in_features: int) -> dict[str, Weight]:
        return {name: w for name, w in super().weights(in_features).items() if name != "recurrent_kernel"}

    def update(self, state: State, inputs: Gates, vectors: Weights, ops: Ops) -> State:
        x_z, x_h = inputs
        z = ops.sigmoid(x_z)
        if self.positive:
            x_h = jnp.where(x_h >= 0, x_h + 0.5, jax.nn.sigmoid(x_h))
        return {"h": (1 - z) * state["h"] + z * x_h}
