"""The examples print what they can on a terminal that lacks some characters."""

import io
import runpy
import sys

from tests.support.example_runs import EXAMPLES


def test_a_sample_in_cyrillic_is_printed_with_escapes(tmp_path, monkeypatch):
    (tmp_path / "text").write_text("жжж é " * 200, encoding="utf-8")
    toy = ["--steps=2", "--features=4", "--batch-size=2", "--window=4", "--sample=40"]
    monkeypatch.setattr(sys, "argv", ["char_lm.py", *toy, "--text", str(tmp_path / "text")])
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), encoding="cp1252"))
    runpy.run_path(str(EXAMPLES / "char_lm.py"), run_name="__main__")
    terminal.seek(0)
    sample = terminal.read().partition("sample:\n")[2]
    assert "\\u0436" in sample
    assert "é" in sample
