"""Every path and option against the NumPy oracle: outputs, final states and all gradients."""

import numpy as np
import pytest

import rnnkit
from rnnkit.backends.xla import tuning
from tests.support.cells import SLSTMCell
from tests.support.conformance import compare
from tests.support.helpers import LAYERS, normal
from tests.support.pairwise import pairwise

ALL_LAYERS = LAYERS | {"slstm": lambda features, **options: rnnkit.RNN(SLSTMCell(features), **options)}
RATES = "input_dropout_rate", "recurrent_dropout_rate", "weight_dropout_rate", "zoneout_rate"
SHORT, EVEN_WINDOWS, UNEVEN_WINDOWS = (3, 7), (8, 64), (8, 67)
"""Rows and steps. The "xla" path runs the first as one window, and cuts the others into several."""
NATIVE_WINDOWS = (23, 19)
"""The native path cuts these few steps into several windows."""


def inputs(size, dtype=np.float32, *, mask=True, resets=True, lengths=True):
    """`xs, mask, resets, lengths`. The last row is empty, if there are lengths."""
    rows, steps = size
    rng = np.random.default_rng(0)
    return (
        normal(0, rows, steps, 3, dtype=dtype),
        rng.random(size) < 0.8 if mask else None,
        rng.random(size) < 1.5 / steps if resets else None,
        np.array([steps, *rng.integers(steps // 2, steps, rows - 2), 0]) if lengths else None,
    )


@pytest.mark.parametrize("cell", LAYERS)
def test_every_entry_of_every_gradient(cell, implementation):
    rnn = LAYERS[cell](3, reverse=cell in ("gru", "relu"), implementation=implementation)
    mask = np.array([[1, 1, 0, 1, 1], [0, 1, 1, 1, 1]], bool)
    resets = np.array([[1, 0, 1, 0, 0], [0, 0, 1, 0, 1]], bool)
    compare(cell, rnn, normal(0, 2, 5, 2), mask, resets, np.array([5, 4]), every_entry=True)


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("cell", "size", "options", "padded"),
    [
        ("lstm", EVEN_WINDOWS, {}, False),
        ("gru", UNEVEN_WINDOWS, {"reverse": True}, True),
        ("tanh", (1, 5), {"num_layers": 3}, False),
    ],
    ids=["dense", "padded", "one row"],
)
@pytest.mark.parametrize("implementation", ["native", "xla"])
def test_the_default_paths_as_users_compile_them(cell, size, options, padded, implementation):
    compare(
        cell,
        LAYERS[cell](4, implementation=implementation, **options),
        *inputs(size, mask=padded, resets=padded, lengths=padded),
    )


OPTIONS = {
    "direction": (None, "reverse", "bidirectional"),
    "num_layers": (1, 2),
    "use_bias": (True, False),
    "layer_norm": (False, True),
    "peepholes": (False, True),
    "projection_features": (None, 4),
    "dropout_mode": (None, "step", "sequence"),
    **dict.fromkeys(RATES[1:], (0, 0.3)),
    "truncate_every": (None, 2),
    "checkpoint_every": (None, 3),
}
ARGUMENTS = dict.fromkeys(("mask", "resets", "lengths", "return_states"), (False, True))


def cell_has_the_options(case):
    if case["cell"] != "lstm" and (case["peepholes"] or case["projection_features"]):
        return False
    return not (case["cell"] == "slstm" and case["layer_norm"])


every_pair = pytest.mark.parametrize(
    "case",
    pairwise(
        {"cell": ("lstm", "gru", "gru_before", "tanh", "slstm")} | OPTIONS | ARGUMENTS, cell_has_the_options
    ),
    ids=lambda case: ",".join(f"{name}={value}" for name, value in case.items() if value),
)


def compare_case(case, implementation, dtype, size, tolerance):
    options = {name: case[name] for name in OPTIONS if case[name]} | {"use_bias": case["use_bias"]}
    if direction := options.pop("direction", None):
        options[direction] = True
    if case["dropout_mode"]:
        options |= {"input_dropout_rate": 0.3, "dropout_rate": 0.2 * (case["num_layers"] > 1)}
    rnn = ALL_LAYERS[case["cell"]](6, param_dtype=dtype, implementation=implementation, **options)
    arrays = inputs(size, dtype, **{name: case[name] for name in ("mask", "resets", "lengths")})
    compare(case["cell"], rnn, *arrays, tolerance=tolerance, return_states=case["return_states"])


@every_pair
@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_every_pair_of_options_on_xla(case):
    # The oracle takes too long over a stack, and checkpointing hands the back end one short window at a time.
    long = case["num_layers"] == 1 and not case["checkpoint_every"]
    compare_case(case, "xla", np.float64, UNEVEN_WINDOWS if long else SHORT, 1e-9)


@every_pair
def test_every_pair_of_options_on_the_native_path(case):
    long = case["num_layers"] == 1 and not case["checkpoint_every"]
    compare_case(case, "native", np.float32, NATIVE_WINDOWS if long else SHORT, 1e-4)


def test_all_options_at_once_over_several_windows(implementation):
    options = {"layer_norm": True, "peepholes": True, "projection_features": 4, "truncate_every": 5}
    rnn = rnnkit.LSTM(6, implementation=implementation, **options, **dict.fromkeys(RATES, 0.3))
    compare("lstm", rnn, *inputs(UNEVEN_WINDOWS), tolerance=1e-4)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("implementation", [None, "reference", "xla"])
def test_float64(implementation):
    rnn = rnnkit.GRU(4, param_dtype=np.float64, implementation=implementation)
    compare("gru", rnn, *inputs(SHORT, np.float64, mask=False, resets=False), tolerance=1e-12)


def test_a_deterministic_call_drops_nothing_and_zoneout_takes_its_expectation():
    compare("lstm", rnnkit.LSTM(4, **dict.fromkeys(RATES, 0.3)), *inputs(SHORT), deterministic=True)


def test_rates_of_one():
    compare("lstm", rnnkit.LSTM(4, **dict.fromkeys(RATES[:3], 1)), *inputs(SHORT))


def test_a_layer_whose_matrices_outgrow_the_cache():
    rnn = rnnkit.LSTM(736, implementation="native")  # The recurrent kernel takes over 8 MiB.
    compare("lstm", rnn, *inputs((3, 3)), deterministic=True)


@pytest.mark.parametrize(("cell", "reverse"), [("lstm", False), ("gru_before", True)])
def test_the_gpu_tuning_gives_the_same_results(cell, reverse, monkeypatch):
    """On a CPU, with windows small enough that there are several, and a shorter one at the end."""
    monkeypatch.setattr(tuning, "CPU", tuning.GPU._replace(fewest_rows=30))
    compare(cell, LAYERS[cell](4, reverse=reverse, implementation="xla"), *inputs((3, 43)))
