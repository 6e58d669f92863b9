"""The benchmark runs at toy size. No test asserts a time."""

import json
import pathlib
import subprocess
import sys

import pytest

from benchmarks import report


def benchmark(*arguments):
    """The header and the rows."""
    command = [sys.executable, "-m", "benchmarks", *arguments, "--shapes", "5,5,3,4", "--rounds", "1"]
    output = subprocess.check_output(command, cwd=pathlib.Path(__file__).parents[2], text=True)
    header, _, *rows = (line[2:-2].split(" | ") for line in output.splitlines() if line.startswith("|"))
    assert all(len(row) == len(header) and float(row[3]) >= 0 for row in rows)
    return header, rows


@pytest.mark.parametrize("suite", ["options", "checkpointing", "randomness"])
def test_a_suite_prints_a_table_with_a_row_for_each_cell(suite):
    assert [row[0] for row in benchmark(suite)[1]] == ["LSTM", "GRU"]


def test_the_race_gives_a_table_and_a_chart(tmp_path):
    _, rows = benchmark("--chart", tmp_path / "chart.png")
    assert rows[0][:3] == ["Training", "Flax", "3"]
    assert {row[0] for row in rows} >= {"Forward", "Training through Linen", "One jitted `step` at B=1"}
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_the_table_has_geometric_means_and_names_the_worst_case():
    ratios = {"a": 8, "b": 0.5, "c": 2}
    _, row = report.table(report.Measurement("Work", "Peer", *case) for case in ratios.items())
    assert row == ["Work", "Peer", "3", "2.00", "0.50", "1", "b"]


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
