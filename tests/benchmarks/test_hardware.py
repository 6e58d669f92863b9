"""`python -m benchmarks.hardware`, on a CPU."""

import json
import pathlib
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def hardware(tmp_path, *arguments):
    command = [sys.executable, "-m", "benchmarks.hardware", "--out", tmp_path / "results", *arguments]
    status = subprocess.run(command, cwd=pathlib.Path(__file__).parents[2]).returncode
    return status, [json.loads(line) for line in (tmp_path / "results").read_text().splitlines()][1:]


def test_the_hardware_command_checks_and_races_at_toy_sizes(tmp_path):
    assert hardware(tmp_path, "--only", "xla gru bfloat16") == (
        0,
        [{"check": "xla gru bfloat16", "passed": True}],
    )
    status, (*_, training, forward) = hardware(tmp_path, "--only", "race GRU float32")
    assert (status, training["pass"], forward["pass"]) == (0, "training", "forward")
    assert training["ms"].keys() >= {"xla", "xla, capture_loops", "xla, cudnn_matmuls", "flax"}


def test_the_hardware_command_reports_a_case_that_overruns(tmp_path):
    status, results = hardware(tmp_path, "--only", "xla gru bfloat16", "--case-seconds", "0.1")
    assert (status, results) == (1, [{"check": "xla gru bfloat16", "errors": "stopped after 0 seconds"}])


def test_the_hardware_command_says_that_the_kernels_cannot_run_on_a_cpu(tmp_path):
    status, (result,) = hardware(tmp_path, "--only", "check pallas gru bfloat16 64")
    assert (status, result.keys()) == (0, {"check", "refused"})
    status, (*_, dense, ragged) = hardware(tmp_path, "--only", "kernels GRU float32")
    assert (status, dense["pass"], ragged["pass"]) == (0, "training", "ragged training")
    assert ragged["ms"].keys() == dense["ms"].keys() >= {"xla"}
    assert "pallas" in ragged["absent"]
