"""The activations that have names, and the options through which the built-in cells take any activation."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from rnnkit.cells.base import Cell, Ops
from rnnkit.core import validation

Function = Callable[[Array], Array]

# JAX 0.12 computes this derivative with integer operations, which the native kernels lack.
_erfc = jax.custom_jvp(jax.lax.erfc)
_erfc.defjvps(lambda d_x, y, x: d_x * jnp.exp(-x * x) * (-2 / jnp.pi**0.5))

_FROM_JAX = (
    *("sigmoid", "tanh", "relu", "relu6", "leaky_relu", "elu", "celu", "selu", "gelu", "silu", "mish"),
    *("hard_sigmoid", "hard_silu", "hard_tanh", "softplus", "soft_sign", "log_sigmoid", "identity"),
)
FUNCTIONS: dict[str, Function] = {name: getattr(jax.nn, name) for name in _FROM_JAX} | {
    "exact_gelu": lambda x: x / 2 * _erfc(-x / 2**0.5),
    "exp": jnp.exp,
}
_SYNONYMS = {"linear": "identity", "softsign": "soft_sign", "swish": "silu", "hard_swish": "hard_silu"}
_IN_OPS = "sigmoid", "tanh", "relu"

_FAMILIES: dict[str, Callable[..., Array]] = {
    "leaky_relu": jax.nn.leaky_relu,
    "elu": jax.nn.elu,
    "thresholded_relu": lambda x, alpha: jnp.where(x <= alpha, 0, x),
    "hard_sigmoid": lambda x, alpha, beta: jnp.clip(alpha * x + beta, 0, 1),
    "scaled_tanh": lambda x, alpha, beta: alpha * jnp.tanh(beta * x),
    "affine": lambda x, alpha, beta: alpha * x + beta,
}
_WITH_BETA = "hard_sigmoid", "scaled_tanh", "affine"


@dataclasses.dataclass(frozen=True)
class Activation:
    """An activation with constants. Unlike a lambda, it can be compared, pickled and exported to ONNX::

        leaky_relu          x if x >= 0 else alpha * x
        elu                 x if x > 0 else alpha * (exp(x) - 1)
        thresholded_relu    x if x > alpha else 0
        hard_sigmoid        clip(alpha * x + beta, 0, 1)
        scaled_tanh         alpha * tanh(beta * x)
        affine              alpha * x + beta

    Keras 2's `hard_sigmoid` is `Activation("hard_sigmoid", 0.2, 0.5)`.
    """

    name: str
    alpha: float
    beta: float | None = None

    def __post_init__(self) -> None:
        validation.check_choice("name", self.name, _FAMILIES)
        validation.check_number("alpha", self.alpha)
        if self.name in _WITH_BETA:
            validation.check_number(f"the beta of {self.name}", self.beta)
        elif self.beta is not None:
            raise ValueError(f"{self.name} takes no beta, but got {self.beta!r}")

    def __call__(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """Applies the activation to each element."""
        constants = (float(constant) for constant in (self.alpha, self.beta) if constant is not None)
        return _FAMILIES[self.name](x, *constants)


def as_function(activation: str | Function) -> Function:
    return FUNCTIONS[activation] if isinstance(activation, str) else activation


@dataclasses.dataclass(frozen=True)
class ActivatingCell(Cell):
    """A cell whose activation is an option, and whose activations' inputs may be clipped."""

    activation: str | Function = dataclasses.field(default="tanh", kw_only=True)
    clip: float | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_activation("activation")
        if self.clip is not None:
            validation.check_number("clip", self.clip)
            if self.clip <= 0:
                raise ValueError(f"clip must be positive, or None for no clipping, got {self.clip}")

    def activate(self, x: Array, ops: Ops, activation: str | Function | None = None) -> Array:
        """Applies the cell's activation, or the given one, through `ops` if that has it."""
        activation = self.activation if activation is None else activation
        if self.clip is not None:
            x = jnp.clip(x, -float(self.clip), float(self.clip))
        return getattr(ops, str(activation))(x) if activation in _IN_OPS else as_function(activation)(x)

    def _check_activation(self, option: str) -> None:
        """Also gives each activation one spelling, so that cells with the same maths are equal."""
        value = getattr(self, option)
        if isinstance(value, str):
            value = _SYNONYMS.get(value, value)
            validation.check_choice(f"{option}, unless it is a function,", value, FUNCTIONS)
        elif not callable(value) or isinstance(value, type):
            raise TypeError(f"{option} must be a name such as 'relu', or a function of an array: {value!r}")
        name = next((name for name, function in FUNCTIONS.items() if function is value), value)
        object.__setattr__(self, option, name)


@dataclasses.dataclass(frozen=True)
class GatedCell(ActivatingCell):
    """A cell whose gates have an activation of their own."""

    gate_activation: str | Function = dataclasses.field(default="sigmoid", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_activation("gate_activation")

    def gate(self, x: Array, ops: Ops) -> Array:
        return self.activate(x, ops, self.gate_activation)
