"""Checks every path on the device that JAX finds, then times it. It takes a few minutes on a GPU.

Each path is checked against the float64 oracle for values and gradients, for 100 identical repeats, and for
agreement between two processes. Every case runs in a process of its own with a time limit, because a bad
kernel launch ends its process. Results are printed, and appended to a file of JSON lines, as they come.
"""

import argparse
import concurrent.futures
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
HALVES = "bfloat16", "float16"

CELLS, KERNEL_TYPES = ("lstm", "gru"), ("tf32", *HALVES)
# The arguments of check_device.py. A case without a width gets one that suits the device.
CHECKS: list[tuple[str, ...]] = [
    *(("cudnn", "lstm", dtype) for dtype in ("float32", "tf32")),
    *(("xla", cell, dtype) for cell in CELLS for dtype in ("float32", "tf32", *HALVES)),
    *(("xla", cell, dtype) for cell in ("gru_before", "tanh") for dtype in ("float32", "bfloat16")),
    *(
        (*case, layout)
        for case in (
            ("cudnn", "lstm", "float32", "64"),
            ("xla", "lstm", "float32", "64"),
            ("pallas", "lstm", "tf32", "200"),
        )
        for layout in ("time_major", "transposed")
    ),
    *(("reference", "lstm", dtype) for dtype in ("float32", *HALVES)),
    # One block, a padded cluster and the largest; then every other size of cluster; then each tuning.
    *(
        ("pallas", cell, dtype, width)
        for width in ("64", "200", "512")
        for cell in CELLS
        for dtype in KERNEL_TYPES
    ),
    *(("pallas", "lstm", "tf32", width) for width in ("128", "192", "320", "384", "448")),
    *(
        ("pallas", "lstm", "tf32", "256", tuning)
        for tuning in ("wide_rows", "fill_registers", "approximate_tanh")
    ),
]
SHAPES = {
    "kernels": [f"256,64,{width},{width}" for width in (64, 128, 192, 256, 384, 512)],
    # cuDNN is persistent at the first width, and launches kernels at every step at the second.
    "race": ["256,32,128,128", "256,32,512,512"],
    # The second has more clusters than the GPU can run at once.
    "tunings": ["256,64,256,256", "256,256,256,256"],
}
TOY_SHAPES = ["9,2,4,8"]
RACES = [(kind, cell, dtype) for kind in SHAPES for dtype in ("float32", *HALVES) for cell in ("LSTM", "GRU")]


class Session:
    """Runs cases until a deadline, and records their results."""

    def __init__(self, out: Path, seconds: float, case_seconds: float, strict: bool) -> None:
        self._out, self._deadline, self._case_seconds = out, time.monotonic() + seconds, case_seconds
        self._strict, self.problems = strict, 0

    def run(self, *arguments: str) -> tuple[str, str | None]:
        """What a Python process printed, and what went wrong, if anything."""
        limit = min(self._case_seconds, self._deadline - time.monotonic())
        if limit <= 0:
            return "", "not started: the time was up"
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        try:
            done = subprocess.run(
                [sys.executable, *arguments], env=environment, capture_output=True, timeout=limit
            )
        except subprocess.TimeoutExpired as expired:
            return (expired.stdout or b"").decode(), f"stopped after {limit:.0f} seconds"
        error = f"exit status {done.returncode}: {done.stderr.decode(errors='replace')[-1500:]}"
        return done.stdout.decode(), error if done.returncode else None

    def record(self, result: dict[str, Any]) -> None:
        missing = "refused" in result or not {"torch", "pallas"}.isdisjoint(result.get("absent", ()))
        self.problems += bool(result.get("errors") or (self._strict and missing))
        line = json.dumps(result)
        print(line, flush=True)
        with self._out.open("a", encoding="utf-8") as file:
            print(line, file=file)


def check(session: Session, case: tuple[str, ...], width: int) -> dict[str, Any]:
    result, outputs = {"check": " ".join(case)}, []
    arguments = case if len(case) > 3 else (*case, str(width))
    for _ in range(2):
        output, error = session.run(str(ROOT / "tests" / "gpu" / "check_device.py"), *arguments)
        if error:
            return {**result, "errors": error}
        outputs.append(json.loads(output.splitlines()[-1]))
        if "refused" in outputs[0]:
            return result | outputs[0]
    if outputs[0].pop("digest") != outputs[1]["digest"]:
        return {**result, "errors": "two processes disagree"}
    return {**result, "passed": True, **outputs[0]}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hardware", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("hardware.jsonl"), help="results are appended here")
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="cases whose name has this, such as 'check xla'"
    )
    parser.add_argument("--seconds", type=float, default=460, help="the limit for everything")
    parser.add_argument("--case-seconds", type=float, default=90, help="the limit for one process")
    parser.add_argument(
        "--require-gpu", action="store_true", help="fail if the GPU, a path or a peer is missing"
    )
    options = parser.parse_args()
    checks = [case for case in CHECKS if options.only in " ".join(("check", *case))]
    races = [case for case in RACES if options.only in " ".join(case)]
    if not checks and not races:
        parser.error(f"no case has {options.only!r} in its name; names are like 'check xla gru float16'")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    session = Session(options.out, options.seconds, options.case_seconds, options.require_gpu)

    report, error = session.run("-m", "rnnkit")
    session.record({"machine": report, "errors": error})
    toy = "platform='cuda'" not in report
    if toy and options.require_gpu:
        sys.exit("error: JAX found no NVIDIA GPU")
    # Checks spend their time compiling, so they share the device. Races have it to themselves.
    with concurrent.futures.ThreadPoolExecutor(min(9, os.cpu_count() or 1)) as pool:
        futures = [pool.submit(check, session, case, 8 if toy else 64) for case in checks]
        for future in concurrent.futures.as_completed(futures):
            session.record(future.result())
    for kind, *case in races:
        output, error = session.run(
            "-m", "benchmarks.paths", kind, *case, *(TOY_SHAPES if toy else SHAPES[kind])
        )
        results = [
            json.loads(line) for line in output.splitlines() if line.startswith("{") and line.endswith("}")
        ]
        for result in results + [{"errors": error}] * bool(error):
            session.record({kind: " ".join(case), **result})
    print(f"{session.problems} results with errors{', at toy sizes because there is no GPU' * toy}")
    return int(session.problems > 0)


if __name__ == "__main__":
    sys.exit(main())
