"""Measures what dropout and the ledger add to a training step under `jit`, as a ratio of times."""

from collections.abc import Iterator
from typing import Any

import jax
from jax import Array

from benchmarks import timing
from benchmarks.workloads import KEY, LAYERS, Compiled, Shape, compile_work, with_rnnkit
from rnnkit import rng


def table(shapes: list[Shape], rounds: int) -> Iterator[list[str]]:
    """Two layers, each with dropout on its input. The ledger's baseline is a key made by `fold_in`."""
    yield ["Cell", "T, B, in, H", "Dropout", "Ledger"]
    for cell in LAYERS:
        for shape in shapes:
            times = timing.race(_variants(cell, shape), rounds)
            ratios = (
                timing.ratio(times["dropout"], times["plain"]),
                timing.ratio(times["ledger"], times["dropout"]),
            )
            yield [cell, str(shape), *(f"{ratio:.2f}" for ratio in ratios)]


def _variants(cell: str, shape: Shape) -> dict[str, Compiled]:
    rnn = LAYERS[cell](shape.width, num_layers=2, input_dropout_rate=0.2, dropout_rate=0.2)
    params = rnn.init(KEY, shape.inputs)

    def with_key(params: Any, xs: Array, step: Array) -> Array:
        return rnn.apply(params, xs, key=jax.random.fold_in(KEY, step))[1]

    @rng.jit
    def block(stream: rng.Stream, params: Any, xs: Array) -> Array:
        return rnn.apply(params, xs, key=stream.next("layers"))[1]

    def with_stream(params: Any, xs: Array, step: Array) -> Array:
        return block(rng.Stream(0, step), params, xs)

    return {
        "plain": with_rnnkit(LAYERS[cell](shape.width, num_layers=2), shape, True),
        "dropout": compile_work(with_key, params, shape, True, 1),
        "ledger": compile_work(with_stream, params, shape, True, 1),
    }
