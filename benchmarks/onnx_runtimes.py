"""Runs a layer's own weights in onnxruntime and OpenVINO, on a CPU, and checks that they give its results.

Each function returns two ways to run, on all cores and on one, since a narrow layer is often faster on one.
"""

import functools
import os
import sys
from typing import Any, NamedTuple

import numpy as np

import rnnkit
import rnnkit.convert
from benchmarks.peak import CORES
from benchmarks.timing import Run
from benchmarks.workloads import check

# Both libraries report their use over the network by default. OpenVINO's client is a package of its own,
# and it takes a stub where that cannot be imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]


class Model(NamedTuple):
    serialized: bytes
    feed: dict[str, np.ndarray]
    expected: np.ndarray


def of_sequences(rnn: rnnkit.RNN, params: Any, xs: Any, lengths: np.ndarray | None, ys: Any) -> Model:
    """Inputs and outputs are in the operator's own time-major layout, so nothing is transposed."""
    exported = rnnkit.convert.to_onnx(rnn, params, seq_lengths=lengths is not None)
    expected = np.reshape(ys, (*ys.shape[:2], -1, rnn.cells[0].features)).transpose(1, 2, 0, 3)
    inputs = [np.swapaxes(xs, 0, 1), *([] if lengths is None else [lengths])]
    return _recurrent_part(exported, inputs, slice(1), expected)


def of_step(rnn: rnnkit.RNN, params: Any, carry: rnnkit.Carry, x: Any, y: Any) -> Model:
    """The model takes the state and returns the next one."""
    exported = rnnkit.convert.to_onnx(rnn, params, seq_lengths=False, initial_state=True)
    inputs = [x[None], *(getattr(carry, part) for part in rnn.cells[0].state_features())]
    return _recurrent_part(exported, inputs, slice(1, None), np.asarray(y)[None])


def _recurrent_part(exported: Any, inputs: list[Any], outputs: slice, expected: np.ndarray) -> Model:
    """Keeps the nodes from the first recurrent one to the last, and fixes the sizes of their inputs."""
    from onnx import TensorProto, helper

    places = [place for place, node in enumerate(exported.graph.node) if node.op_type in ("LSTM", "GRU")]
    nodes = exported.graph.node[places[0] : places[-1] + 1]
    used = {name for node in nodes for name in node.input}
    constants = {tensor.name: tensor for tensor in exported.graph.initializer if tensor.name in used}
    names = [name for name in nodes[0].input if name and name not in constants]
    feed = {name: np.array(array, order="C") for name, array in zip(names, inputs, strict=True)}
    wanted = nodes[-1].output[outputs]
    nodes[-1].output[:] = [name if name in wanted else "" for name in nodes[-1].output]
    graph = helper.make_graph(
        nodes,
        "layer",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feed.items()
        ],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in wanted],
        list(constants.values()),
    )
    model = helper.make_model_gen_version(graph, opset_imports=exported.opset_import)
    return Model(model.SerializeToString(), feed, expected)


def with_onnxruntime(model: Model, bound: bool = False) -> list[Run]:
    """With `bound`, inputs and outputs are buffers that are bound once, so a call converts nothing."""
    import onnxruntime

    def way(threads: int) -> Run:
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(model.serialized, settings, ["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        results = session.run(names, model.feed)
        check("onnxruntime", results[0], model.expected)
        if not bound:
            return functools.partial(session.run, names, model.feed)
        binding, to_value = session.io_binding(), onnxruntime.OrtValue.ortvalue_from_numpy
        for name, array in model.feed.items():
            binding.bind_ortvalue_input(name, to_value(array))
        for name, array in zip(names, results, strict=True):
            binding.bind_ortvalue_output(name, to_value(array))
        return lambda: (session.run_with_iobinding(binding), model, results)  # The arrays must stay alive.

    return [way(threads) for threads in {CORES, 1}]


def with_openvino(model: Model) -> list[Run]:
    import openvino

    def way(threads: int) -> Run:
        # Left to itself, OpenVINO computes in bfloat16 on processors that have it.
        settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
        core = openvino.Core()
        compiled = core.compile_model(
            core.read_model(model.serialized), "CPU", settings | {"INFERENCE_NUM_THREADS": threads}
        )
        request = compiled.create_infer_request()
        check("OpenVINO", request.infer(model.feed)[0], model.expected)
        return functools.partial(request.infer, share_outputs=True)  # The request keeps its inputs.

    return [way(threads) for threads in {CORES, 1}]
