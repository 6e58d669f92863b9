"""The language-model example, at toy size."""

import pathlib
import re
import runpy
import sys

import pytest

SCRIPT = pathlib.Path(__file__).parents[1] / "examples" / "char_lm.py"
TOY = ["--steps=600", "--features=32", "--batch-size=8", "--window=16", "--sample=60", "--learning-rate=0.02"]
TEXT = "ünïcode 🙂 repeats\n" * 60


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), *TOY, *map(str, arguments)])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return capsys.readouterr().out

    return run


def bits(output):
    return float(re.search(r"validation bits per character: (\S+)", output)[1])


def test_it_trains_on_the_standard_librarys_text(run):
    assert bits(run("--layers=2")) < 5  # A uniform guess costs over 6.5, and this run about 3.


def test_it_learns_a_file_however_that_was_saved(run, tmp_path):
    (tmp_path / "clean").write_bytes(TEXT.encode())
    (tmp_path / "windows").write_bytes((TEXT + "\n\n").replace("\n", "\r\n").encode("utf-8-sig"))
    output = run("--text", tmp_path / "clean")
    assert bits(output) < 0.5
    assert "ünïcode 🙂 repeats" in output.partition("sample:\n")[2][16:]
    assert run("--text", tmp_path / "windows") == output


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "cannot read"), (b" \n", "empty"), (b"short", "too short"), (TEXT.encode("utf-16"), "not UTF-8")],
    ids=["missing", "empty", "short", "utf-16"],
)
def test_a_bad_file_gets_a_one_line_error(run, tmp_path, content, cause):
    path = tmp_path / "text"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=f"^error: [^\n]*{cause}[^\n]*$") as caught:
        run("--text", path)
    assert str(path) in str(caught.value)
