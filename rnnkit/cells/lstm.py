"""Long short-term memory."""

import dataclasses

import jax.numpy as jnp

from rnnkit.cells.activations import Function, GatedCell, as_function
from rnnkit.cells.base import Gates, Ops, State, Weight, Weights
from rnnkit.cells.normalizing import NormalizingCell
from rnnkit.core import validation

_FORGET_GATE = 1


@dataclasses.dataclass(frozen=True)
class LSTMCell(GatedCell, NormalizingCell):
    """An LSTM cell, with gates in the order i, f, g, o::

        i, f, g, o = x @ kernel + h @ recurrent_kernel + bias
        c' = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h' = sigmoid(o) * tanh(c')

    Attributes:
        features: The width of `c`, and of `h` unless that is projected.
        forget_bias: Added to the forget gate's bias by `init`. It is no part of the maths.
        layer_norm: Normalises each of the two products over all four gates, and `c'` inside the last tanh.
        projection_features: The width of `h`, which becomes `h' @ projection_kernel`, as in PyTorch.
        peepholes: Adds `p_i * c` to i, `p_f * c` to f and `p_o * c'` to o, as in ONNX.
        activation: Takes the place of both tanh. It is a function, or a name such as `"relu"`.
        gate_activation: Takes the place of each sigmoid.
        output_activation: Takes the place of the last tanh, where that differs from `activation`.
        clip: Limits i, f, g and o to `[-clip, clip]` before their activations, as in ONNX. It leaves `c`.
    """

    forget_bias: float = dataclasses.field(default=1.0, kw_only=True)
    projection_features: int | None = dataclasses.field(default=None, kw_only=True)
    peepholes: bool = dataclasses.field(default=False, kw_only=True)
    output_activation: str | Function | None = dataclasses.field(default=None, kw_only=True)
    gates = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        validation.check_number("forget_bias", self.forget_bias)
        validation.check_flag("peepholes", self.peepholes)
        if self.projection_features is not None:
            validation.check_count("projection_features", self.projection_features)
        if self.output_activation is not None:
            self._check_activation("output_activation")
        if self.output_activation == self.activation:
            object.__setattr__(self, "output_activation", None)

    def state_features(self) -> dict[str, int]:
        return {"h": self.projection_features or self.features, "c": self.features}

    def weights(self, in_features: int) -> dict[str, Weight]:
        units = (self.features,)
        weights = super().weights(in_features)
        weights["bias"] = Weight("bias", units, self.gates, offsets={_FORGET_GATE: self.forget_bias})
        if self.layer_norm:
            weights |= {"cell_scale": Weight("ones", units), "cell_bias": Weight("bias", units)}
        if self.projection_features:
            weights["projection_kernel"] = Weight("kernel", (self.features, self.projection_features))
        if self.peepholes:
            weights["peepholes"] = Weight("zeros", units, 3)
        return weights

    def update(self, state: State, inputs: Gates, vectors: Weights, ops: Ops) -> State:
        recurrent = self.normalize(
            ops.dot("recurrent_kernel", state["h"], 4), vectors, "recurrent_scale", ops
        )
        i, f, g, o = map(jnp.add, inputs, recurrent)
        if self.peepholes:
            p_i, p_f, p_o = jnp.split(vectors["peepholes"], 3, axis=-1)
            i, f = i + p_i * state["c"], f + p_f * state["c"]
        c = shown = self.gate(f, ops) * state["c"] + self.gate(i, ops) * self.activate(g, ops)
        if self.peepholes:
            o = o + p_o * c
        if self.layer_norm:
            shown = ops.normalize(c) * vectors["cell_scale"] + vectors.get("cell_bias", 0)
        # Not through ops: recomputing this one costs about as much as keeping it, and saves memory.
        h = self.gate(o, ops) * as_function(self.output_activation or self.activation)(shown)
        if self.projection_features:
            (h,) = ops.dot("projection_kernel", h, 1)
        return {"h": h, "c": c}
