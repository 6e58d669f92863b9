"""Reads one recurrent ONNX node, and tells whether it is the layer above another."""

import contextlib
import dataclasses
import functools
import math
from typing import Any

import numpy as np
import onnx

from rnnkit.cells import Cell
from rnnkit.convert import gates
from rnnkit.convert.onnx import INPUTS, OPERATORS, ORDERS, PEEPHOLES, activations
from rnnkit.convert.onnx.graph import Graph, NotConstantError, attributes, describe, name_of, read_inputs
from rnnkit.convert.reading import Direction, floats, unsupported
from rnnkit.core import validation

_UNDERSTOOD = {"hidden_size", "direction", "layout", "linear_before_reset", "clip", "output_sequence"}
_UNDERSTOOD |= {"activations", "activation_alpha", "activation_beta"}
_REARRANGING = "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity"
_MERGES = {"ReduceSum": "sum", "ReduceMean": "mean"}
_DIRECTIONS = "forward", "reverse", "bidirectional"
_STATES = "initial_h", "initial_c"


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """An `LSTM`, `GRU` or `RNN` node, and the graph that it is in."""

    graph: Graph
    proto: onnx.NodeProto

    @property
    def name(self) -> str:
        """What `node=` calls it."""
        return name_of(self.proto)

    def __str__(self) -> str:
        return describe(self.proto)

    def read(self, ignore_initial_state: bool) -> list[Direction]:
        """Returns the node's one or two directions."""
        for name, value in self._attributes.items():
            if name not in _UNDERSTOOD and (name, value) != ("input_forget", 0):
                raise unsupported(str(self), name, value, "no such option")
        direction = self._attributes.get("direction", "forward")
        validation.check_choice(f"the direction of {self}", direction, _DIRECTIONS)
        count = self._directions
        features = self._attributes.get("hidden_size") or self._weight("R", count, None, None).shape[-1]
        cells = self._cells(features)
        width = cells[0].gates * features
        kernels = self._weight("W", count, width, None)
        recurrent_kernels = self._weight("R", count, width, features)
        biases = self._weight("B", count, 2 * width) if "B" in self._inputs else None
        peepholes = self._weight("P", count, 3 * features) if "P" in self._inputs else None
        self._check_initial_state(features, ignore_initial_state)
        directions = []
        for index, cell in enumerate(cells):
            pair = () if biases is None else np.split(biases[index], 2)
            products = gates.Products(kernels[index].T, recurrent_kernels[index].T, *pair)
            weights = gates.merge(cell, products, ORDERS)
            if peepholes is not None:
                weights["peepholes"] = gates.reorder(peepholes[index], PEEPHOLES, gates.OUR_PEEPHOLES)
            label = f"the backward direction of {self}" if index else str(self)
            directions.append(Direction(label, cell, weights, {"reverse": direction == "reverse"}))
        return directions

    def is_stacked_on(self, lower: "Node", bottom: "Node") -> bool:
        """Tells whether this is the next layer above `lower`, in a stack that starts at `bottom`."""
        graph = self.graph
        path = graph.trace_back(self._inputs["X"], (*_REARRANGING, *_MERGES))
        if graph is not lower.graph or path[-1] != lower.proto.output[0]:
            return False
        # A stack gives out only its top layer's outputs, and takes every layer's state from its caller.
        states = [self._inputs[name] for name in _STATES if name in self._inputs]
        upstream = {name for name, _ in graph.ancestors(states, read_inputs)}
        if any(graph.uses[name] > 1 for name in path) or upstream.intersection(lower.proto.output):
            return False
        try:
            return self._receives_joined_outputs(lower, bottom)
        except NotConstantError:  # That includes a reshape that does not fit.
            return False

    @functools.cached_property
    def merge(self) -> str:
        """How the graph joins the two directions. Anything but their sum or their mean leaves them whole."""
        graph = self.graph
        for node in graph.proto.node:
            if self._directions == 1 or (merge := _MERGES.get(node.op_type)) is None:
                continue
            path = graph.trace_back(node.input[0], _REARRANGING)
            if path[-1] == self.proto.output[0] and all(graph.uses[name] == 1 for name in path):
                given, joined = self._trial_outputs(self)
                with contextlib.suppress(NotConstantError):
                    result = graph.value(node.output[0], given)
                    if np.array_equal(np.sort(result, axis=None), joined[merge].ravel()):
                        return merge
        return "concat"

    def _trial_outputs(self, bottom: "Node") -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Returns numbered values for `Y`, and what each merge makes of them: `[time, batch, features]`."""
        shape = self.graph.trial_shape(bottom._inputs["X"]) or (5, 7)
        steps, batch = reversed(shape[:2]) if bottom._is_batch_major else shape[:2]
        shape = steps, batch, self._directions, self._weight("R", None, None, None).shape[-1]
        numbered = np.arange(math.prod(shape), dtype=np.float64).reshape(shape)
        outputs = numbered.swapaxes(0, 1) if self._is_batch_major else numbered.swapaxes(1, 2)
        joined = {
            "concat": numbered.reshape(steps, batch, -1),
            "sum": numbered.sum(2),
            "mean": numbered.mean(2),
        }
        return {self.proto.output[0]: outputs}, joined

    def _receives_joined_outputs(self, lower: "Node", bottom: "Node") -> bool:
        """Runs the nodes between two layers on numbered outputs, since exporters spell them in many ways."""
        given, joined = lower._trial_outputs(bottom)
        expected = joined[lower.merge]
        # Some exporters compute each layer's lengths anew, from the shape of its input.
        if self._lengths != lower._lengths and not np.array_equal(
            self.graph.value(self._lengths, given), self.graph.value(lower._lengths)
        ):
            return False
        received = self.graph.value(self._inputs["X"], given)
        return np.array_equal(received, expected.swapaxes(0, 1) if self._is_batch_major else expected)

    @functools.cached_property
    def _attributes(self) -> dict[str, Any]:
        return attributes(self.proto)

    @functools.cached_property
    def _inputs(self) -> dict[str, str]:
        return {role: name for role, name in zip(INPUTS, self.proto.input, strict=False) if name}

    @property
    def _directions(self) -> int:
        return 2 if self._attributes.get("direction") == "bidirectional" else 1

    @property
    def _is_batch_major(self) -> bool:
        return bool(self._attributes.get("layout"))

    @property
    def _lengths(self) -> str:
        return self.graph.trace_back(self._inputs.get("sequence_lens", ""), ("Cast", "Identity"))[-1]

    def _weight(self, role: str, *shape: int | None) -> np.ndarray:
        try:
            return floats(f"{role} of {self}", self.graph.value(self._inputs.get(role, "")), *shape)
        except NotConstantError as error:
            raise ValueError(f"{role} of {self} is not stored in the model: it depends on {error}.") from None

    def _cells(self, features: int) -> list[Cell]:
        """Returns the cell of each direction."""
        operator = self.proto.op_type
        shared: dict[str, Any] = {}
        if operator == "GRU":
            shared["reset_after"] = bool(self._attributes.get("linear_before_reset"))
        if operator == "LSTM":
            shared["peepholes"] = "P" in self._inputs
        clip = activations.shortest(self._attributes.get("clip", math.inf))
        if not clip > 0:
            raise unsupported(str(self), "clip", clip, "only positive limits")
        shared["clip"] = clip if clip < math.inf else None
        own = activations.read(str(self), operator, self._attributes, self._directions)
        return [OPERATORS[operator](features, **shared, **options) for options in own]

    def _check_initial_state(self, features: int, ignore_values: bool) -> None:
        for role, name in self._inputs.items():
            if role not in _STATES:
                continue
            width = (self.graph.known_shape(name) or (features,))[-1]
            if isinstance(width, int) and width != features:
                raise ValueError(
                    f"{self} has hidden_size={features}, but its {role} has {width} features. PyTorch writes "
                    "such a broken node for an LSTM with proj_size, which from_torch can convert."
                )
            if not ignore_values and self.graph.is_stored_and_nonzero(name):
                raise ValueError(
                    f"{self} starts from an {role} that is stored in the model, {name!r}, and a layer starts "
                    "from zeros. Convert with ignore_initial_state=True, and pass it as initial_carry."
                )
