"""Races every path and compiler option against Flax and PyTorch, for `python -m benchmarks.hardware`.

Usage: python -m benchmarks.paths race|kernels|tunings CELL DTYPE T,B,IN,H...
It prints one line of JSON for each shape and pass.
"""

import concurrent.futures
import dataclasses
import functools
import json
import statistics
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

import rnnkit
from benchmarks import timing
from benchmarks.other_libraries import with_flax, with_torch
from benchmarks.workloads import Compiled, Form, Shape, with_rnnkit
from rnnkit.backends import BACKENDS, Refusal, machine, pallas

ROUNDS = 5


Builders = dict[str, Callable[[], Any]]


def ours(
    cell: str,
    dtype: str,
    shape: Shape,
    train: bool,
    implementation: str,
    *,
    tuning: dict[str, bool] | None = None,
    lengths: np.ndarray | None = None,
    **options: bool,
) -> Callable[[], Any]:
    def build() -> Any:
        rnn = getattr(rnnkit, cell)(shape.width, dtype=dtype, implementation=implementation)
        # The kernels would be refused only once they had been traced.
        if BACKENDS[implementation].platform not in (None, machine.current().platform):
            return None
        with pallas.tuned(**(tuning or {})):
            return with_rnnkit(rnn, shape, train, rnnkit.compiler_options(**options), seq_lengths=lengths)

    return build


def race(cell: str, dtype: str, shape: Shape) -> dict[str, Builders]:
    """The general paths and compiler options. Pallas is left out, since a bad launch ends the process."""

    def builders(train: bool) -> Builders:
        path = functools.partial(ours, cell, dtype, shape, train)
        return {
            "xla": path("xla"),
            "xla, capture_loops": path("xla", capture_loops=True),
            "xla, cudnn_matmuls": path("xla", cudnn_matmuls=True),
            "cudnn": path("cudnn"),
            "flax": functools.partial(with_flax, cell, shape, train, 1, dtype),
            "flax, unroll 8": functools.partial(with_flax, cell, shape, train, 8, dtype),
            "torch": functools.partial(with_torch, cell, shape, train, dtype),
        }

    return {"training": builders(True), "forward": builders(False)}


def kernels(cell: str, dtype: str, shape: Shape) -> dict[str, Builders]:
    """The kernels against PyTorch and the default path. Ragged rows have from a fifth of the steps to all."""
    path = functools.partial(ours, cell, dtype, shape, True)
    lengths = shape.lengths()
    return {
        "training": {
            **{name: path(name) for name in ("pallas", "xla")},
            "torch": functools.partial(with_torch, cell, shape, True, dtype),
        },
        "ragged training": {
            **{name: path(name, lengths=lengths) for name in ("pallas", "xla")},
            "torch": functools.partial(with_torch, cell, shape, True, dtype, Form(lengths=lengths)),
        },
    }


def tunings(cell: str, dtype: str, shape: Shape) -> dict[str, Builders]:
    """The kernels as they are by default, and with each choice forced."""
    path = functools.partial(ours, cell, dtype, shape, True, "pallas")
    choices = [{"wide_rows": False}, *({field.name: True} for field in dataclasses.fields(pallas.Tuning))]
    return {
        "training": {"pallas": path(), **{f"pallas, {choice}": path(tuning=choice) for choice in choices}}
    }


KINDS = {kind.__name__: kind for kind in (race, kernels, tunings)}


def _built(build: Callable[[], Any]) -> Any:
    """Returns once XLA has compiled the function."""
    if isinstance(run := build(), Compiled):
        run.compile_seconds()
    return run


def main(caught: list[warnings.WarningMessage], kind: str, cell: str, dtype: str, *sizes: str) -> None:
    shapes = [Shape(*map(int, text.split(","))) for text in sizes]
    cases = [(shape, *work) for shape in shapes for work in KINDS[kind](cell, dtype, shape).items()]
    # Compiling takes longer than racing, and runs in parallel. All of it ends before any race.
    with concurrent.futures.ThreadPoolExecutor() as pool:
        built = [
            {name: pool.submit(_built, build) for name, build in builders.items()} for *_, builders in cases
        ]
    for (shape, work, _), futures in zip(cases, built, strict=True):
        runnable, errors = {}, {}
        for name, future in futures.items():
            try:
                if run := future.result():
                    (run[0] if isinstance(run, list) else run)()
                    runnable[name] = run
            except Refusal:
                pass
            except Exception as error:  # One path's failure must not lose the others' results.
                errors[name] = repr(error)[:300]
        times = timing.race(runnable, ROUNDS) if runnable else {}
        baseline, fused = next(iter(futures)), runnable.get("xla, cudnn_matmuls")
        result = {
            "shape": str(shape),
            "pass": work,
            "ms": {name: round(1e3 * statistics.median(samples), 3) for name, samples in times.items()},
            f"time over {baseline}'s": {
                name: round(timing.ratio(times[name], times[baseline]), 2)
                for name in times
                if baseline in times
            },
            "cudnn fusions": fused.executable.as_text().count("__cudnn$fusion") if fused else None,
            "absent": [name for name in futures if name not in runnable and name not in errors],
            "warnings": sorted({str(warning.message)[:200] for warning in caught}),
            "errors": errors,
        }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    # PyTorch warns when it cannot keep its weights in cuDNN's form, which makes a race unfair.
    with warnings.catch_warnings(record=True) as caught:
        main(caught, *sys.argv[1:])
