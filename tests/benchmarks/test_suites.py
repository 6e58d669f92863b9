"""The suites of `python -m benchmarks`."""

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


@pytest.mark.slow
@pytest.mark.parametrize("suite", ["options", "checkpointing", "randomness"])
def test_a_suite_prints_a_table_with_a_row_for_each_cell(suite):
    assert [row[0] for row in benchmark(suite)[1]] == ["LSTM", "GRU"]


@pytest.mark.slow
def test_the_race_gives_a_table_and_a_chart(tmp_path):
    _, rows = benchmark("--chart", tmp_path / "chart.png")
    assert rows[0][:3] == ["Training", "Flax", "3"]
    assert {row[0] for row in rows} >= {"Forward", "Training through Linen", "One jitted `step` at B=1"}
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_the_table_has_geometric_means_and_names_the_worst_case():
    ratios = {"a": 8, "b": 0.5, "c": 2}
    _, row = report.table(report.Measurement("Work", "Peer", *case) for case in ratios.items())
    assert row == ["Work", "Peer", "3", "2.00", "0.50", "1", "b"]
