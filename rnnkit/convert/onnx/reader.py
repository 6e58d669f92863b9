"""`from_onnx`, which chooses the nodes that make up the layer."""

import io
import numbers
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rnnkit.convert.reading import Converted, assemble, check_same, listing, one_or_more
from rnnkit.core import validation

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto
    from torch.onnx import ONNXProgram

    from rnnkit.convert.onnx.nodes import Node


def from_onnx(
    model_or_path: "ModelProto | bytes | io.BytesIO | str | os.PathLike[str] | ONNXProgram",
    node: "str | int | NodeProto | Sequence[str | int | NodeProto] | None" = None,
    *,
    ignore_initial_state: bool = False,
) -> Converted:
    """Converts an `LSTM`, `GRU` or `RNN` node, or a stack of them. The rest of the graph is not converted.

    Whatever the node's `layout`, the result takes batch-major inputs, unless it is called with
    `time_major=True`. `sequence_lens`, `initial_h` and `initial_c` become arguments of `apply`.

    Args:
        model_or_path: An `onnx.ModelProto`, its bytes or a `BytesIO` of them, the path of its file, or the
            program that `torch.onnx.export` returns.
        node: A node, its name, or its number among the recurrent nodes; or a list of those, for a stack from
            the bottom up. By default all recurrent nodes, which must then form one stack, in a model
            with nothing else that may be a recurrent layer.
        ignore_initial_state: Converts a node even though the model stores a non-zero initial state for it.

    Returns:
        The layer and its parameters.
    """
    from rnnkit.convert.onnx.graph import is_recurrent
    from rnnkit.convert.onnx.loading import load
    from rnnkit.convert.onnx.nodes import Node
    from rnnkit.convert.onnx.unreadable import unreadable_layers

    validation.check_flag("ignore_initial_state", ignore_initial_state)
    main, exporter = load(model_or_path)
    found = [Node(graph, proto) for graph, proto in main.nodes() if is_recurrent(proto)]
    unreadable = "; ".join(unreadable_layers(main))
    if not found or (unreadable and node is None):
        operators = listing(sorted({proto.op_type for _, proto in main.nodes()}))
        fault = "not every layer of the model is an" if found else "the model has no"
        cause = unreadable or f"it has only the operators {operators}"
        remedy = "Convert the original layer, from before it was quantised, optimised or exported."
        if exporter == "pytorch" and "unrolled" in unreadable:
            remedy += " If it is an nn.RNN, exporting it with dynamo=False works too."
        if found:
            remedy += f" To leave the rest out, pass as node one of these lists: {_names(found)}."
        raise ValueError(f"{fault} LSTM, GRU or RNN node: {cause}. {remedy}")
    stacks = _stacks(
        found if node is None else [_pick(found, name, unreadable) for name in one_or_more(node)]
    )
    if len(stacks) != 1:
        raise ValueError(
            f"the nodes {listing(part.name for stack in stacks for part in stack)} are not one stack, in "
            "which each feeds only the next, unchanged and with the same lengths. Pass as node one name, or "
            f"one of these lists: {_names(found)}."
        )
    (stack,) = stacks
    # What follows a single node belongs to the rest of the model, unless to_onnx wrote the whole model.
    merges = {str(part): part.merge for part in stack} if len(stack) > 1 or exporter == "rnnkit" else {}
    check_same("merge", merges)
    return assemble(
        [part.read(ignore_initial_state) for part in stack], merge=merges.get(str(stack[0]), "concat")
    )


def _pick(found: list["Node"], name: object, unreadable: str) -> "Node":
    if isinstance(name, type(found[0].proto)):
        matches = [node for node in found if node.proto == name]
        name = name.name or name.op_type
    elif isinstance(name, str | numbers.Integral) and not isinstance(name, bool):
        matches = [node for number, node in enumerate(found) if name in (node.name, number)]
    else:
        raise TypeError(f"node must be a NodeProto, a name, a number or a non-empty list of them: {name!r}")
    if len(matches) != 1:
        raise ValueError(
            f"node={name!r} matches {len(matches)} recurrent nodes. Found, numbered from 0: "
            f"{listing(node.name for node in found)}.{unreadable and f' These cannot be read: {unreadable}.'}"
        )
    return matches[0]


def _names(nodes: list["Node"]) -> list[list[str]]:
    return [[node.name for node in stack] for stack in _stacks(nodes)]


def _stacks(nodes: list["Node"]) -> list[list["Node"]]:
    stacks: list[list[Node]] = []
    for node in nodes:
        below = next((stack for stack in stacks if node.is_stacked_on(stack[-1], stack[0])), None)
        if below is None:
            stacks.append([node])
        else:
            below.append(node)
    return stacks
