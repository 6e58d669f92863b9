"""The suites of `python -m benchmarks`."""

import importlib.util
import pathlib
import signal
import subprocess
import sys

import numpy as np
import pytest

import rnnkit
from benchmarks import cases, onnx_runtimes, report, timing, workloads

COMMAND = sys.executable, "-m", "benchmarks", "--rounds", "1"
ROOT = pathlib.Path(__file__).parents[2]
TOY = "--shapes", "5,5,3,4"


def rows_of(output):
    return [line[2:-2].split(" | ") for line in output.splitlines() if line.startswith("| ")]


def benchmark(*arguments):
    """The work and the baseline of each row."""
    return {
        tuple(row[:2])
        for row in rows_of(subprocess.check_output([*COMMAND, *arguments], cwd=ROOT, text=True))
    }


@pytest.mark.slow
def test_the_peers_give_a_table_and_a_chart(tmp_path):
    rows = benchmark("peers", *TOY, "--layers", "GRU", "--chart", tmp_path / "chart.png")
    assert rows >= {
        ("Training", "Flax"),
        ("One jitted `step`, B = 1", "Flax"),
        ("Forward, a `lax.scan` of `step`", "Flax"),
        ("Training, H ≥ 256 and B ≥ 16", "The cores' FMA peak"),
    }
    assert (("Forward, without padding", "OpenVINO") in rows) == bool(importlib.util.find_spec("openvino"))
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_options_give_a_table():
    works = {work for work, _ in benchmark("options", *TOY, "--layers", "LSTM", "stacked LSTM")}
    assert works >= {"LayerNorm", "A user's LSTM", "The ledger", "Linen", "`step` without `jit`, extra time"}


@pytest.mark.slow
def test_the_newer_models_agree_with_their_peers_and_give_two_tables():
    rows = benchmark("models", "lengths", *TOY)
    assert rows >= {
        ("Training `MinGRU`", "`lax.scan`"),
        ("Compiling training `MinGRU`", "`lax.associative_scan`"),
        ("Training `LRU`", "`lax.associative_scan`"),
        ("Forward `linear_scan`", "`lax.scan`"),
        ("Training `ConvLSTM`", "Flax"),
        ("checkpointed LSTM", "B, in, H = 5, 3, 4"),
    }
    assert (("Training `SLSTM`, 4 heads", "xlstm") in rows) == bool(importlib.util.find_spec("xlstm"))


@pytest.mark.slow
def test_a_run_that_is_stopped_prints_the_cases_that_it_finished():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, "eager", "--random", "500"], cwd=ROOT, **pipes) as process:
        next(line for line in process.stderr if "eager: GRU" in line)  # The second case has begun.
        process.send_signal(signal.SIGTERM)
        output, _ = process.communicate()
    assert process.returncode == 130
    assert "incomplete" in output
    assert 1 <= int(rows_of(output)[1][2]) < 500


@pytest.mark.slow
@pytest.mark.parametrize("peer", ["onnxruntime", "openvino"])
def test_a_runtime_is_raced_only_if_it_gives_our_outputs(peer):
    pytest.importorskip(peer)
    rnn, shape = rnnkit.LSTM(4, bidirectional=True), workloads.Shape(5, 5, 3, 4)
    ours = workloads.with_rnnkit(rnn, shape, False, seq_lengths=shape.lengths())
    model = onnx_runtimes.of_sequences(rnn, *ours.args[:2], shape.lengths(), ours())
    set_up = getattr(onnx_runtimes, f"with_{peer}")
    assert set_up(model)
    with pytest.raises(AssertionError, match="does not compute what rnnkit does"):
        set_up(model._replace(expected=model.expected + 1e-3))


@pytest.mark.parametrize("seed", range(5))
def test_the_budget_shortens_sequences_and_keeps_every_other_size(seed):
    suite = cases.Suite(list, 24)
    free, cut = (np.array(list(suite.draw(24, seed, budget))) for budget in (np.inf, cases.BUDGET))
    assert (free.min(0) >= [10, 1, 16, 16]).all()
    assert (free.max(0) <= [2000, 128, 1024, 1024]).all()
    assert (free.min(0) <= [13, 1, 19, 19]).all()
    assert (free.max(0) >= [1600, 104, 860, 860]).all()
    np.testing.assert_array_equal(cut[:, 1:], free[:, 1:])
    steps, batch, inputs, width = cut.T
    step_work = (batch + 16) * (inputs + width) * (width + 64)
    assert ((steps * step_work <= cases.BUDGET) | (steps == 10)).all()
    assert (((steps + 1) * step_work > cases.BUDGET) | (steps == free[:, 0])).all()


def test_a_race_reports_the_fastest_way_and_cuts_the_rounds_of_slow_work(monkeypatch):
    clock = []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: sum(clock))
    monkeypatch.setattr(timing, "wait_until_idle", lambda: None)

    def taking(seconds):
        return lambda: clock.append(seconds)

    quick = timing.race({"ours": taking(0.002), "peer": [taking(0.009), taking(0.004)]}, 7)
    assert quick == {"ours": pytest.approx([0.002] * 7), "peer": pytest.approx([0.004] * 7)}
    assert timing.race({"peer": [taking(5), taking(1)]}, 7) == {"peer": pytest.approx([1] * 3)}
    assert clock.count(5) == 2


def test_a_table_has_geometric_means_and_names_the_worst_case():
    measurements = [report.Measurement("Work", "Peer", *case) for case in {"a": 8, "b": 0.5, "c": 2}.items()]
    assert list(report.summary(measurements))[1] == ["Work", "Peer", "3", "2.00", "0.50", "b"]
    differences = [measurement._replace(unit="µs") for measurement in measurements]
    assert list(report.summary(differences, costs=True))[1][3:] == ["3.50 µs", "8.00 µs", "a"]
