"""What a cell declares, and the operations that an executor hands to it."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import ClassVar, Literal, Protocol

from jax import Array
from jaxtyping import Float

from rnnkit.core import validation

State = dict[str, Float[Array, "*batch _"]]
"""Named arrays of shape `[*batch, features]`. `"h"` is also the cell's output."""

Weights = dict[str, Array]
Gates = tuple[Float[Array, "*batch features"], ...]


class Ops(Protocol):
    """The costly operations of a step. Each executor supplies its own.

    The tuned backward pass keeps the results of these from the forward pass, and recomputes the rest.
    """

    def dot(self, name: str, rows: Float[Array, "*batch _"], gates: int) -> Gates:
        """`rows` times the matrix called `name`, cut into `gates` equal parts."""

    def sigmoid(self, x: Float[Array, "*batch units"]) -> Float[Array, "*batch units"]: ...

    def tanh(self, x: Float[Array, "*batch units"]) -> Float[Array, "*batch units"]: ...

    def relu(self, x: Float[Array, "*batch units"]) -> Float[Array, "*batch units"]: ...

    def normalize(self, x: Float[Array, "*batch units"]) -> Float[Array, "*batch units"]:
        """Layer normalisation over the last axis, with no scale or shift."""


@dataclasses.dataclass(frozen=True)
class Weight:
    """One parameter: `gates` blocks of shape `block`, each drawn alone, joined on the last axis.

    Attributes:
        role: Which of the layer's initialisers draws it, or its constant. `use_bias=False` drops biases.
        block: One axis for a weight that `update` gets in `vectors`, or two for a matrix of `ops.dot`.
        gates: How many blocks there are.
        offsets: Constants added to the drawn blocks, by gate number.
    """

    role: Literal["kernel", "recurrent_kernel", "bias", "ones", "zeros"]
    block: tuple[int, ...]
    gates: int = 1
    offsets: Mapping[int, float] = dataclasses.field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.block[:-1], self.gates * self.block[-1])


@dataclasses.dataclass(frozen=True)
class Cell(abc.ABC):
    """The gate maths of one time step. A cell holds no arrays and multiplies no matrices itself."""

    features: int
    gates: ClassVar[int]

    def __post_init__(self) -> None:
        validation.check_count("features", self.features)

    def state_features(self) -> dict[str, int]:
        """The width of each part of the state."""
        return {"h": self.features}

    def initial_state(self) -> dict[str, float]:
        """The value that a part of the state starts from, and is reset to, where that is not 0."""
        return {}

    def weights(self, in_features: int) -> dict[str, Weight]:
        """The parameters. The executor applies `kernel` and `bias`; `update` uses the rest."""
        h_features = self.state_features()["h"]
        return {
            "kernel": Weight("kernel", (in_features, self.features), self.gates),
            "recurrent_kernel": Weight("recurrent_kernel", (h_features, self.features), self.gates),
            "bias": Weight("bias", (self.features,), self.gates),
        }

    def arrange(self, params: Weights) -> Weights:
        """Turns stored parameters into the weights that `update` names, once, before the loop."""
        return params

    def prepare(self, products: Gates, vectors: Weights, ops: Ops) -> Gates:
        """Changes `x @ kernel` before the bias is added. It needs no state, so it runs outside the loop."""
        return products

    def recurrent_matrices(self) -> tuple[str, ...]:
        """The names in `ops.dot` whose rows get recurrent dropout."""
        return tuple(name for name, weight in self.weights(1).items() if weight.role == "recurrent_kernel")

    @abc.abstractmethod
    def update(self, state: State, inputs: Gates, vectors: Weights, ops: Ops) -> State:
        """The next state, from `inputs = x @ kernel + bias` by gate and the one-axis weights."""
