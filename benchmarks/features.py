"""What each feature and interface costs, as time over that of the plain functional layer."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import rnnkit.linen
from benchmarks import timing
from benchmarks.contestants import FLAX_CELLS, KEY, LAYERS, Compiled, Shape, compile_work, with_rnnkit


def table(shapes: list[Shape], rounds: int) -> Iterator[list[str]]:
    """The header, then a row for each case: a training step, and in the last column one `step`."""
    for index, (cell, shape) in enumerate((cell, shape) for cell in LAYERS for shape in shapes):
        times = timing.race(_training(cell, shape), rounds)
        plain = times.pop("plain")
        if index == 0:
            yield ["Cell", "T, B, in, H", *times, "`step` / Flax's cell"]
        steps = timing.race(_one_step(cell, shape), rounds)
        ratios = [
            *(timing.ratio(variant, plain) for variant in times.values()),
            timing.ratio(*steps.values()),
        ]
        yield [cell, str(shape), *(f"{ratio:.2f}" for ratio in ratios)]


def _training(cell: str, shape: Shape) -> dict[str, Compiled]:
    def functional(options: dict[str, Any], **arrays: Any) -> Compiled:
        return with_rnnkit(LAYERS[cell](shape.width, **options), shape, True, **arrays)

    rng = np.random.default_rng(0)
    module = getattr(rnnkit.linen, cell)(shape.width)
    variants = {
        "plain": functional({}),
        "Linen": compile_work(module.apply, module.init(KEY, shape.data()), shape, True),
        "Lengths": functional({}, seq_lengths=rng.integers(shape.steps // 5, shape.steps + 1, shape.batch)),
        "Resets": functional({}, resets=rng.random((shape.batch, shape.steps)) < 0.05),
        "bfloat16": functional({"dtype": "bfloat16"}),
        "float16": functional({"dtype": "float16"}),
        '`"reference"`': functional({"implementation": "reference"}),
    }
    try:
        from flax import nnx
    except ImportError:  # Some pairs of Flax and JAX have no NNX.
        return variants
    layer = getattr(rnnkit.nnx, cell)(shape.inputs, shape.width, rngs=nnx.Rngs(0))
    return {"NNX": compile_work(lambda layer, xs: layer(xs), layer, shape, True)} | variants


def _one_step(cell: str, shape: Shape) -> dict[str, Compiled]:
    rnn, flax_cell, x = LAYERS[cell](shape.width), FLAX_CELLS[cell](shape.width), shape.data()[:, 0]
    flax_carry = flax_cell.initialize_carry(KEY, x.shape)
    return {
        "ours": Compiled(rnn.step, rnn.init(KEY, shape.inputs), rnn.initialize_carry(shape.batch), x),
        "flax": Compiled(flax_cell.apply, jax.jit(flax_cell.init)(KEY, flax_carry, x), flax_carry, x),
    }
