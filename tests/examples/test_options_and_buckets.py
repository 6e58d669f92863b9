"""What the examples share: options and buckets."""

import runpy
import sys

import numpy as np
import pytest

from tests.support.example_runs import EXAMPLES, run_example

# isort: split
from buckets import make_batches


@pytest.mark.parametrize("name", ["char_lm", "chorales", "ppo", "tagger"])
def test_each_script_has_help_and_a_seed(name, monkeypatch, capsys):
    if name == "tagger":
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert "--seed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--steps=0", "must be at least 1"),
        ("--steps=many", "invalid int value"),
        ("--dropout=1", "must be at least 0 and below 1"),
        ("--learning-rate=nan", "must be finite and above 0"),
        ("--seed=-1", "must be from 0 to 2**64 - 1"),
    ],
)
def test_a_bad_option_is_named(option, cause, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        run_example("char_lm", option)
    assert f"argument {option.partition('=')[0]}: {cause}" in capsys.readouterr().err


def test_buckets_hold_every_example_once_in_a_few_shapes():
    examples = [(np.full((length, 2), length), np.full(length, -length)) for length in range(1, 101)]
    batches = make_batches(examples, 64, 16, np.random.default_rng(0))
    assert {batch.targets.shape for batch in batches} == {(4, 16), (2, 32), (1, 64), (1, 128)}
    assert sorted(length for batch in batches for length in batch.lengths if length) == list(range(1, 101))
    for batch in batches:
        np.testing.assert_array_equal(batch.targets, -batch.lengths[:, None] * batch.mask)
        np.testing.assert_array_equal(batch.inputs[..., 1], -batch.targets)


def test_the_order_of_batches_follows_the_seed():
    examples = [(np.zeros(length), np.zeros(length)) for length in range(1, 40)]

    def order(seed):
        return [
            batch.lengths.tolist() for batch in make_batches(examples, 64, 16, np.random.default_rng(seed))
        ]

    assert order(0) == order(0) != order(1)
