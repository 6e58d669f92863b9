"""What a cell declares, and the operations that an executor hands to it."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, Protocol

from jax import Array
from jaxtyping import Float, Inexact

from rnnkit.core import validation

State = dict[str, Inexact[Array, "*batch _"]]
"""Named arrays, usually of shape `[*batch, features]`."""

Weights = dict[str, Array]
Gates = tuple[Float[Array, "*batch features"], ...]


class Ops(Protocol):
    """The costly operations of a step. Each executor supplies its own.

    The tuned backward pass keeps the results of these from the forward pass, and recomputes the rest.
    """

    def dot(self, name: str, rows: Float[Array, "*batch _"], gates: int) -> Gates:
        """`rows` times the matrix called `name`, cut into `gates` equal parts."""

    def block_dot(self, name: str, rows: Float[Array, "*batch _"], gates: int) -> Gates:
        """`dot` with a block-diagonal matrix for each gate, whose blocks are stored side by side.

        For rows of `heads * K`, that is a matrix of `[K, gates * heads * N]`. A gate is `heads * N` wide.
        """

    def convolve(self, name: str, rows: Float[Array, "..."], gates: int) -> Gates:
        """`dot` as a convolution of `[*batch, *spatial, C]` with `[*window, C, N]`, with "SAME" padding."""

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
        block: With two or more axes it is a matrix for `ops`, unless its role is `"elementwise"`. Any other
            weight comes in `vectors`.
        gates: How many blocks there are.
        offsets: Constants added to the drawn blocks, by gate number.
        init: A function of `(key, block, dtype)` that draws each block, in place of the role's.
        scale: Multiplies what is drawn, so that a weight can differ in size and still follow its role.
        key_of: The name of another weight whose key this one is drawn with, so that the two can agree.
    """

    role: Literal["kernel", "recurrent_kernel", "bias", "ones", "zeros", "elementwise"]
    block: tuple[int, ...]
    gates: int = 1
    offsets: Mapping[int, float] = dataclasses.field(default_factory=dict)
    init: Callable[..., Any] | None = dataclasses.field(default=None, kw_only=True, compare=False)
    scale: float = dataclasses.field(default=1.0, kw_only=True)
    key_of: str | None = dataclasses.field(default=None, kw_only=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.block[:-1], self.gates * self.block[-1]) if self.block else ()


@dataclasses.dataclass(frozen=True)
class Cell(abc.ABC):
    """The gate maths of one time step. A cell holds no arrays and multiplies no matrices itself."""

    features: int
    gates: ClassVar[int]

    def __post_init__(self) -> None:
        validation.check_count("features", self.features)

    def state_features(self) -> Mapping[str, Any]:
        """The width of each part of the state, or its shape as a tuple."""
        return {"h": self.features}

    def initial_state(self) -> Mapping[str, complex]:
        """What a part starts from and is reset to, if not 0. A complex value makes the part complex."""
        return {}

    def output_features(self) -> int:
        """The width of `output`. By default that of `h` if it is a vector, and otherwise `features`."""
        return _h_features(self)

    def side_features(self) -> dict[str, int]:
        """The width of each side input. They follow the other `inputs`, in this order."""
        return {}

    def spatial_axes(self) -> int:
        """How many axes the input has between time and features. The state and the output get them too."""
        return 0

    def weights(self, in_features: int) -> dict[str, Weight]:
        """The parameters. The layer applies `kernel` and `bias`, and `update` uses the rest.

        Without a `kernel`, or with spatial axes, the layer applies nothing and the cell sees its raw input.
        """
        return {
            "kernel": Weight("kernel", (in_features, self.features), self.gates),
            "recurrent_kernel": Weight("recurrent_kernel", (_h_features(self), self.features), self.gates),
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
        """The next state, from `inputs = x @ kernel + bias` by gate and the elementwise weights."""

    def output(self, state: State, inputs: Gates, vectors: Weights, ops: Ops) -> Array:
        """The step's real output, from the state that `update` has just given."""
        return state["h"]


def _h_features(cell: Cell) -> int:
    shape = as_shape(cell.state_features().get("h", ()))
    return shape[0] if len(shape) == 1 else cell.features


def as_shape(declared: Any) -> validation.Shape:
    """The shape of a part of the state, which a cell may declare as a width."""
    return declared if isinstance(declared, tuple) else (declared,)
