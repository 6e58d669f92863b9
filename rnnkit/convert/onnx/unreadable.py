"""Finds the parts of an ONNX graph that may be recurrent layers, but are no `LSTM`, `GRU` or `RNN` nodes.

Without this search, a stack with one such layer would be converted without that layer.
"""

import collections
import re
from collections.abc import Iterator

from onnx import NodeProto

from rnnkit.convert.onnx.graph import Graph, attributes, describe, is_recurrent, read_inputs

_KNOWN_DOMAINS = "ai.onnx", "com.microsoft"
_SUSPECT_OPERATOR = re.compile("LSTM|GRU|RNN|^ATen$|^EPContext$")
"""In the known domains, only these operators are recurrent, or stand for code that is kept elsewhere."""
_PRODUCT = re.compile("MatMul|Gemm|Einsum")
_WEIGHT_VIEWS = "Cast", "DequantizeLinear", "Identity", "Slice", "Split", "Transpose"


def unreadable_layers(main: Graph) -> Iterator[str]:
    """Describes each such part for a message."""
    products = collections.defaultdict(list)
    for graph, node in main.nodes():
        if is_recurrent(node):
            continue
        is_known = not node.domain or node.domain.startswith(_KNOWN_DOMAINS)
        if _SUSPECT_OPERATOR.search(node.op_type) or not is_known:
            kind = "is quantised" if "Quant" in node.op_type else "may be a recurrent layer"
            yield f"the {describe(node)} {kind}"
        elif node.op_type in ("Loop", "Scan") and _multiplies_its_state(graph.bodies(node)[0], node):
            yield f"the {describe(node)} spells a recurrent layer out in other operators"
        elif _PRODUCT.search(node.op_type):
            for name in node.input:
                matrix = graph.trace_back(name, _WEIGHT_VIEWS)[-1]
                if _is_stored_matrix(graph, matrix):
                    products[graph, matrix].append(node)
    for (graph, matrix), (*earlier, last) in products.items():
        if earlier and _upstream(graph, *last.input) & {node.output[0] for node in earlier}:
            yield f"the products with {matrix!r} are the steps of an unrolled recurrent layer"


def _is_stored_matrix(graph: Graph, name: str) -> bool:
    source = graph.sources.get(name)
    is_stored = source is not None and getattr(source, "op_type", "Constant") == "Constant"
    return is_stored and len(graph.known_shape(name) or ()) == 2


def _multiplies_its_state(body: Graph, loop: NodeProto) -> bool:
    """Tells whether a loop carries a value from one step to the next through a matrix product."""
    inputs, outputs = ([value.name for value in values] for values in (body.proto.input, body.proto.output))
    # A Loop's body first takes a counter and a condition, and first returns a condition.
    if loop.op_type == "Loop":
        states = zip(inputs[2:], outputs[1:], strict=False)
    else:
        states = zip(inputs[: -attributes(loop)["num_scan_inputs"]], outputs, strict=False)
    products = [node for _, node in body.nodes() if _PRODUCT.search(node.op_type)]
    for old, new in states:
        upstream = _upstream(body, new)
        factors = [name for node in products if node.output[0] in upstream for name in node.input]
        if old in _upstream(body, *factors):
            return True
    return False


def _upstream(graph: Graph, *names: str) -> set[str]:
    """Returns the tensors that reach these without passing through a node that can be read."""
    found = graph.ancestors(names, lambda node: [] if is_recurrent(node) else read_inputs(node))
    return {name for name, _ in found}
