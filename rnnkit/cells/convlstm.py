"""The LSTM over images, whose products are convolutions."""

import dataclasses

import jax.numpy as jnp

from rnnkit.cells.activations import GatedCell, as_function
from rnnkit.cells.base import Gates, Ops, State, Weight, Weights
from rnnkit.core import validation


@dataclasses.dataclass(frozen=True)
class ConvLSTMCell(GatedCell):
    """The ConvLSTM of Shi et al. (2015), without peepholes. One step's input is `[*batch, *spatial, C]`::

        i, f, g, o = convolve(x, kernel) + convolve(h, recurrent_kernel) + bias
        c' = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h' = sigmoid(o) * tanh(c')

    Attributes:
        features: The channels of `h` and `c`.
        kernel_size: The window's size on each spatial axis, such as `(3, 3)`. The padding is "SAME".
        forget_bias: Added to the forget gate's bias by `init`. It is no part of the maths.
        activation: As in `LSTMCell`, and so are `gate_activation` and `clip`.
    """

    kernel_size: tuple[int, ...]
    forget_bias: float = dataclasses.field(default=1.0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.kernel_size, tuple | list) or not self.kernel_size:
            raise TypeError(
                f"kernel_size needs a size for each spatial axis, as in (3, 3), got {self.kernel_size!r}"
            )
        object.__setattr__(self, "kernel_size", tuple(self.kernel_size))
        for size in self.kernel_size:
            validation.check_count("each kernel_size", size)
        validation.check_number("forget_bias", self.forget_bias)

    def spatial_axes(self) -> int:
        return len(self.kernel_size)

    def state_features(self) -> dict[str, int]:
        return {"h": self.features, "c": self.features}

    def weights(self, in_features: int) -> dict[str, Weight]:
        return {
            "kernel": Weight("kernel", (*self.kernel_size, in_features, self.features), 4),
            "recurrent_kernel": Weight(
                "recurrent_kernel", (*self.kernel_size, self.features, self.features), 4
            ),
            "bias": Weight("bias", (self.features,), 4, offsets={1: self.forget_bias}),
        }

    def update(self, state: State, inputs: Gates, vectors: Weights, ops: Ops) -> State:
        (from_x,), (from_h,) = (
            ops.convolve("kernel", inputs[0], 1),
            ops.convolve("recurrent_kernel", state["h"], 1),
        )
        i, f, g, o = jnp.split(from_x + from_h + vectors.get("bias", 0), 4, axis=-1)
        c = self.gate(f, ops) * state["c"] + self.gate(i, ops) * self.activate(g, ops)
        return {"h": self.gate(o, ops) * as_function(self.activation)(c), "c": c}
