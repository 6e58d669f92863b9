"""What the examples take from their user: options and text files. A bad one ends the run with one line."""

import argparse
import io
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, cast


def run(main: Callable[[], None]) -> None:
    """Runs an example as a program. Characters that the terminal cannot show are printed as escapes."""
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    main()


def fail(message: str) -> NoReturn:
    sys.exit(f"error: {' '.join(message.splitlines())}")


def read_text(path: Path) -> str:
    """The file's text, without a byte-order mark and with Unix line ends."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        fail(f"cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        fail(
            f"{path} is not UTF-8 text ({error.reason} at byte {error.start}); unpack it or save it as UTF-8"
        )
    if not text.strip():
        fail(f"{path} is empty")
    return text


def number(kind: type, expected: str, allowed: Callable[[Any], bool]) -> Callable[[str], Any]:
    """An option type for `argparse`."""

    def convert(text: str) -> Any:
        if not allowed(kind(text)):
            raise argparse.ArgumentTypeError(f"must be {expected}, got {text}")
        return kind(text)

    convert.__name__ = kind.__name__  # argparse quotes it when the text is no number at all.
    return convert


count = number(int, "at least 1", lambda value: value >= 1)
rate = number(float, "at least 0 and below 1", lambda value: 0 <= value < 1)
positive = number(float, "finite and above 0", lambda value: 0 < value < math.inf)


class _HelpFormatter(argparse.ArgumentDefaultsHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        return action.help if action.default is None else super()._get_help_string(action)


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """A parser that has `--seed`, and shows defaults in its help."""
    parser = argparse.ArgumentParser(description=description, formatter_class=_HelpFormatter)
    seed = number(int, "from 0 to 2**64 - 1", lambda value: 0 <= value < 2**64)
    parser.add_argument("--seed", type=seed, default=0, help="one seed gives one run")
    return parser
