"""The language-model example, at toy size."""

import functools

import pytest

from tests.support.example_runs import as_windows_saves_it, error_of, figure, run_example

TOY = ["--steps=600", "--features=32", "--batch-size=8", "--window=16", "--sample=60", "--learning-rate=0.02"]
TEXT = "ünïcode 🙂 repeats\n" * 60
BITS = "validation bits per character"

run = functools.partial(run_example, "char_lm", *TOY)


@pytest.mark.slow
def test_it_trains_on_the_standard_librarys_text():
    assert figure(run("--layers=2"), BITS) < 5  # A uniform guess costs over 6.5, and this run about 3.


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["mingru", "lru", "slstm"])
def test_each_cell_learns_and_keeps_its_own_checkpoints(tmp_path, cell):
    (tmp_path / "text").write_bytes(TEXT.encode())
    arguments = "--text", tmp_path / "text", "--checkpoint-dir", tmp_path / "saved", "--steps=200"
    assert figure(run(f"--cell={cell}", *arguments), BITS) < 0.5
    assert f"--cell was {cell} and is now lstm" in error_of(run, *arguments)
    if cell == "lru":  # Its carry is complex.
        assert figure(run("--cell=lru", *arguments), BITS) < 0.5


@pytest.mark.slow
def test_it_learns_a_file_however_that_was_saved(tmp_path):
    (tmp_path / "clean").write_bytes(TEXT.encode())
    (tmp_path / "windows").write_bytes(as_windows_saves_it(TEXT))
    output = run("--text", tmp_path / "clean")
    assert figure(output, BITS) < 0.5  # It is about 0.005.
    assert "ünïcode 🙂 repeats" in output.partition("sample:\n")[2][16:]
    assert run("--text", tmp_path / "windows") == output


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "cannot read"), (b" \n", "empty"), (b"short", "too short"), (TEXT.encode("utf-16"), "not UTF-8")],
    ids=["missing", "empty", "short", "utf-16"],
)
def test_a_bad_file_gets_a_one_line_error(tmp_path, content, cause):
    path = tmp_path / "text"
    if content is not None:
        path.write_bytes(content)
    error = error_of(run, "--text", path)
    assert str(path) in error
    assert cause in error.replace(str(path), "")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--processes=2", "given together"),
        ("--coordinator=127.0.0.1 --processes=2 --process-id=0", "must be HOST:PORT"),
        ("--coordinator=127.0.0.1:5000 --processes=2 --process-id=2", "from 0 to 1"),
        ("--coordinator=127.0.0.1:5000 --processes=3 --process-id=0", "8 is not a multiple of --processes 3"),
    ],
)
def test_a_bad_cluster_is_refused_before_it_connects(monkeypatch, arguments, cause):
    monkeypatch.setattr("jax.distributed.initialize", lambda *_, **__: pytest.fail("it tried to connect"))
    assert cause in error_of(run, *arguments.split())
