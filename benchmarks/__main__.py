"""Times rnnkit and its peers in turns, on the device that JAX finds, and prints a Markdown table."""

import argparse
import functools
import importlib.metadata
import os
import sys
from collections.abc import Iterator
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
os.environ["KERAS_BACKEND"] = "jax"

import jax
import numpy as np

from benchmarks import comparison, options, randomness, reinforcement, report
from benchmarks.workloads import Shape

PEER_SHAPES = (
    "10000,1,16,16 1000,1,32,64 200,1,256,256 256,4,32,32 100,4,128,512 128,8,128,128 256,16,32,32 "
    "35,20,650,650 128,32,128,128 128,32,256,256 10,32,256,1024 64,64,512,512 50,128,64,64"
)
FEW_SHAPES = "1000,1,32,64 256,16,32,32 128,32,128,128 35,20,650,650"
TABLES = {
    "options": (options.table, FEW_SHAPES),
    "checkpointing": (options.checkpointing_table, "10000,1,32,64 100000,1,32,64 10000,16,64,64"),
    "randomness": (randomness.table, FEW_SHAPES),
    "reinforcement": (reinforcement.table, reinforcement.EXAMPLE_SHAPE),
}


def race_peers(shapes: list[Shape], rounds: int, chart: Path | None) -> Iterator[list[str]]:
    measurements = []
    for measurement in comparison.measure(shapes, rounds):
        print(measurement, file=sys.stderr)
        measurements.append(measurement)
    yield from report.table(measurements)
    if chart:
        report.chart(measurements, chart)


def parse_shape(text: str) -> Shape:
    sizes = text.split(",")
    if len(sizes) != 4 or not all(size.strip().isdecimal() and int(size) for size in sizes):
        raise argparse.ArgumentTypeError(f"expected four positive sizes, T,B,IN,H, got {text!r}")
    return Shape(*map(int, sizes))


def draw_shapes(count: int, seed: int) -> list[Shape]:
    """Sizes are log-uniform: T from 20 to 300, B from 1 to 64, inputs from 16 to 512, H from 32 to 650."""
    logs = np.random.default_rng(seed).uniform(
        np.log([20, 1, 16, 32]), np.log([300, 64, 512, 650]), (count, 4)
    )
    return [Shape(*sizes) for sizes in np.exp(logs).round().astype(int).tolist()]


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmark", description=__doc__)
    parser.add_argument("suite", nargs="?", choices=["peers", *TABLES], default="peers")
    parser.add_argument("--shapes", nargs="+", type=parse_shape, metavar="T,B,IN,H")
    parser.add_argument("--random", type=int, default=0, metavar="N", help="race N randomly drawn shapes")
    parser.add_argument("--seed", type=int, default=0, help="for --random")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the peers suite into this image")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.random < 0:
        parser.error("--rounds must be at least 1, and --random at least 0")
    if arguments.chart and (arguments.suite != "peers" or not arguments.chart.parent.is_dir()):
        parser.error("--chart needs the peers suite, and a file in a folder that exists")
    table, usual = TABLES.get(
        arguments.suite, (functools.partial(race_peers, chart=arguments.chart), PEER_SHAPES)
    )
    shapes = [*(arguments.shapes or []), *draw_shapes(arguments.random, arguments.seed)]

    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    versions = ", ".join(
        f"{name} {installed.get(name, 'absent')}" for name in ("jax", "flax", "keras", "torch", "onnxruntime")
    )
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores; {versions}\n")
    for index, row in enumerate(table(shapes or [*map(parse_shape, usual.split())], arguments.rounds)):
        print(f"| {' | '.join(row)} |", flush=True)
        if index == 0:
            print("|---" * len(row) + "|")


if __name__ == "__main__":
    main()
