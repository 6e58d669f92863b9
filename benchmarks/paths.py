"""Races every path and compiler option against Flax and PyTorch, for `python -m benchmarks.hardware`.

Usage: python -m benchmarks.paths CELL DTYPE T,B,IN,H... It prints one line of JSON for each shape and pass.
"""

import concurrent.futures
import functools
import json
import statistics
import sys
from collections.abc import Callable
from typing import Any

import rnnkit
from benchmarks import timing
from benchmarks.contestants import LAYERS, Shape, with_flax, with_rnnkit, with_torch
from rnnkit.backends import Refusal

ROUNDS = 5


def builders(cell: str, dtype: str, shape: Shape, train: bool) -> dict[str, Callable[[], Any]]:
    def ours(implementation: str, **options: bool) -> Callable[[], Any]:
        rnn = LAYERS[cell](shape.width, dtype=dtype, implementation=implementation)
        return functools.partial(with_rnnkit, rnn, shape, train, rnnkit.compiler_options(**options))

    return {
        "xla": ours("xla"),
        "xla, capture_loops": ours("xla", capture_loops=True),
        "xla, cudnn_matmuls": ours("xla", cudnn_matmuls=True),
        "cudnn": ours("cudnn"),
        "flax": functools.partial(with_flax, cell, shape, train, 1, dtype),
        "flax, unroll 8": functools.partial(with_flax, cell, shape, train, 8, dtype),
        "torch": functools.partial(with_torch, cell, shape, train, dtype),
    }


def main(cell: str, dtype: str, *sizes: str) -> None:
    cases = [(Shape(*map(int, text.split(","))), train) for text in sizes for train in (True, False)]
    # Compiling takes longer than racing, and runs in parallel. All of it ends before any race.
    with concurrent.futures.ThreadPoolExecutor() as pool:
        built = [
            {name: pool.submit(build) for name, build in builders(cell, dtype, *case).items()}
            for case in cases
        ]
    for (shape, train), futures in zip(cases, built, strict=True):
        errors = {name: error for name, future in futures.items() if (error := future.exception())}
        contestants = {
            name: future.result()
            for name, future in futures.items()
            if name not in errors and future.result()
        }
        times = timing.race(contestants, ROUNDS)
        fused = contestants.get("xla, cudnn_matmuls")
        result = {
            "shape": str(shape),
            "pass": "training" if train else "forward",
            "ms": {name: round(1e3 * statistics.median(samples), 3) for name, samples in times.items()},
            "time over xla's": {
                name: round(timing.ratio(samples, times["xla"]), 2) for name, samples in times.items()
            },
            "cudnn fusions": fused.text().count("__cudnn$fusion") if fused else None,
            "errors": {
                name: repr(error)[:300] for name, error in errors.items() if not isinstance(error, Refusal)
            },
        }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
