"""`to_onnx`, which writes one `LSTM`, `GRU` or `RNN` node for each layer."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from rnnkit.cells import Cell, GRUCell
from rnnkit.convert import gates, writing
from rnnkit.convert.onnx import INPUTS, OPERATORS, ORDERS, PEEPHOLES, activations
from rnnkit.core import validation
from rnnkit.core.precision import common_dtype, enabled
from rnnkit.layers.rnn import RNN
from rnnkit.parameters import Params

if TYPE_CHECKING:
    import onnx

_OPSET = 17
"""Most runtimes read this opset. Later ones add nothing to these operators that onnxruntime can run."""


def to_onnx(
    rnn: RNN, params: Params, *, seq_lengths: bool = True, initial_state: bool = False
) -> "onnx.ModelProto":
    """A model that computes `rnn.apply(params, xs, deterministic=True)`, for any batch size and length.

    Its inputs are `xs [batch, time, in_features]` and those asked for below. Its outputs are
    `ys [batch, time, out_features]`, and the final `h`, and an LSTM's `c`, shaped like `carry.h`. Where
    the layers' states differ in shape, each layer has its own: `h_0`, `c_0`, `h_1` and so on.

    Args:
        rnn: A functional layer.
        params: Its parameters. The model has their dtype, or `rnn.dtype` if that is wider. It has float32 in
            place of bfloat16, and of float64 without `jax_enable_x64`.
        seq_lengths: Adds the input `seq_lengths [batch]`, of int32.
        initial_state: Adds an input for each of those states: `initial_h`, `initial_c`, or `initial_h_0`.
    """
    validation.check_flag("seq_lengths", seq_lengths)
    validation.check_flag("initial_state", initial_state)
    layers = writing.weights_by_layer(rnn, params, "ONNX", ORDERS)
    writing.refuse("ONNX", rnn, projection_features=None)
    dtype = enabled(common_dtype(layers, [] if rnn.dtype is None else np.zeros((), rnn.dtype)))
    if dtype == jnp.bfloat16:  # onnxruntime has no recurrent kernels for it.
        dtype = np.dtype(np.float32)
    states = _states(rnn)

    graph = _Builder()
    graph.input("xs", dtype, ["batch", "time", len(layers[0][0]["kernel"])])
    feeds: list[dict[str, str]] = [{} for _ in layers]
    if seq_lengths:
        graph.input("seq_lengths", np.dtype(np.int32), ["batch"])
        feeds = [{"sequence_lens": "seq_lengths"} for _ in layers]
    for name, (part, numbers, shape) in states.items() if initial_state else ():
        graph.input(f"initial_{name}", dtype, shape)
        role = f"initial_{part}"
        for number in numbers:
            feeds[number][role] = f"layer_{number}.{role}"
        graph.node("Split", [f"initial_{name}"], *(feeds[number][role] for number in numbers), axis=0)

    # onnxruntime does not implement layout=1, so the nodes are time-major.
    inputs = graph.node("Transpose", ["xs"], "xs_by_time", perm=[1, 0, 2])
    for number, (cell, directions, feed) in enumerate(zip(rnn.cells, layers, feeds, strict=True)):
        name = f"layer_{number}"
        for role, array in _weights(cell, directions).items():
            feed[role] = graph.constant(f"{name}.{role}", array.astype(dtype))
        outputs = _join(graph, rnn, cell, name, _recurrent_node(graph, rnn, cell, name, feed | {"X": inputs}))
        inputs = graph.node("Add", [outputs, inputs], f"{name}.sum") if rnn.residual and number else outputs
    graph.node("Transpose", [inputs], "ys", perm=[1, 0, 2])
    graph.output("ys", dtype, ["batch", "time", rnn.out_features])

    # For a row of no steps, onnxruntime's final state is zeros, or even memory that it never wrote.
    is_empty = _empty_rows(graph, seq_lengths)
    for name, (part, numbers, shape) in states.items():
        if not initial_state:
            graph.constant(f"initial_{name}", np.zeros((), dtype))
        stacked = graph.node("Concat", [f"layer_{n}.{part}" for n in numbers], f"final_{name}", axis=0)
        graph.node("Where", [is_empty, f"initial_{name}", stacked], name)
        graph.output(name, dtype, shape)
    return graph.model()


def _states(rnn: RNN) -> dict[str, tuple[str, list[int], list[int | str]]]:
    """Returns, for each output that is a state, which part of which layers it holds, and its shape."""
    widths = [cell.state_features() for cell in rnn.cells]
    groups = {"": list(range(len(widths)))}
    if any(own != widths[0] for own in widths):
        groups = {f"_{number}": [number] for number in groups[""]}
    return {
        part + suffix: (part, numbers, [len(numbers) * (1 + rnn.bidirectional), "batch", int(width)])
        for suffix, numbers in groups.items()
        for part, width in widths[numbers[0]].items()
    }


def _weights(cell: Cell, directions: list[gates.Arrays]) -> gates.Arrays:
    split = [gates.split(cell, weights, ORDERS) for weights in directions]
    arrays = {"W": [part.kernel.T for part in split], "R": [part.recurrent_kernel.T for part in split]}
    if "bias" in directions[0]:
        arrays["B"] = [np.r_[part.input_bias, part.recurrent_bias] for part in split]
    if "peepholes" in directions[0]:
        arrays["P"] = [gates.reorder(w["peepholes"], gates.OUR_PEEPHOLES, PEEPHOLES) for w in directions]
    return {role: np.stack(parts) for role, parts in arrays.items()}


def _join(graph: "_Builder", rnn: RNN, cell: Cell, name: str, outputs: str) -> str:
    """Merges the directions of a node's `[time, directions, batch, features]`."""
    width = cell.features * (2 if rnn.bidirectional and rnn.merge == "concat" else 1)
    if rnn.merge == "sum":
        axes = graph.constant(f"{name}.axes", np.array([1], np.int64))
        outputs = graph.node("ReduceSum", [outputs, axes], f"{name}.merged")
    if rnn.merge == "mean":
        outputs = graph.node("ReduceMean", [outputs], f"{name}.merged", axes=[1])
    by_row = graph.node("Transpose", [outputs], f"{name}.by_row", perm=[0, 2, 1, 3])
    # The last size is spelled out, because an input of no steps would leave a -1 undetermined.
    shape = graph.constant(f"{name}.shape", np.array([0, 0, width], np.int64))
    return graph.node("Reshape", [by_row, shape], f"{name}.ys")


