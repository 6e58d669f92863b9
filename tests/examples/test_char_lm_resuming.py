"""The language model's checkpoints and data parallelism, in real processes, against one unbroken run."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.flatten_util import ravel_pytree

from tests.support.example_runs import EXAMPLES, error_of, run_example

pytestmark = pytest.mark.slow

# Eight windows make a pass over the text, so checkpoints fall inside one, where the carry matters.
TOY = ["--steps=12", "--save-every=3", "--features=16", "--batch-size=8", "--window=16", "--dropout=0.3"]
TEXT = "".join(np.random.default_rng(0).choice(list("abcdefgh"), 1080))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("char_lm")
    (home / "text").write_text(TEXT)
    return home


def arguments(home, directory):
    return [*TOY, f"--text={home / 'text'}", f"--checkpoint-dir={directory}"]


@contextlib.contextmanager
def start(arguments, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    ours = {"PYTHONPATH": str(EXAMPLES.parent), "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    command = [
        sys.executable,
        Path(__file__).parents[1] / "support" / "example_process.py",
        EXAMPLES / "char_lm.py",
    ]
    with subprocess.Popen(
        [*command, *arguments],
        env=inherited | ours | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process, status=0):
    output, _ = process.communicate(timeout=1200)  # Only so that a hang ends.
    assert process.returncode == status, output
    return output


def run_two(arguments, *, second=(), status=0):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        shared = [*arguments, f"--coordinator=127.0.0.1:{unused.getsockname()[1]}", "--processes=2"]
    with start([*shared, "--process-id=0"]) as one, start([*shared, "--process-id=1", *second]) as other:
        return finish(one, status), finish(other, status)


def cache(home):
    """Spares the killed runs their compiling."""
    return {
        "JAX_COMPILATION_CACHE_DIR": str(home / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


@pytest.fixture(scope="module")
def unbroken(home):
    """The directory of a run on one device, and its output."""
    with start(arguments(home, home / "unbroken"), **cache(home)) as process:
        return home / "unbroken", finish(process)


def final_state(directory):
    path, reader = directory / "step_12" / "state", ocp.PyTreeCheckpointer()
    as_numpy = jax.tree.map(
        lambda _: ocp.RestoreArgs(restore_type=np.ndarray), reader.metadata(path).item_metadata.tree
    )
    return reader.restore(path, restore_args=as_numpy)


def assert_agrees_to_rounding(directory, expected):
    ours, theirs = (ravel_pytree(final_state(path)["params"])[0] for path in (directory, expected))
    assert np.linalg.norm(ours - theirs) < 1e-5 * np.linalg.norm(theirs)  # Rounding gives about 3e-8.


def contents(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGKILL")
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bits(home, unbroken, tmp_path):
    kills = [  # Where the run starts, where it dies, and what it leaves.
        (0, r"os\.mkdir .*step_6\.", ["step_3"]),  # Between saves.
        (3, r"os\.rename .*step_9\..*state", ["step_3", "step_6", "step_9.orbax-checkpoint-tmp"]),
        (6, r"os\.rmdir .*step_3'", ["step_3", "step_6", "step_9"]),  # While it drops the oldest.
    ]
    for first_step, pattern, left in kills:
        with start(arguments(home, tmp_path), KILL_AT=pattern, **cache(home)) as process:
            assert f"from step {first_step} " in finish(process, -signal.SIGKILL)
        assert sorted(os.listdir(tmp_path)) == left
    with start(arguments(home, tmp_path)) as process:
        output = finish(process)
    assert "from step 9 " in output
    assert sorted(os.listdir(tmp_path)) == ["step_12", "step_9"]
    np.testing.assert_equal(final_state(tmp_path), final_state(unbroken[0]))
    assert output.partition("SHA-256")[2] == unbroken[1].partition("SHA-256")[2] != ""


def test_four_devices_take_over_from_one_and_agree_with_it(home, unbroken, tmp_path):
    shutil.copytree(unbroken[0] / "step_9", tmp_path / "step_9")
    with start(
        [*arguments(home, tmp_path), "--save-every=5", "--sample=3"], JAX_NUM_CPU_DEVICES="5"
    ) as process:
        assert "from step 9 on 4 cpu device" in finish(process)  # Five cannot share eight rows.
    assert_agrees_to_rounding(tmp_path, unbroken[0])


def test_two_processes_agree_with_one_device(home, unbroken, tmp_path):
    for output in run_two(arguments(home, tmp_path)):
        assert "from step 0 on 2 cpu device" in output
    assert_agrees_to_rounding(tmp_path, unbroken[0])


def test_processes_with_different_options_refuse_to_train(home, tmp_path):
    for output in run_two(arguments(home, tmp_path), second=["--seed=1"], status=1):
        assert "error: the processes differ in --seed\n" in output


def test_another_run_is_refused_with_every_difference_and_changes_nothing(home, unbroken, tmp_path):
    (tmp_path / "text").write_text(TEXT[::-1])
    changes = {
        "cell": "lru",
        "seed": 1,
        "steps": 24,
        "features": 8,
        "layers": 2,
        "batch-size": 4,
        "window": 8,
        "dropout": 0.2,
        "learning-rate": 0.5,
    }
    options = [f"--{name}={value}" for name, value in changes.items()]
    before = contents(unbroken[0])
    error = error_of(run_example, "char_lm", *arguments(tmp_path, unbroken[0]), *options)
    assert "--steps was 12 and is now 24" in error
    assert all(f"{name} was " in error for name in [*changes, "the text's SHA-256"])
    assert contents(unbroken[0]) == before


@pytest.mark.parametrize("lost", ["run/metadata", "state/manifest.ocdbt"])
def test_a_damaged_checkpoint_is_named_and_kept(home, unbroken, tmp_path, lost):
    shutil.copytree(unbroken[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / "step_12" / lost).write_bytes(b"")
    before = contents(tmp_path)
    # In a process of its own, because reads that outlive a failed restore raise later, in another test.
    with start(arguments(home, tmp_path), **cache(home)) as process:
        assert f"error: cannot resume from {tmp_path / 'step_12'}" in finish(process, status=1)
    assert contents(tmp_path) == before


def test_a_file_in_place_of_the_directory_is_refused(home):
    assert "cannot keep checkpoints in" in error_of(run_example, "char_lm", *arguments(home, home / "text"))
    assert (home / "text").read_text() == TEXT
