import jax
import numpy as np

from rnnkit import LSTMCell
from rnnkit.backends import Recurrence
from rnnkit.backends.xla import tuning


def cut(steps, batch, width, reverse=False):
    xs = jax.ShapeDtypeStruct((batch, steps, 1), "float32")
    return tuning.cut(Recurrence(LSTMCell(width), None, False, 1), tuning.CPU, xs, reverse)


def test_windows_cover_every_step_once_and_in_order():
    for steps, batch, width in (
        np.random.default_rng(0).integers([2, 0, 1], [2000, 300, 700], (500, 3)).tolist()
    ):
        runs = cut(steps, batch, width)
        assert [t for run in runs for t in range(run.first, run.first + run.windows * run.length)] == [
            *range(steps)
        ]
        assert len(runs) <= 2
        assert cut(steps, batch, width, reverse=True) == runs[::-1]


def test_the_oracle_tests_reach_even_and_uneven_cuts():
    assert cut(64, 8, 4) == [(0, 4, 16)]
    assert cut(67, 8, 4) == [(0, 3, 17), (51, 1, 16)]
