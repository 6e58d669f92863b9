"""Writes docs/api.md from the docstrings: `python docs/write_api.py`. A test holds the page to them."""

import ast
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MODULES = "rnnkit", "rnnkit.linen", "rnnkit.nnx", "rnnkit.rng", "rnnkit.convert", "rnnkit.testing"
INTERNAL = r"_(?!_call__)|(initializers|layout)$"
PAGE = Path(__file__).with_name("api.md")


def page() -> str:
    parts = ["# API reference", "Made from the docstrings by `python docs/write_api.py`."]
    for module in map(importlib.import_module, MODULES):
        parts += [f"## `{module.__name__}`", _markdown(module.__doc__)]
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                parts += _entry(name, value)
    return "\n\n".join(filter(None, parts)) + "\n"


def _entry(name: str, value: Any) -> Iterator[str]:
    yield f"### `{name}`"
    if not inspect.isclass(value):
        yield from (f"`{name}({_arguments(value)})`", _markdown(value.__doc__))
        return
    yield _markdown(value.__doc__)
    # A private base's members are shown once, with the class that takes any cell.
    owners = [value, *(base for base in value.__bases__ if base.__name__.startswith("_") and name == "RNN")]
    for member in (member for owner in owners for member in _members(owner)):
        if isinstance(member, ast.FunctionDef) and (doc := ast.get_docstring(member)):
            is_property = "property" in map(ast.unparse, member.decorator_list)
            arguments = "" if is_property else f"({_plain(member.args)})"
            yield from (f"#### `{name}.{member.name}{arguments}`", _markdown(doc))


def _members(owner: type) -> list[ast.stmt]:
    if owner.__name__.endswith("Options"):  # Linen's fields, which have no source.
        return []
    members = _definition(owner).body
    return [member for member in members if not re.match(INTERNAL, getattr(member, "name", "_"))]


def _definition(value: Any) -> Any:
    # Read from the source, because the reprs of defaults differ between versions of Python and JAX.
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def _arguments(function: Any) -> str:
    return _plain(_definition(function).args)


def _plain(arguments: ast.arguments) -> str:
    """Without annotations and `self`."""
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    return re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(arguments))


def _markdown(docstring: str | None) -> str:
    """Turns the sections of a Google-style docstring into lists. Indented equations are Markdown already."""
    text = inspect.cleandoc(docstring or "").replace("::\n", ":\n")

    def section(match: re.Match[str]) -> str:
        body = re.sub(r"^(\*{0,2}\w+): ", r"- `\1`: ", textwrap.dedent(match[2]), flags=re.MULTILINE)
        return f"{match[1]}:\n\n{body}"

    return re.sub(r"^(Args|Attributes|Returns|Raises):\n((?:    .*\n?)+)", section, text, flags=re.MULTILINE)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
