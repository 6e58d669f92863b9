"""Questions about an ONNX graph: where a tensor comes from, and its value. Importing this loads ONNX."""

import collections
import io
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx.reference import ReferenceEvaluator

from rnnkit.convert import onnx_operators

_STANDARD_DOMAINS = "", "ai.onnx"
_READS_ONLY_SHAPE = "Shape", "Size"
_FILLING = "ConstantOfShape", "ConstantFill"
_VALUE_INPUTS = dict.fromkeys(_READS_ONLY_SHAPE + _FILLING, 0) | dict.fromkeys(
    ("CastLike", "Expand", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Unsqueeze"), 1
)
"""How many inputs give an operator its values, where the rest give only sizes, indices or a type."""
_RANDOM = "Random", "Bernoulli", "Multinomial", "Dropout"


class NotConstantError(Exception):
    """A value is known only when the model runs. The argument names the tensor that is to blame."""


def load(model_or_path: Any) -> "Graph":
    """The main graph of a model, of its bytes, or of its file together with any external data."""
    # torch.onnx.export either fills a buffer, which it leaves at its end, or returns a program.
    if isinstance(model_or_path, io.BytesIO):
        model_or_path = model_or_path.getvalue()
    model_or_path = getattr(model_or_path, "model_proto", model_or_path)
    try:
        if isinstance(model_or_path, str | os.PathLike):
            model = onnx.load(model_or_path)
        elif isinstance(model_or_path, bytes):
            model = onnx.load_from_string(model_or_path)
        else:
            model = model_or_path
    except (DecodeError, onnx.checker.ValidationError) as error:
        what = "the bytes" if isinstance(model_or_path, bytes) else model_or_path
        raise ValueError(f"cannot read {what} as an ONNX model: {error}") from None
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(f"expected an onnx.ModelProto, its bytes or its path, got a {type(model).__name__}")
    model = onnx.shape_inference.infer_shapes(onnx.inliner.inline_local_functions(model), data_prop=True)
    version = max(
        (opset.version for opset in model.opset_import if opset.domain in _STANDARD_DOMAINS), default=1
    )
    return Graph(model.graph, version)


class Graph:
    """One graph. The body of an `If`, `Loop` or `Scan` is another, which also sees its parent's tensors."""

    def __init__(self, proto: onnx.GraphProto, opset: int, parent: "Graph | None" = None) -> None:
        self.proto, self.opset = proto, opset
        self._sources: dict[str, Any] = dict(parent._sources if parent else {})
        self._sources |= dict.fromkeys(value.name for value in proto.input)
        self._sources |= {tensor.name: tensor for tensor in proto.initializer}
        self._sources |= {name: node for node in proto.node for name in node.output if name}
        self._types: dict[str, Any] = dict(parent._types if parent else {})
        self._types |= {v.name: v.type.tensor_type for v in (*proto.input, *proto.value_info, *proto.output)}
        self._uses = collections.Counter(_uses(proto))
        self._trial_sizes: dict[Any, int] = {}

    def recurrent_nodes(self) -> Iterator[tuple["Graph", onnx.NodeProto]]:
        """The `LSTM`, `GRU` and `RNN` nodes, in order, here and in the bodies of other nodes."""
        for node in self.proto.node:
            if node.op_type in onnx_operators.CELLS and node.domain in _STANDARD_DOMAINS:
                yield self, node
            for body in _bodies(node):
                yield from Graph(body, self.opset, self).recurrent_nodes()

    def behind(self, name: str, operators: tuple[str, ...]) -> list[str]:
        """`name`, and the first inputs that lead to it, for as far as they pass only through `operators`."""
        path = [name]
        while isinstance(node := self._sources.get(path[-1]), onnx.NodeProto) and node.op_type in operators:
            path.append(node.input[0])
        return path

    def uses(self, name: str) -> int:
        """How many nodes and outputs read a tensor's values."""
        return self._uses[name]

    def ancestors(self, name: str) -> set[str]:
        """`name` and all the tensors whose values, and not merely shapes, reach it."""
        found, waiting = set(), [name]
        while waiting:
            if (name := waiting.pop()) and name not in found:
                found.add(name)
                if isinstance(node := self._sources.get(name), onnx.NodeProto):
                    waiting += _reads(node)
        return found

    def is_stored_and_nonzero(self, name: str) -> bool:
        """Whether a tensor is made from the file's constants alone, in any shape, and not just from zeros."""
        sources = [self._sources.get(ancestor) for ancestor in self.ancestors(name)]
        if any(source is None for source in sources):
            return False
        constants = [_to_array(source) for source in sources if isinstance(source, onnx.TensorProto)]
        for node in (source for source in sources if isinstance(source, onnx.NodeProto)):
            if node.op_type == "Constant":
                constants.append(self.value(node.output[0]))
            elif node.op_type in _FILLING:
                fill = attributes(node).get("value", 0)
                constants.append(_to_array(fill) if isinstance(fill, onnx.TensorProto) else np.array(fill))
            elif node.op_type.startswith(_RANDOM):
                return True
        return any(constant.any() for constant in constants)

    def known_shape(self, name: str) -> tuple[int | str, ...] | None:
        """Sizes or their symbols, or None if not even the number of axes is known."""
        if name not in self._types or not self._types[name].HasField("shape"):
            tensor = self._sources.get(name)
            return tuple(tensor.dims) if isinstance(tensor, onnx.TensorProto) else None
        dims = enumerate(self._types[name].shape.dim)
        return tuple(d.dim_value if d.dim_value > 0 else d.dim_param or f"{name}[{axis}]" for axis, d in dims)

    def trial_shape(self, name: str) -> tuple[int, ...] | None:
        """A shape that the tensor could have. Each symbol gets a size of its own, so a swap would show."""
        if (shape := self.known_shape(name)) is None:
            return None
        sizes = self._trial_sizes
        return tuple(
            size if isinstance(size, int) else sizes.setdefault(size, len(sizes) + 3) for size in shape
        )

    def value(self, name: str, given: Mapping[str, np.ndarray] | None = None) -> np.ndarray:
        """Folds a tensor to a constant, from the file's own and `given`, or raises `NotConstantError`."""
        return self._evaluate(name, dict(given or {}))

    def _evaluate(self, name: str, known: dict[str, Any]) -> np.ndarray:
        if name in known:
            return known[name]
        source = self._sources.get(name)
        if isinstance(source, onnx.TensorProto):
            return known.setdefault(name, _to_array(source))
        if source is None or not _is_foldable(source):
            raise NotConstantError(name)
        for attribute in source.attribute:
            _check_loaded(attribute.t)
        try:
            inputs = {part: self._evaluate(part, known) for part in source.input if part}
        except NotConstantError:
            if (
                source.op_type not in _READS_ONLY_SHAPE
                or (shape := self.trial_shape(source.input[0])) is None
            ):
                raise
            inputs = {source.input[0]: np.broadcast_to(np.float32(0), shape)}
        # Given a bare node, the evaluator would use the newest version of its operator.
        alone = onnx.helper.make_graph([source], "alone", [], [onnx.ValueInfoProto(name=name)])
        (known[name],) = ReferenceEvaluator(alone, opsets={source.domain: self.opset}).run(None, inputs)
        return known[name]


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """A node's attributes, with text as `str`."""

    def decoded(value: Any) -> Any:
        if isinstance(value, list):
            return [decoded(item) for item in value]
        return value.decode() if isinstance(value, bytes) else value

    return {
        attribute.name: decoded(onnx.helper.get_attribute_value(attribute)) for attribute in node.attribute
    }


def _is_foldable(node: onnx.NodeProto) -> bool:
    changes = node.op_type.startswith(_RANDOM) or node.op_type in onnx_operators.CELLS
    return node.domain in _STANDARD_DOMAINS and not changes and not _bodies(node)


def _bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _reads(node: onnx.NodeProto) -> list[str]:
    """The tensors whose values a node reads, also from within its bodies."""
    own = list(node.input[: _VALUE_INPUTS.get(node.op_type)])
    return own + [name for body in _bodies(node) for name in _uses(body)]


def _uses(graph: onnx.GraphProto) -> list[str]:
    return [name for node in graph.node for name in _reads(node)] + [value.name for value in graph.output]


def _to_array(tensor: onnx.TensorProto) -> np.ndarray:
    _check_loaded(tensor)
    return onnx.numpy_helper.to_array(tensor)


def _check_loaded(tensor: onnx.TensorProto) -> None:
    # ONNX would look in the working directory, where a file of that name may belong to another model.
    if onnx.external_data_helper.uses_external_data(tensor):
        raise ValueError(
            f"{tensor.name!r} is in an external data file that was not loaded. Pass the model's path."
        )
