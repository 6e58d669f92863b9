import jax
import numpy as np
import pytest

from rnnkit import LSTMCell
from rnnkit.backends import Recurrence
from rnnkit.backends.xla import tuning


def cut(steps, batch, width, reverse=False, taped=True):
    xs = jax.ShapeDtypeStruct((batch, steps, 1), "float32")
    return tuning.cut_into_windows(Recurrence(LSTMCell(width), None, reverse, 1), tuning.CPU, xs, taped=taped)


def note(start, offsets, seen):
    return [*seen, (int(start), list(offsets))]


@pytest.mark.parametrize("reverse", [False, True])
def test_windows_cover_every_step_once_and_in_order(reverse):
    sizes = np.random.default_rng(0).integers([2, 0, 1, 0], [2000, 300, 700, 2], (500, 4)).tolist()
    for steps, batch, width, taped in sizes:
        windows, order = cut(steps, batch, width, reverse, taped), -1 if reverse else 1
        with jax.disable_jit():
            seen = windows.run_rest(note, windows.loop(note, []))
            assert windows.loop(note, windows.run_rest(note, []), backwards=True) == seen[::-1]
            starts = [start for start, _ in seen]
            assert [windows.first, *map(windows.after, starts)] == [*starts, windows.last]
        assert [start + n for start, offsets in seen for n in offsets[::order]] == [*range(steps)][::order]


def test_the_oracle_tests_reach_even_and_uneven_cuts():
    assert [(c.count, c.length) for c in (cut(64, 8, 4), cut(67, 8, 4))] == [(4, 16), (4, 17)]
