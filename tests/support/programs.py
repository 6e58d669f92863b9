"""Reads a lowered program, or its text, to tell which path really runs."""

import re


def _text(program):
    return program if isinstance(program, str) else program.as_text()


def kernel_calls(program):
    """The line of each call to a CPU kernel."""
    return re.findall(r"custom_call @rnnkit_.*", _text(program))


def loops(program):
    return _text(program).count("stablehlo.while")
