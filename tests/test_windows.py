import jax
import numpy as np
import pytest

from rnnkit import LSTMCell
from rnnkit.backends import Recurrence
from rnnkit.backends.xla import tuning


def cut(steps, batch, width, reverse=False, taped=True):
    xs = jax.ShapeDtypeStruct((batch, steps, 1), "float32")
    return tuning.cut_into_windows(Recurrence(LSTMCell(width), None, reverse, 1), tuning.CPU, xs, taped=taped)


@pytest.mark.parametrize("reverse", [False, True])
def test_windows_cover_every_step_once_and_in_order(reverse):
    sizes = np.random.default_rng(0).integers([2, 0, 1, 0], [2000, 300, 700, 2], (60, 4)).tolist()
    for steps, batch, width, taped in sizes:
        windows, order = cut(steps, batch, width, reverse, taped), -1 if reverse else 1
        with jax.disable_jit():
            starts = windows.loop(lambda start, seen: [*seen, int(start)], [], backwards=False)
            first, last = map(int, windows.ends())
            assert [first, *(int(windows.after(start)) for start in starts)] == [*starts, last]
        run = [start + n for start in starts for n in windows.offsets(last=False)[::order]]
        assert run + [last + n for n in windows.offsets(last=True)[::order]] == [*range(steps)][::order]


def test_the_oracle_tests_reach_even_and_uneven_cuts():
    assert [(c.count, c.length) for c in (cut(64, 8, 4), cut(67, 8, 4))] == [(4, 16), (4, 17)]
