"""The chorales example, at toy size."""

import json
import math

import jax
import numpy as np
import pytest

import rnnkit
from tests.support.example_runs import as_windows_saves_it, error_of, figure, run_example

# isort: split
import chorales

TOY = ["--features=24", "--epochs=30", "--batch-frames=128", "--learning-rate=0.02"]
CHORDS = [[21, 60, 64], [62, 65], [], [67, 71, 108]]


def cycles(chords, count):
    return [[chords[(start + time) % 4] for time in range(20 + start)] for start in range(count)]


def write(path, **splits):
    document = {"train": cycles(CHORDS, 12), "valid": cycles(CHORDS, 3), "test": cycles(CHORDS, 2)} | splits
    path.write_text(json.dumps(document, indent=1))
    return path


@pytest.mark.slow
def test_an_lstm_learns_a_cycle_of_chords(tmp_path):
    output = run_example("chorales", "--data", write(tmp_path / "data"), *TOY)
    assert output.splitlines()[-1].startswith("test NLL: ")
    assert figure(output, "test NLL") < 1  # Each key's frequency alone costs 4.5.


@pytest.mark.slow
def test_the_epoch_is_chosen_on_the_validation_split(tmp_path):
    """The more that a GRU learns of the cycle, the worse it does on the reversed one."""
    backwards = cycles(CHORDS[::-1], 3)
    output = run_example("chorales", "--data", write(tmp_path / "data", valid=backwards), "--cell=gru", *TOY)
    assert int(output.partition("at epoch ")[2].split()[0]) < 10
    assert figure(output, "test NLL") > 1  # So it is not the last epoch's model that is tested.


def test_the_loss_is_summed_over_keys_and_averaged_over_predicted_frames(tmp_path):
    pieces = [[[60], [60], [60]], [[60], [62, 64]], [[70]], []]
    data = chorales.read_chorales(write(tmp_path / "data", test=pieces))
    rnn = rnnkit.GRU(2)
    bias = np.full((1, 1, 88), math.log(0.1 / 0.9))  # Each key sounds with probability 0.1.
    params = {"rnn": rnn.init(jax.random.key(0), 88), "kernel": np.zeros((2, 88)), "bias": bias}
    expected = -(4 * math.log(0.1) + (3 * 88 - 4) * math.log(0.9)) / 3
    assert chorales.evaluate(rnn, params, data["test"], 256) == pytest.approx(expected, rel=1e-4)


def test_a_file_reads_the_same_however_it_was_saved(tmp_path):
    clean = write(tmp_path / "clean", test=[[[21], [22.0, 108]]])
    (tmp_path / "windows").write_bytes(as_windows_saves_it(clean.read_text()))
    data = chorales.read_chorales(tmp_path / "windows")
    np.testing.assert_equal(data, chorales.read_chorales(clean))
    assert [np.flatnonzero(roll).tolist() for roll in data["test"][0]] == [[0], [1, 87]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"train": [[[60],\n[6', "not valid JSON: Expecting ',' delimiter: line 2"),
        ("[]", "no list of pieces under 'train'"),
        ('{"train": [[[60], [60]]]}', "no list of pieces under 'valid'"),
        ('{"train": [[[60]]]}', "nothing to predict under 'train'"),
        ('{"train": [60]}', "train[0]: expected a list of frames, got 60"),
        ('{"train": [[60]]}', "train[0][0]: expected a list of MIDI pitches, got 60"),
        *(
            (json.dumps({"train": [[[60], [pitch]]]}), f"train[0][1]: {pitch!r} is not a piano's MIDI pitch")
            for pitch in (20, 109, 60.5, "C4", None, [60])
        ),
    ],
)
def test_a_bad_file_gets_a_one_line_error(tmp_path, content, cause):
    (tmp_path / "data").write_text(content)
    error = error_of(run_example, "chorales", "--data", tmp_path / "data")
    assert str(tmp_path / "data") in error
    assert cause in error
