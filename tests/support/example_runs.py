"""Runs the examples in this process. Importing it also makes their modules importable."""

import contextlib
import importlib
import io
import pathlib
import re
import sys
from unittest import mock

import pytest

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"
sys.path.insert(0, str(EXAMPLES))


def run_example(name, *arguments):
    """What it prints."""
    with (
        mock.patch.object(sys, "argv", [name, *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        importlib.import_module(name).main()
    return output.getvalue()


def error_of(function, *arguments):
    """The one line with which it exits."""
    with pytest.raises(SystemExit, match=r"\Aerror: [^\n]+\Z") as caught:
        function(*arguments)
    return str(caught.value)


def figure(output, label):
    return float(re.search(rf"^{label}: ([\d.]+)", output, re.MULTILINE)[1])


def as_windows_saves_it(text):
    return (text + "\n\n").replace("\n", "\r\n").encode("utf-8-sig")