def _recurrent_node(graph: "_Builder", rnn: RNN, cell: Cell, name: str, feed: dict[str, str]) -> str:
    direction = "bidirectional" if rnn.bidirectional else "reverse" if rnn.reverse else "forward"
    attributes: dict[str, Any] = {"hidden_size": int(cell.features), "direction": direction}
    if isinstance(cell, GRUCell):
        attributes["linear_before_reset"] = int(cell.reset_after)
    if clip := getattr(cell, "clip", None):
        attributes["clip"] = float(clip)
    operator = next(operator for operator, cls in OPERATORS.items() if cls is type(cell))
    attributes |= activations.write(operator, cell, 2 if rnn.bidirectional else 1)
    count = max(map(INPUTS.index, feed)) + 1
    inputs = [feed.get(role, "") for role in INPUTS[:count]]
    outputs = [f"{name}.{part}" for part in ("Y", *cell.state_features())]
    return graph.node(operator, inputs, *outputs, name=name, **attributes)


def _empty_rows(graph: "_Builder", has_lengths: bool) -> str:
    """Adds a flag for each row that has no steps, in a shape that broadcasts against a state."""
    if has_lengths:
        lengths = graph.node("Cast", ["seq_lengths"], "lengths", to=graph.element_type(np.dtype(np.int64)))
    else:
        lengths = graph.node("Shape", ["xs"], "lengths", start=1, end=2)
    last_axis = graph.constant("last_axis", np.array([1], np.int64))
    column = graph.node("Unsqueeze", [lengths, last_axis], "column")
    return graph.node("Equal", [column, graph.constant("zero", np.zeros((), np.int64))], "is_empty")


class _Builder:
    """Builds a graph, whose tensors it refers to by name."""

    def __init__(self) -> None:
        from onnx import helper, numpy_helper

        self._helper, self._from_array = helper, numpy_helper.from_array
        self._graph = helper.make_graph([], "rnnkit", [], [])
        self.element_type = helper.np_dtype_to_tensor_dtype

    def input(self, name: str, dtype: np.dtype, shape: Sequence[int | str]) -> None:
        self._graph.input.append(self._helper.make_tensor_value_info(name, self.element_type(dtype), shape))

    def output(self, name: str, dtype: np.dtype, shape: Sequence[int | str]) -> None:
        self._graph.output.append(self._helper.make_tensor_value_info(name, self.element_type(dtype), shape))

    def constant(self, name: str, array: np.ndarray) -> str:
        self._graph.initializer.append(self._from_array(array, name))
        return name

    def node(self, operator: str, inputs: list[str], *outputs: str, **attributes: Any) -> str:
        """Adds a node, and returns its first output."""
        self._graph.node.append(self._helper.make_node(operator, inputs, outputs, **attributes))
        return outputs[0]

    def model(self) -> "onnx.ModelProto":
        # The default is the newest file format, which runtimes learn to read only later.
        opsets = [self._helper.make_opsetid("", _OPSET)]
        return self._helper.make_model_gen_version(self._graph, opset_imports=opsets, producer_name="rnnkit")
