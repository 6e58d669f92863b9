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
    for old, new in _stepped_states(main):
        yield f"the output {new!r} may be the next value of the input {old!r}, from one step of a cell"


def _stepped_states(graph: Graph) -> Iterator[tuple[str, str]]:
    """Finds each input and output between which there may be one step of a cell, whose caller runs the loop.

    The output has the input's shape. It comes, with no further matrix product, from a Tanh or a Relu that
    joins a product of that input with another input. What a recurrent node on the way reads is no such state.
    """

    def made_by(pattern: str, names: set[str]) -> list[NodeProto]:
        sources = map(graph.sources.get, names)
        return [node for node in sources if isinstance(node, NodeProto) and re.search(pattern, node.op_type)]

    def sizes(name: str) -> list[int | None]:
        return [size if isinstance(size, int) else None for size in graph.known_shape(name) or ()]

    inputs = [value.name for value in graph.proto.input if graph.sources[value.name] is None]
    for new in (value.name for value in graph.proto.output):
        pointwise = graph.ancestors(
            [new],
            lambda node: [] if is_recurrent(node) or _PRODUCT.search(node.op_type) else read_inputs(node),
        )
        activated = [node.output[0] for node in made_by("^(Tanh|Relu)$", {name for name, _ in pointwise})]
        products = made_by(_PRODUCT.pattern, _upstream(graph, *activated))
        multiplied = _upstream(graph, *(name for node in products for name in node.input))
        reached = {name for name, _ in graph.ancestors(activated, read_inputs)}
        fed = [name for node in made_by("", reached) if is_recurrent(node) for name in node.input]
        states = multiplied - {name for name, _ in graph.ancestors(fed, read_inputs)}
        for old in inputs:
            if old in states and len(reached & set(inputs)) > 1 and sizes(old) and sizes(old) == sizes(new):
                yield old, new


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
