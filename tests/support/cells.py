"""Cells as users would write them. The sLSTM is the manual's own."""

import dataclasses
import pathlib
import re

import jax
import jax.numpy as jnp

import rnnkit

_page = (pathlib.Path(__file__).parents[2] / "docs" / "cells.md").read_text(encoding="utf-8")
exec(re.search(r"^```python\n(.*?)^```", _page, re.DOTALL | re.MULTILINE)[1], globals())
SLSTMCell = globals()["SLSTMCell"]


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
