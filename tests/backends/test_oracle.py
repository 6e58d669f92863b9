"""Every path against the NumPy oracle: outputs, final states and all gradients."""

import numpy as np
import pytest

from rnnkit.backends.xla import tuning
from tests.support.conformance import compare
from tests.support.helpers import LAYERS, normal


@pytest.mark.parametrize("cell", LAYERS)
def test_every_entry_of_every_gradient(cell, implementation):
    rnn = LAYERS[cell](3, num_layers=2, bidirectional=True, implementation=implementation)
    mask = np.array([[1, 1, 0, 1, 1], [0, 1, 1, 1, 1]], bool)
    resets = np.array([[1, 0, 1, 0, 0], [0, 0, 1, 0, 1]], bool)
    compare(cell, rnn, normal(0, 2, 5, 2), mask, resets, np.array([5, 4]), every_entry=True)


@pytest.mark.parametrize("cell", LAYERS)
def test_dense_sequences(cell, implementation):
    rnn = LAYERS[cell](5, implementation=implementation)
    compare(cell, rnn, normal(0, 3, 6, 4), None, None, None, every_entry=True)


@pytest.mark.parametrize("seed", range(15))
def test_generated_options(seed):
    rng = np.random.default_rng(seed)
    cell = list(LAYERS)[seed % len(LAYERS)]
    batch, steps, features, width = (int(n) for n in rng.integers([1, 2, 1, 1], [5, 12, 6, 7]))
    direction = [{}, {"reverse": True}, {"bidirectional": True}][seed % 3]
    rnn = LAYERS[cell](width, num_layers=int(rng.integers(1, 4)), use_bias=rng.random() < 0.7, **direction)
    mask, resets = (rng.random((batch, steps)) < p if rng.random() < 0.6 else None for p in (0.7, 0.25))
    lengths = rng.integers(0, steps + 1, batch) if rng.random() < 0.6 else None
    compare(cell, rnn, normal(seed, batch, steps, features), mask, resets, lengths)


@pytest.mark.parametrize("cell", ["lstm", "gru", "gru_before"])
@pytest.mark.parametrize("steps", [64, 67])
def test_sequences_of_several_windows(cell, steps):
    """The tuned path cuts 64 steps of 8 rows evenly, and 67 with a rest."""
    rng = np.random.default_rng(steps)
    mask, resets = rng.random((8, steps)) < 0.9, rng.random((8, steps)) < 0.05
    compare(cell, LAYERS[cell](4, bidirectional=True), normal(0, 8, steps, 3), mask, resets, None)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.usefixtures("x64")
def test_float64(cell, implementation):
    rnn = LAYERS[cell](4, num_layers=2, param_dtype=np.float64, implementation=implementation)
    compare(cell, rnn, normal(0, 2, 6, 3, dtype=np.float64), None, None, np.array([6, 3]), tolerance=1e-12)


@pytest.mark.parametrize("cell", LAYERS)
def test_the_gpu_tuning_gives_the_same_results(cell, monkeypatch):
    """On a CPU, with windows small enough that there are several, and a rest."""
    monkeypatch.setattr(tuning, "CPU", tuning.GPU._replace(fewest_rows=30))
    rng = np.random.default_rng(0)
    mask, resets = rng.random((3, 43)) < 0.9, rng.random((3, 43)) < 0.1
    compare(
        cell,
        LAYERS[cell](4, bidirectional=True, input_dropout_rate=0.1),
        normal(0, 3, 43, 2),
        mask,
        resets,
        None,
    )
