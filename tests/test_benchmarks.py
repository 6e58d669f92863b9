"""The benchmark runs at toy size. No test asserts a time."""

import pathlib
import subprocess
import sys

import pytest


@pytest.mark.parametrize("suite", ["peers", "features", "randomness"])
def test_a_suite_prints_a_table_with_a_row_for_each_cell(suite):
    command = [sys.executable, "-m", "benchmarks", suite, "--shapes", "5,2,3,4", "--rounds", "1"]
    output = subprocess.check_output(command, cwd=pathlib.Path(__file__).parents[1], text=True)
    header, _, *rows = (line.split("|")[1:-1] for line in output.splitlines() if line.startswith("|"))
    assert [row[0].strip() for row in rows[:2]] == ["LSTM", "GRU"]
    assert all(len(row) == len(header) and float(row[3]) > 0 for row in rows)
