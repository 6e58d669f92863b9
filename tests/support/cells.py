"""Cells as users would write them. GRU-D and minLSTM are the manual's own, and the sLSTM is release 0.1's."""

import dataclasses

import jax
import jax.numpy as jnp

import rnnkit
from tests.support.pages import ROOT, snippets

for _snippet in snippets(ROOT / "docs" / "cells.md"):
    if "(rnnkit.Cell):" in _snippet:
        exec(_snippet, globals())
GRUDCell, MinLSTMCell = globals()["GRUDCell"], globals()["MinLSTMCell"]


@dataclasses.dataclass(frozen=True)
class SLSTMCell(rnnkit.Cell):
    gates = 4

    def state_features(self):
        return dict.fromkeys(("h", "c", "n", "m"), self.features)

    def initial_state(self):
        return {"n": 1.0}  # The output divides by n.

    def update(self, state, inputs, vectors, ops):
        recurrent = ops.dot("recurrent_kernel", state["h"], 4)
        i, f, z, o = (from_x + from_h for from_x, from_h in zip(inputs, recurrent, strict=True))
        m = jnp.maximum(f + state["m"], i)  # Keeps the exponential gates at or below 1.
        i, f = jnp.exp(i - m), jnp.exp(f + state["m"] - m)
        c, n = f * state["c"] + i * ops.tanh(z), f * state["n"] + i
        return {"h": ops.sigmoid(o) * c / n, "c": c, "n": n, "m": m}


class MinGRUCell(rnnkit.Cell):
    """It has no recurrent matrix."""

    gates = 2

    def weights(self, in_features):
        return {name: w for name, w in super().weights(in_features).items() if name != "recurrent_kernel"}

    def update(self, state, inputs, vectors, ops):
        z = ops.sigmoid(inputs[0])
        return {"h": (1 - z) * state["h"] + z * inputs[1]}


@dataclasses.dataclass(frozen=True)
class OddCell(rnnkit.Cell):
    """It uses one matrix repeatedly and one never, ignores a gate, reshapes, and has a narrow state."""

    repeats: int = 2
    gates = 3

    def state_features(self):
        return {"memory": 2, "h": self.features}

    def initial_state(self):
        return {"memory": 0.5}

    def weights(self, in_features):
        return super().weights(in_features) | {
            "recurrent_kernel": rnnkit.Weight("recurrent_kernel", (self.features, self.features)),
            "read": rnnkit.Weight("kernel", (2, self.features)),
            "unused": rnnkit.Weight("kernel", (2, 2)),
            "decay": rnnkit.Weight("ones", (2,)),
        }

    def update(self, state, inputs, vectors, ops):
        (read,) = ops.dot("read", state["memory"], 1)
        for _ in range(self.repeats):
            state["h"] = ops.tanh(inputs[0] + read + ops.dot("recurrent_kernel", state["h"], 1)[0])
        heads = ops.normalize(state["h"].reshape(*state["h"].shape[:-1], 1, -1)).reshape(state["h"].shape)
        flat = ops.sigmoid(inputs[2].ravel()).reshape(heads.shape)
        memory = jnp.sin(vectors["decay"]) * state["memory"] + jax.nn.softmax(flat + heads)[..., :2]
        return {"h": state["h"], "memory": memory}


class MemoryCell(rnnkit.Cell):
    """It is linear, with a matrix and a complex vector as its state, no `h`, and weights of every rank."""

    gates = 2

    def state_features(self):
        return {"memory": (2, self.features), "wave": 3}

    def initial_state(self):
        return {"wave": 1j}

    def side_features(self):
        return {"gap": 1, "keys": 2}

    def weights(self, in_features):
        return {
            "kernel": rnnkit.Weight("kernel", (in_features, self.features), 2),
            "bias": rnnkit.Weight("bias", (self.features,), 2),
            "rates": rnnkit.Weight("elementwise", (2, 2, self.features), init=jax.nn.initializers.normal(1)),
            "turn": rnnkit.Weight("ones", ()),
            "write": rnnkit.Weight("kernel", (2, 3)),
            "read": rnnkit.Weight("kernel", (3, self.features)),
        }

    def update(self, state, inputs, vectors, ops):
        values, _, gap, keys = inputs
        decay = jax.nn.sigmoid(vectors["rates"].sum(-3)) * jnp.exp(-gap * gap)[..., None]
        return {
            "memory": decay * state["memory"] + keys[..., None] * values[..., None, :],
            "wave": (0.5 + 0.3j) * vectors["turn"] * state["wave"] + ops.dot("write", keys, 1)[0],
        }

    def output(self, state, inputs, vectors, ops):
        return ops.tanh(ops.dot("read", state["wave"], 1)[0].imag) + inputs[1] * state["memory"].sum(-2)
