"""Races every path and compiler option against Flax and PyTorch, for `python -m benchmarks.hardware`.

Usage: python -m benchmarks.paths CELL DTYPE T,B,IN,H... It prints one line of JSON for each shape and pass.
"""

import concurrent.futures
import functools
import json
import statistics
import sys
import warnings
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


def main(caught: list[warnings.WarningMessage], cell: str, dtype: str, *sizes: str) -> None:
    cases = [(Shape(*map(int, text.split(","))), train) for text in sizes for train in (True, False)]
    # Compiling takes longer than racing, and runs in parallel. All of it ends before any race.
    with concurrent.futures.ThreadPoolExecutor() as pool:
        built = [
            {name: pool.submit(build) for name, build in builders(cell, dtype, *case).items()}
            for case in cases
        ]
    for (shape, train), futures in zip(cases, built, strict=True):
        contestants, errors = {}, {}
        for name, future in futures.items():
            try:
                if run := future.result():
                    run()
                    contestants[name] = run
            except Refusal:
                pass
            except Exception as error:  # One path's failure must not lose the others' results.
                errors[name] = repr(error)[:300]
        times = timing.race(contestants, ROUNDS) if contestants else {}
        fused = contestants.get("xla, cudnn_matmuls")
        result = {
            "shape": str(shape),
            "pass": "training" if train else "forward",
            "ms": {name: round(1e3 * statistics.median(samples), 3) for name, samples in times.items()},
            "time over xla's": {
                name: round(timing.ratio(times[name], times["xla"]), 2) for name in times if "xla" in times
            },
            "cudnn fusions": fused.text().count("__cudnn$fusion") if fused else None,
            "absent": [name for name in futures if name not in contestants and name not in errors],
            "warnings": sorted({str(warning.message)[:200] for warning in caught}),
            "errors": errors,
        }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    # PyTorch warns when it cannot keep its weights in cuDNN's form, which makes a race unfair.
    with warnings.catch_warnings(record=True) as caught:
        main(caught, *sys.argv[1:])
