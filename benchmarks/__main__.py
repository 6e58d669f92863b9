"""Times rnnkit and its peers in turns, on the device that JAX finds, and prints Markdown tables.

Each case is printed on standard error as it ends. A run that is interrupted prints the tables so far.
"""

import argparse
import functools
import importlib.metadata
import importlib.util
import itertools
import os
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
os.environ["KERAS_BACKEND"] = "jax"

import jax

import rnnkit
from benchmarks import comparison, models, options, reinforcement, report
from benchmarks.cases import BUDGET, Case, Suite
from benchmarks.peak import CORES
from benchmarks.workloads import Shape, with_rnnkit

TABLES = {
    "peers": comparison.SUITES,
    "options": options.SUITES,
    "models": models.SUITES,
    "lengths": models.LENGTHS,
    "reinforcement": reinforcement.SUITES,
}
LAYOUTS: dict[str, Any] = {
    "options": functools.partial(report.summary, costs=True),
    "lengths": report.grid,
    "reinforcement": report.grid,
}
PACKAGES = {
    "Flax": "flax",
    "Keras": "keras",
    "PyTorch": "torch",
    "onnxruntime": "onnxruntime",
    "OpenVINO": "openvino",
    "xlstm": "xlstm",
}


def parse_shape(text: str) -> Shape:
    sizes = text.split(",")
    if len(sizes) != 4 or not all(size.strip().isdecimal() and int(size) for size in sizes):
        raise argparse.ArgumentTypeError(f"expected four positive sizes, T,B,IN,H, got {text!r}")
    return Shape(*map(int, sizes))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmark", description=__doc__)
    listing = "; ".join(f"{table} ({', '.join(suites)})" for table, suites in TABLES.items())
    parser.add_argument("names", nargs="*", default=["peers"], help=f"tables, or suites of them: {listing}")
    shapes = parser.add_mutually_exclusive_group()
    shapes.add_argument("--random", type=int, metavar="N", help="draw N shapes for each suite")
    shapes.add_argument("--shapes", nargs="+", type=parse_shape, metavar="T,B,IN,H", help="run these instead")
    parser.add_argument("--seed", type=int, default=0, help="of the draw")
    parser.add_argument("--budget", type=float, default=BUDGET, help="T is cut to fit this much work")
    layers = {layer for suites in TABLES.values() for suite in suites.values() for layer in suite.layers}
    parser.add_argument("--layers", nargs="+", choices=sorted(layers), default=layers, help="only these")
    parser.add_argument("--peers", nargs="+", choices=PACKAGES, help="by default, all that are installed")
    parser.add_argument("--rounds", type=int, default=5, help="slow cases get fewer")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the peers table into this image")
    arguments = parser.parse_args()
    if unknown := set(arguments.names).difference(TABLES, *TABLES.values()):
        parser.error(f"there is no table or suite {min(unknown)!r}; choose from {listing}")
    counts = arguments.rounds, arguments.budget, 1 if arguments.random is None else arguments.random
    if not all(count >= 1 for count in counts) or arguments.seed < 0:
        parser.error("--rounds, --budget and --random must be at least 1, and --seed at least 0")
    if arguments.chart and not (
        {"peers", *TABLES["peers"]} & set(arguments.names) and arguments.chart.parent.is_dir()
    ):
        parser.error("--chart needs a suite of the peers table, and a file in a folder that exists")
    usable = [peer for peer, package in PACKAGES.items() if importlib.util.find_spec(package)]
    if jax.default_backend() != "cpu":
        usable = [peer for peer in usable if peer in ("Flax", "Keras", "PyTorch")]
    arguments.peers = arguments.peers or usable
    if missing := set(arguments.peers).difference(usable):
        parser.error(f"{min(missing)} is not installed (see the peers extra), or cannot run on this device")
    return arguments


def cases_of(suite: Suite, arguments: argparse.Namespace) -> list[Case]:
    """The layers take turns on drawn shapes. Every layer runs each named shape."""
    layers = [layer for layer in suite.layers if layer in arguments.layers]
    if named := arguments.shapes or suite.shapes:
        pairs = [(layer, suite.fixed(shape)) for shape in named for layer in dict.fromkeys(layers)]
    else:
        shapes = suite.draw(arguments.random or suite.count, arguments.seed, arguments.budget)
        pairs = list(zip(itertools.cycle(layers), shapes))
    return [Case(*pair, arguments.rounds, frozenset(arguments.peers)) for pair in pairs]


def main() -> int:
    arguments = parse_arguments()
    packages = ["jax", *(PACKAGES[peer] for peer in arguments.peers)]
    versions = ", ".join(f"{package} {importlib.metadata.version(package)}" for package in packages)
    print(f"{jax.devices()[0].device_kind}, {CORES} cores; {versions}", flush=True)
    first = with_rnnkit(rnnkit.Elman(2), Shape(2, 1, 2, 2), True).compile_seconds()
    print(f"The first compilation in the process, which no row counts, took {first:.2f} s.", flush=True)

    results: dict[tuple[str, str], list[report.Measurement]] = {}
    queue = []
    for table, suites in TABLES.items():
        for name, suite in suites.items():
            if {table, name} & set(arguments.names):
                cases, results[table, name] = cases_of(suite, arguments), []
                queue += [(index / len(cases), table, name, case) for index, case in enumerate(cases)]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    start, status = time.perf_counter(), 0
    # The suites advance together, so that a run which is cut short has cases for every row.
    for _, table, name, case in sorted(queue, key=lambda entry: entry[0]):
        try:
            print(f"[{time.perf_counter() - start:.0f} s] {name}: {case}", file=sys.stderr)
            for measurement in TABLES[table][name].measure(case):
                print(f"    {measurement}", file=sys.stderr)
                results[table, name].append(measurement)
        except KeyboardInterrupt:
            print(f"Interrupted at {name}: {case}. The tables are incomplete.")
            status = 130
            break
        except Exception:  # One case's failure must not lose the others' results.
            traceback.print_exc()
            print(f"Failed at {name}: {case}. The tables lack some of its results.")
            status = 1
    for table, suites in TABLES.items():
        if measurements := [m for name in suites for m in results.get((table, name), [])]:
            print(f"\n{report.markdown(LAYOUTS.get(table, report.summary)(measurements))}", flush=True)
            if table == "peers" and arguments.chart:
                report.chart(measurements, arguments.chart)
    return status


if __name__ == "__main__":
    sys.exit(main())
