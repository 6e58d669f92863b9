"""Measures what each option adds to a training step, and what `checkpoint_every` costs and saves."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

import rnnkit
from benchmarks import timing
from benchmarks.other_libraries import FLAX_UNROLLS, with_flax
from benchmarks.workloads import KEY, LAYERS, Compiled, Shape, with_rnnkit
from rnnkit.cells import Gates, State, Weights

OPTIONS: dict[str, dict[str, Any]] = {
    "Dropout by step": {"input_dropout_rate": 0.2},
    "By sequence": {"input_dropout_rate": 0.2, "dropout_mode": "sequence"},
    "Recurrent": {"recurrent_dropout_rate": 0.2},
    "Weight": {"weight_dropout_rate": 0.2},
    "Zoneout": {"zoneout_rate": 0.2},
    "Truncation": {"truncate_every": 16},
    "LayerNorm": {"layer_norm": True},
}


class UsersLSTMCell(rnnkit.Cell):
    gates = 4

    def state_features(self) -> dict[str, int]:
        return {"h": self.features, "c": self.features}

    def update(self, state: State, inputs: Gates, vectors: Weights, ops: rnnkit.Ops) -> State:
        i, f, g, o = map(jnp.add, inputs, ops.dot("recurrent_kernel", state["h"], 4))
        c = ops.sigmoid(f) * state["c"] + ops.sigmoid(i) * ops.tanh(g)
        return {"h": ops.sigmoid(o) * ops.tanh(c), "c": c}


class FlaxLayerNormLSTMCell(nn.OptimizedLSTMCell):
    """The equations of `LSTMCell(layer_norm=True)`, with one fused matmul for each product."""

    @nn.compact
    def __call__(self, carry: tuple[Array, Array], inputs: Array) -> tuple[tuple[Array, Array], Array]:
        c, h = carry
        from_x = nn.LayerNorm(1e-5)(nn.Dense(4 * self.features, use_bias=False)(inputs))
        from_h = nn.LayerNorm(1e-5, use_bias=False)(nn.Dense(4 * self.features, use_bias=False)(h))
        i, f, g, o = jnp.split(from_x + from_h, 4, axis=-1)
        c = nn.sigmoid(f) * c + nn.sigmoid(i) * nn.tanh(g)
        h = nn.sigmoid(o) * nn.tanh(nn.LayerNorm(1e-5)(c))
        return (c, h), h


def table(shapes: list[Shape], rounds: int) -> Iterator[list[str]]:
    """Each time is divided by the plain layer's. The last column divides Flax's LayerNorm time by ours."""
    columns = ["Mask", "Resets", *OPTIONS, "A user's LSTM"]
    yield ["Cell", "T, B, in, H", *columns, "Flax's LayerNorm / ours"]
    for cell in LAYERS:
        for shape in shapes:
            times = timing.race(_variants(cell, shape), rounds)
            ratios = [
                timing.ratio(times[name], times["plain"]) if name in times else None for name in columns
            ]
            flax = [timing.ratio(times[name], times["LayerNorm"]) for name in times if "flax" in name]
            yield [cell, str(shape), *map(timing.show, [*ratios, min(flax, default=None)])]


def _variants(cell: str, shape: Shape) -> dict[str, Compiled]:
    rnn, chance = LAYERS[cell](shape.width), np.random.default_rng(0).random((shape.batch, shape.steps))
    variants = {
        "plain": with_rnnkit(rnn, shape, True),
        "Mask": with_rnnkit(rnn, shape, True, mask=chance > 0.05),
        "Resets": with_rnnkit(rnn, shape, True, resets=chance < 0.05),
    }
    for name, options in OPTIONS.items():
        variants[name] = with_rnnkit(LAYERS[cell](shape.width, **options), shape, True, key=KEY)
    if cell == "LSTM":
        variants["A user's LSTM"] = with_rnnkit(rnnkit.RNN(UsersLSTMCell(shape.width)), shape, True)
        for unroll in FLAX_UNROLLS:
            variants[f"flax {unroll}"] = with_flax(FlaxLayerNormLSTMCell, shape, True, unroll)
    return variants


def checkpointing_table(shapes: list[Shape], rounds: int) -> Iterator[list[str]]:
    """Compares training without and with `checkpoint_every=100`."""
    yield [
        "Cell",
        "T, B, in, H",
        "Plain, µs a step",
        "Plain, MB",
        "Time with / without",
        "Memory with / without",
    ]
    for cell in LAYERS:
        for shape in shapes:
            rnn = LAYERS[cell](shape.width)
            plain = with_rnnkit(rnn, shape, True)
            saving = with_rnnkit(dataclasses.replace(rnn, checkpoint_every=100), shape, True)
            times = timing.race({"plain": plain, "saving": saving}, rounds)
            figures = (
                1e6 * float(np.median(times["plain"])) / shape.steps,
                plain.temporary_bytes / 1e6,
                timing.ratio(times["saving"], times["plain"]),
                saving.temporary_bytes / plain.temporary_bytes,
            )
            yield [cell, str(shape), *map(timing.show, figures)]
