"""Sets up a workload in Flax, Keras, PyTorch or onnxruntime, in the way that each runs fastest.

A function returns None where its library is missing or cannot run on this device.
"""

import importlib.util
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax import Array

from benchmarks.workloads import KEY, Compiled, Form, Shape, compile_work, random_weights

FLAX_CELLS: dict[str, Any] = {"LSTM": nn.OptimizedLSTMCell, "GRU": nn.GRUCell}
FLAX_UNROLLS = 1, 4
DENSE = Form()


def with_flax(
    cell: str | type[nn.RNNCellBase],
    shape: Shape,
    train: bool,
    unroll: int,
    dtype: str = "float32",
    form: Form = DENSE,
) -> Compiled:
    make_cell: Any = FLAX_CELLS[cell] if isinstance(cell, str) else cell

    class Stack(nn.Module):
        @nn.compact
        def __call__(self, xs: Any, lengths: Any) -> Array:
            for _ in range(form.layers):
                rnns: Any = [
                    nn.RNN(make_cell(shape.width, dtype=dtype), unroll=unroll) for _ in range(form.directions)
                ]
                xs = (nn.Bidirectional(*rnns[:2]) if form.bidirectional else rnns[0])(xs, seq_lengths=lengths)
            return xs

    module: Any = Stack()
    weights = random_weights(lambda: module.init(KEY, shape.data(), form.lengths))
    return compile_work(module.apply, weights, shape, train, form.lengths)


def with_keras(cell: str, shape: Shape, train: bool, form: Form) -> Compiled | None:
    if not importlib.util.find_spec("keras"):
        return None
    import keras

    # Orthogonal initialisation would take longer than the race.
    options = {"return_sequences": True, "recurrent_initializer": "glorot_uniform"}
    layers = [getattr(keras.layers, cell)(shape.width, **options) for _ in range(form.layers)]
    layers = [keras.layers.Bidirectional(layer) if form.bidirectional else layer for layer in layers]
    for index, layer in enumerate(layers):
        layer.build((shape.batch, shape.steps, form.directions * shape.width if index else shape.inputs))

    def outputs(weights: list[list[Array]], xs: Array, mask: Array | None) -> Array:
        for layer, trainable in zip(layers, weights, strict=True):
            others = [variable.value for variable in layer.non_trainable_variables]
            xs, _ = layer.stateless_call(trainable, others, xs, mask=mask)
        return xs

    weights = [[variable.value for variable in layer.trainable_variables] for layer in layers]
    mask = None if form.lengths is None else np.arange(shape.steps) < form.lengths[:, None]
    return compile_work(outputs, weights, shape, train, mask)


def with_torch(
    cell: str, shape: Shape, train: bool, dtype: str = "float32", form: Form = DENSE
) -> Callable[[], object] | None:
    """PyTorch runs on JAX's device, and its input is time-major or already packed."""
    if not importlib.util.find_spec("torch"):
        return None
    import torch

    on_gpu = jax.default_backend() == "gpu"
    if jax.default_backend() != "cpu" and not (on_gpu and torch.cuda.is_available()):
        return None
    where: dict[str, Any] = {"device": "cuda" if on_gpu else "cpu", "dtype": getattr(torch, dtype)}
    options = {"num_layers": form.layers, "bidirectional": form.bidirectional, **where}
    module = getattr(torch.nn, cell)(shape.inputs, shape.width, **options).train(train)
    xs: Any = torch.tensor(shape.data().swapaxes(0, 1).copy(), **where)
    if form.lengths is not None:
        xs = torch.nn.utils.rnn.pack_padded_sequence(xs, form.lengths.tolist(), enforce_sorted=False)

    def unpacked(sequences: Any) -> Any:
        return sequences if form.lengths is None else sequences.data

    arguments = [unpacked(xs).requires_grad_(train), *module.parameters()]

    def run() -> object:
        with torch.inference_mode(not train):
            result = unpacked(module(xs)[0])
            if train:
                result = torch.autograd.grad(result.float().square().sum(), arguments)
        if on_gpu:
            torch.cuda.synchronize()
        return result

    return run


def with_onnxruntime(cell: str, shape: Shape, form: Form) -> Callable[[], object] | None:
    """The forward pass on a CPU: one node for each layer, with time-major input."""
    if jax.default_backend() != "cpu" or not importlib.util.find_spec("onnxruntime"):
        return None
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    rng, gates, width = np.random.default_rng(0), {"LSTM": 4, "GRU": 3}[cell], shape.width
    feed = {"x0": shape.data().swapaxes(0, 1).copy()}
    feed |= {} if form.lengths is None else {"lengths": form.lengths}
    options: dict[str, Any] = {"linear_before_reset": 1} if cell == "GRU" else {}
    options |= {"hidden_size": width, "direction": "bidirectional" if form.bidirectional else "forward"}
    nodes, constants = [], {"joined": np.array([0, 0, -1])}
    for layer in range(form.layers):
        columns = form.directions * width if layer else shape.inputs
        sizes = {"W": (gates * width, columns), "R": (gates * width, width), "B": (2 * gates * width,)}
        for name, size in sizes.items():
            constants[f"{name}{layer}"] = (
                rng.standard_normal((form.directions, *size), np.float32) / size[-1] ** 0.5
            )
        names = [f"{name}{layer}" for name in ("x", *sizes)] + [*feed][1:]
        nodes += [
            helper.make_node(cell, names, [f"y{layer}"], **options),
            helper.make_node("Transpose", [f"y{layer}"], [f"t{layer}"], perm=[0, 2, 1, 3]),
            helper.make_node("Reshape", [f"t{layer}", "joined"], [f"x{layer + 1}"]),
        ]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feed.items()
    ]
    output = helper.make_tensor_value_info(f"x{form.layers}", TensorProto.FLOAT, None)
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, cell, inputs, [output], initializers)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    settings = onnxruntime.SessionOptions()
    # Threads that went on spinning would slow the library that is timed next.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings, ["CPUExecutionProvider"])
    return lambda: session.run(None, feed)
