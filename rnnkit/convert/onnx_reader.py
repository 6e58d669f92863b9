"""From ONNX: which nodes make up the layer."""

import itertools
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rnnkit.convert import importing
from rnnkit.convert.importing import Converted, listing
from rnnkit.core import validation

if TYPE_CHECKING:
    from onnx import NodeProto

    from rnnkit.convert.onnx_nodes import Node


def from_onnx(
    model_or_path: Any,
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
            the bottom up. By default all recurrent nodes, which must then form one stack.
        ignore_initial_state: Converts a node even though the model stores a non-zero initial state for it.

    Returns:
        The layer and its parameters.
    """
    from rnnkit.convert import onnx_graph
    from rnnkit.convert.onnx_nodes import Node

    validation.check_flag("ignore_initial_state", ignore_initial_state)
    graph = onnx_graph.load(model_or_path)
    found = list(itertools.starmap(Node, graph.recurrent_nodes()))
    if not found:
        raise ValueError(
            "the model has no LSTM, GRU or RNN node. Found the operators "
            f"{listing(sorted({part.op_type for part in graph.proto.node}))}. PyTorch unrolls its cells, and "
            "nn.RNN too unless it exports with dynamo=False: use from_torch for those."
        )
    wanted = (
        range(len(found)) if node is None else node if isinstance(node, list | tuple) and node else [node]
    )
    stacks = _stacks([_pick(found, name) for name in wanted])
    if len(stacks) != 1:
        raise ValueError(
            f"the nodes {listing(part.name for stack in stacks for part in stack)} are not one stack, in "
            "which each feeds only the next, unchanged and with the same lengths. Pass as node one name, or "
            f"one of these lists: {[[part.name for part in stack] for stack in _stacks(found)]}."
        )
    return importing.assemble([part.read(ignore_initial_state) for part in stacks[0]])


def _pick(found: list["Node"], name: Any) -> "Node":
    if isinstance(name, type(found[0].proto)):
        matches = [node for node in found if node.proto == name]
        name = name.name or name.op_type
    elif isinstance(name, str | numbers.Integral) and not isinstance(name, bool):
        matches = [node for number, node in enumerate(found) if name in (node.name, number)]
    else:
        raise TypeError(
            f"node must be a NodeProto, a name, a number or a non-empty list of those, got {name!r}"
        )
    if len(matches) != 1:
        raise ValueError(
            f"node={name!r} matches {len(matches)} recurrent nodes. Found, numbered from 0: "
            f"{listing(node.name for node in found)}."
        )
    return matches[0]


def _stacks(nodes: list["Node"]) -> list[list["Node"]]:
    stacks: list[list[Node]] = []
    for node in nodes:
        below = next((stack for stack in stacks if node.is_stacked_on(stack[-1], stack[0])), None)
        if below is None:
            stacks.append([node])
        else:
            below.append(node)
    return stacks
