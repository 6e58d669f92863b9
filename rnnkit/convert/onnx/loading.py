"""Opens an ONNX model and infers its shapes, without reading or copying its large tensors."""

import io
import math
import os
from collections.abc import Iterator

import onnx
import onnx.inliner
from google.protobuf import json_format, message, text_format  # type: ignore[import-untyped]
from onnx.external_data_helper import uses_external_data

from rnnkit.convert.onnx.graph import STANDARD_DOMAINS, Graph, subgraphs, to_array

_MOST_SMALL_ELEMENTS = 1024
"""Shape inference needs the values of lists of sizes and axes, which are never longer than this."""
# ONNX picks its parser by the file's extension, and each parser has an error of its own.
_PARSE_ERRORS = message.DecodeError, json_format.Error, text_format.Error, onnx.parser.ParseError
_OTHER_ERRORS = UnicodeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError


def load(source: object) -> tuple[Graph, str]:
    """Returns the main graph of anything that `from_onnx` takes, and the name of the model's exporter."""
    # torch.onnx.export either fills a buffer, which it leaves at its end, or returns a program.
    model = source.getvalue() if isinstance(source, io.BytesIO) else getattr(source, "model_proto", source)
    label, directory = f"this {type(source).__name__}", None
    try:
        if isinstance(model, str | os.PathLike):
            label, directory = os.fspath(model), os.path.dirname(os.path.abspath(model))
            model = onnx.load(model, load_external_data=False)
            for tensor in _tensors(model.graph, *model.functions):
                if uses_external_data(tensor) and _is_small(tensor):
                    tensor.CopyFrom(onnx.numpy_helper.from_array(to_array(tensor, directory), tensor.name))
        elif isinstance(model, bytes):
            model = onnx.load_from_string(model)
        if not isinstance(model, onnx.ModelProto):
            raise TypeError(f"expected an onnx.ModelProto, its bytes or its path, got {label}")
        if not model.HasField("graph"):
            raise message.DecodeError("it has no graph, and so no LSTM, GRU or RNN node")
        outline = onnx.inliner.inline_local_functions(_without_large_initializers(model))
        outline = onnx.shape_inference.infer_shapes(outline, data_prop=True)
    except (*_PARSE_ERRORS, *_OTHER_ERRORS) as error:
        raise ValueError(f"cannot read {label} as an ONNX model: {error}") from None
    opset = max((s.version for s in outline.opset_import if s.domain in STANDARD_DOMAINS), default=1)
    return Graph(outline.graph, opset, directory, stored=model.graph), model.producer_name


def _without_large_initializers(model: onnx.ModelProto) -> onnx.ModelProto:
    """Makes a copy that takes them as inputs, since ONNX's tools serialise a model, which fails at 2 GB."""
    outline = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    outline.functions.extend(model.functions)
    for field in ("node", "input", "output", "value_info"):
        getattr(outline.graph, field).extend(getattr(model.graph, field))
    for tensor in model.graph.initializer:
        if _is_small(tensor) and not uses_external_data(tensor):
            outline.graph.initializer.append(tensor)
        else:
            # Shape inference takes a vector of known length for a list of sizes, and allocates each entry.
            shape = [None] if len(tensor.dims) == 1 else tensor.dims
            described = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, shape)
            outline.graph.input.append(described)
    # The inliner skips a function with other opset versions, although the format requires equal operators.
    versions = {entry.domain: entry.version for entry in model.opset_import}
    for entry in (entry for function in outline.functions for entry in function.opset_import):
        entry.version = versions.get(entry.domain, entry.version)
    return outline


def _is_small(tensor: onnx.TensorProto) -> bool:
    return math.prod(tensor.dims) <= _MOST_SMALL_ELEMENTS


def _tensors(*graphs: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.TensorProto]:
    for graph in graphs:
        yield from getattr(graph, "initializer", ())
        for node in graph.node:
            yield from (attribute.t for attribute in node.attribute)
            yield from _tensors(*subgraphs(node))
