"""Answers questions about the tensors of an ONNX graph: their sources, their uses and their values."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, SparseTensorProto, TensorProto
from onnx.reference import ReferenceEvaluator

from rnnkit.convert.onnx import OPERATORS

Stored = TensorProto | SparseTensorProto
Source = NodeProto | Stored | None
"""Where a tensor comes from. None stands for an input of the graph."""

STANDARD_DOMAINS = "", "ai.onnx"
_SHAPE_READERS = "Shape", "Size"
_CONSTANTS = "Constant", "ConstantOfShape", "ConstantFill"
_GATHERS = "Gather", "GatherElements", "GatherND"
_RESHAPES = "Expand", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Unsqueeze"
_RANDOM = "Random", "Bernoulli", "Multinomial", "Dropout"


class NotConstantError(Exception):
    """A tensor cannot be computed from the model's constants. The message says what it depends on."""


class Graph:
    """One graph. The body of an `If`, `Loop` or `Scan` is another, which also sees its parent's tensors.

    External data is read from `directory`, and the initializers come from `stored`, or else from `proto`.
    """

    def __init__(
        self,
        proto: onnx.GraphProto,
        opset: int,
        directory: str | None,
        stored: onnx.GraphProto | None = None,
        parent: "Graph | None" = None,
    ) -> None:
        self.proto, self._opset, self._directory = proto, opset, directory
        sources: dict[str, Source] = dict.fromkeys(value.name for value in proto.input)
        sources |= {tensor.name: tensor for tensor in (stored or proto).initializer}
        sources |= {tensor.values.name: tensor for tensor in (stored or proto).sparse_initializer}
        sources |= {name: node for node in proto.node for name in node.output if name}
        self.sources: dict[str, Source] = (parent.sources if parent else {}) | sources
        types = {v.name: v.type.tensor_type for v in (*proto.input, *proto.value_info, *proto.output)}
        self._types: dict[str, onnx.TypeProto.Tensor] = (parent._types if parent else {}) | types
        self._trial_sizes: dict[str, int] = {}

    def bodies(self, node: NodeProto) -> list["Graph"]:
        """Returns the graphs that one of this graph's nodes contains."""
        return [Graph(body, self._opset, self._directory, parent=self) for body in subgraphs(node)]

    def nodes(self) -> Iterator[tuple["Graph", NodeProto]]:
        """Yields every node in order, with the graph that it is in, including the nodes of bodies."""
        for node in self.proto.node:
            yield self, node
            for body in self.bodies(node):
                yield from body.nodes()

    def trace_back(self, name: str, operators: Sequence[str]) -> list[str]:
        """Returns `name` and the first inputs that lead to it, as far as they pass through `operators`."""
        path = [name]
        while isinstance(node := self.sources.get(path[-1]), NodeProto) and node.op_type in operators:
            path.append(node.input[0])
        return path

    def ancestors(
        self, names: Iterable[str], follow: Callable[[NodeProto], Iterable[str]]
    ) -> list[tuple[str, Source]]:
        """Lists these tensors and all that reach them, through bodies and the inputs that `follow` picks."""
        found: dict[tuple[str, int], Source] = {}  # Two bodies may use one name for different tensors.
        waiting = [(self, name) for name in names]
        while waiting:
            graph, name = waiting.pop()
            source = graph.sources.get(name)
            if name and (name, id(source)) not in found:
                found[name, id(source)] = source
                if isinstance(source, NodeProto):
                    waiting += [(graph, part) for part in follow(source)]
                    waiting += [(body, v.name) for body in graph.bodies(source) for v in body.proto.output]
        return [(name, source) for (name, _), source in found.items()]

    @functools.cached_property
    def uses(self) -> Mapping[str, int]:
        """Counts the uses of each tensor's values. A use that leads only to a shape does not count."""
        outputs = [value.name for value in self.proto.output]
        needed = outputs + [name for node in self.proto.node if is_recurrent(node) for name in node.output]
        nodes = {id(s): s for _, s in self.ancestors(needed, read_inputs) if isinstance(s, NodeProto)}
        return collections.Counter(outputs + [name for node in nodes.values() for name in read_inputs(node)])

    def is_stored_and_nonzero(self, name: str) -> bool:
        """Tells whether a tensor is made from the model's constants alone, and not just from zeros."""

        def with_indices(node: NodeProto) -> Sequence[str]:
            # Indices choose the values, as in an embedding, unless they only sort a batch for packing.
            if node.op_type in _GATHERS:
                indices = self.sources.get(self.trace_back(node.input[1], ("Cast", "Identity"))[-1])
                if getattr(indices, "op_type", None) != "TopK":
                    return node.input
            return _data_inputs(node)

        if any(source is None for _, source in self.ancestors([name], with_indices)):
            return False
        constants = []
        for _, source in self.ancestors([name], _data_inputs):
            if not isinstance(source, NodeProto):
                constants.append(source)
            elif source.op_type in _CONSTANTS:
                constants += [value for key, value in attributes(source).items() if "value" in key]
            elif source.op_type.startswith(_RANDOM):
                return True
        return any(np.any(to_array(c, self._directory) if isinstance(c, Stored) else c) for c in constants)

    def known_shape(self, name: str) -> tuple[int | str, ...] | None:
        """Returns a size or a symbol for each axis, or None if not even the number of axes is known."""
        if isinstance(tensor := self.sources.get(name), Stored):
            return tuple(tensor.dims)
        if name not in self._types or not self._types[name].HasField("shape"):
            return None
        dims = enumerate(self._types[name].shape.dim)
        return tuple(d.dim_value if d.dim_value > 0 else d.dim_param or f"{name}[{axis}]" for axis, d in dims)

    def trial_shape(self, name: str) -> tuple[int, ...] | None:
        """Returns a possible shape. Each symbol gets a size of its own, so that swapped axes would show."""
        if (shape := self.known_shape(name)) is None:
            return None
        sizes = self._trial_sizes
        return tuple(n if isinstance(n, int) else sizes.setdefault(n, len(sizes) + 3) for n in shape)

    def value(self, name: str, given: Mapping[str, np.ndarray] | None = None) -> np.ndarray:
        """Computes a tensor from the model's constants and those `given`, or raises `NotConstantError`."""
        return self._evaluate(name, dict(given or {}))

    def _evaluate(self, name: str, known: dict[str, np.ndarray]) -> np.ndarray:
        if name in known:
            return known[name]
        # This check comes first, so that no large tensor is read for a value that cannot be computed.
        if obstacle := self._obstacle(name, known):
            raise NotConstantError(obstacle)
        source = self.sources[name]
        assert source is not None
        if isinstance(source, NodeProto) and source.op_type == "Constant":
            source = next((v for v in attributes(source).values() if isinstance(v, Stored)), source)
        if isinstance(source, Stored):
            return known.setdefault(name, to_array(source, self._directory))
        if self._reads_known_shape(source) and (
            isinstance(self.sources.get(source.input[0]), Stored) or self._obstacle(source.input[0], known)
        ):
            inputs: Any = {source.input[0]: np.broadcast_to(0.0, self.trial_shape(source.input[0]) or ())}
        else:
            inputs = {part: self._evaluate(part, known) for part in source.input if part}
        # The evaluator lacks the versions of the quantisation operators before 19, which only added to them.
        opset = max(self._opset, 19) if source.op_type.lower().endswith("quantizelinear") else self._opset
        # Given a bare node, the evaluator would use the newest version of its operator.
        alone = onnx.helper.make_graph([source], "alone", [], [onnx.ValueInfoProto(name=name)])
        try:
            results: Any = ReferenceEvaluator(alone, opsets={source.domain: opset}).run(None, inputs)
        except (RuntimeError, TypeError, ValueError) as error:
            raise NotConstantError(f"the {describe(source)}, which ONNX cannot evaluate") from error
        return known.setdefault(name, results[0])

    def _obstacle(self, name: str, known: Mapping[str, np.ndarray]) -> str | None:
        """Describes what keeps a tensor from being computed, if anything does."""

        def needed(node: NodeProto) -> Sequence[str]:
            return [] if self._reads_known_shape(node) else [part for part in node.input if part not in known]

        for part, source in self.ancestors([name] * (name not in known), needed):
            if source is None:
                return f"{part!r}, which is known only at run time. Export the model with its parameters"
            if isinstance(source, NodeProto) and source.op_type.startswith(_RANDOM):
                return f"the {describe(source)}, which is random. Export the model in eval mode"
            if isinstance(source, NodeProto) and (
                source.domain not in STANDARD_DOMAINS or is_recurrent(source) or subgraphs(source)
            ):
                return f"the {describe(source)}, which rnnkit does not evaluate"
        return None if name else "an input that the node lacks"

    def _reads_known_shape(self, node: NodeProto) -> bool:
        return node.op_type in _SHAPE_READERS and self.known_shape(node.input[0]) is not None


