"""Finds the recurrent layers of a whole Flax model, and writes the call that converts each."""

from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import jax
import numpy as np

from rnnkit.convert.flax import LINEN_DENSES, Module

_DIRECTIONS = "forward_rnn", "backward_rnn"
_CELLS = LINEN_DENSES | {"MGUCell": (("if", "in"), ("hf", "hn"))}


def in_variables(variables: object) -> str:
    """Describes the layers in Linen's variables for a message. Without any, the text is empty."""
    if not (calls := list(_linen_calls(variables, "variables"))):
        return ""
    return _listed(calls) + (
        "\nVariables do not record activations, directions or merge_fn, so build each module as the model "
        "does. Two cells may be the directions of one Bidirectional, whose variables are then "
        "{'forward_rnn': {'cell': ...}, 'backward_rnn': {'cell': ...}}."
    )


def in_nnx_model(nnx: ModuleType, model: Module) -> str:
    """Describes the outermost recurrent modules inside an NNX module likewise."""
    kinds = nnx.Bidirectional | nnx.RNN | nnx.RNNCellBase
    found = {path: node for path, node in nnx.iter_graph(model) if path and isinstance(node, kinds)}
    calls = [
        f"from_flax(model{''.join(_accessors(model, path))})  # {type(node).__name__}"
        for path, node in found.items()
        if not any(path[:length] in found for length in range(len(path)))
    ]
    return _listed(calls) if calls else ""


def _listed(calls: list[str]) -> str:
    lines = "".join(f"\n    {call}" for call in calls)
    return f"Found these recurrent layers. Ask for one, or pass lists of several for one stack:{lines}"


def _accessors(node: Any, path: tuple[str | int, ...]) -> Iterator[str]:
    for key in path:
        is_attribute = isinstance(key, str) and not isinstance(node, Mapping)
        node = getattr(node, str(key)) if is_attribute else node[key]
        yield f".{key}" if is_attribute else f"[{key!r}]"


def _linen_calls(tree: object, path: str) -> Iterator[str]:
    if module := _linen_module(tree):
        yield (
            f"{path} is an MGUCell, which rnnkit lacks" if "MGU" in module else f"from_flax({module}, {path})"
        )
    elif isinstance(tree, Mapping):
        for key, part in tree.items():
            yield from _linen_calls(part, f"{path}[{key!r}]")


def _linen_module(tree: object) -> str | None:
    """Returns the source code of the module that has exactly these parameters, if one has."""
    if not isinstance(tree, Mapping):
        return None
    if set(tree) == {"cell"} and (cell := _linen_module(tree["cell"])):
        return f"nn.RNN({cell})"
    if set(tree) == set(_DIRECTIONS) and all(parts := [_linen_module(tree[key]) for key in _DIRECTIONS]):
        return f"nn.Bidirectional({parts[0]}, {parts[1]})"
    for kind, (inputs, states) in _CELLS.items():
        dense = tree.get(states[0])
        if set(tree) == {*inputs, *states} and isinstance(dense, Mapping) and "kernel" in dense:
            (kernel,) = jax.tree.leaves(dense["kernel"])  # It may be in a box of partitioning metadata.
            *window, features, _ = np.shape(kernel)
            if kind != "ConvLSTMCell":
                return f"nn.{kind}({features})"
            return f"nn.{kind}({features}, {tuple(window)}{'' if 'bias' in dense else ', use_bias=False'})"
    return None