def is_recurrent(node: NodeProto) -> bool:
    """Tells whether this is a standard `LSTM`, `GRU` or `RNN` node."""
    return node.op_type in OPERATORS and node.domain in STANDARD_DOMAINS


def name_of(node: NodeProto) -> str:
    """Returns a node's name. Names are optional in ONNX, so a node without one goes by its first output."""
    return node.name or next(filter(None, node.output), "")


def describe(node: NodeProto) -> str:
    """Names a node for a message."""
    domain = "" if node.domain in STANDARD_DOMAINS else f"{node.domain}."
    return f"{domain}{node.op_type} node {name_of(node)!r}"


def attributes(node: NodeProto) -> dict[str, Any]:
    """Returns a node's attributes, with text as `str`."""

    def decoded(value: object) -> object:
        if isinstance(value, list):
            return [decoded(item) for item in value]
        return value.decode() if isinstance(value, bytes) else value

    return {entry.name: decoded(onnx.helper.get_attribute_value(entry)) for entry in node.attribute}


def subgraphs(node: NodeProto) -> list[onnx.GraphProto]:
    """Returns the graphs among a node's attributes."""
    return [body for entry in node.attribute for body in ([entry.g] if entry.HasField("g") else entry.graphs)]


def read_inputs(node: NodeProto) -> Sequence[str]:
    """Returns the inputs whose values a node reads. Of the others, it needs only a shape or a type."""
    only_last_unread = node.op_type in _SHAPE_READERS or node.op_type.endswith("Like")
    return node.input[:-1] if only_last_unread else node.input


def _data_inputs(node: NodeProto) -> Sequence[str]:
    """Returns the inputs that a node's values are made of, without any sizes, indices or condition."""
    if node.op_type in (*_CONSTANTS, "If"):
        return []
    return node.input[:1] if node.op_type in _GATHERS + _RESHAPES else read_inputs(node)


def to_array(tensor: Stored, directory: str | None) -> np.ndarray:
    """Reads a stored tensor. `directory` holds the model's file, if the model came from one."""
    if isinstance(tensor, SparseTensorProto):
        values, indices = to_array(tensor.values, directory), to_array(tensor.indices, directory)
        dense = np.zeros(tensor.dims, values.dtype)
        np.put(dense, indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape), values)
        return dense
    if directory is None and onnx.external_data_helper.uses_external_data(tensor):
        raise ValueError(f"{tensor.name!r} is in external data that was not loaded. Pass the model's path.")
    try:
        return onnx.numpy_helper.to_array(tensor, directory or "")
    except onnx.checker.ValidationError as error:
        raise ValueError(f"cannot read the external data of {tensor.name!r}: {error}") from None
