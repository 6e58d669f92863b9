"""The linear recurrent unit."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from rnnkit.cells.base import Cell, Gates, Ops, State, Weight, Weights
from rnnkit.core import validation
from rnnkit.core.validation import Shape


@dataclasses.dataclass(frozen=True)
class LRUCell(Cell):
    """The LRU of Orvieto et al. (2023). Its state `h` is complex, and its parameters and output are real::

        decay = exp(-exp(nu_log) + 1j * exp(theta_log))
        h' = decay * h + exp(gamma_log) * (x @ (B_re + 1j * B_im))
        y = real(h' @ (C_re + 1j * C_im)) + x @ D

    `init` makes `exp(gamma_log)` equal to `sqrt(1 - abs(decay) ** 2)`, so that `h` is about as large as the
    input however long it remembers. `kernel_init` draws B, C and D, and B's two parts share the variance.

    Attributes:
        features: The width of the output.
        state_size: The complex numbers in `h`; by default `features`.
        r_min: `init` spreads `decay` evenly over a ring, from this radius to `r_max`.
        r_max: At most 1.
        max_phase: `init` draws the angle of `decay` from 0 to this.
    """

    state_size: int | None = dataclasses.field(default=None, kw_only=True)
    r_min: float = dataclasses.field(default=0.0, kw_only=True)
    r_max: float = dataclasses.field(default=1.0, kw_only=True)
    max_phase: float = dataclasses.field(default=2 * math.pi, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.state_size is not None:
            validation.check_count("state_size", self.state_size)
        for name in ("r_min", "r_max", "max_phase"):
            validation.check_number(name, getattr(self, name))
        if not 0 <= self.r_min <= self.r_max <= 1 or self.max_phase <= 0:
            raise ValueError(f"an LRU needs 0 <= r_min <= r_max <= 1 and max_phase > 0, got {self}")

    def state_features(self) -> dict[str, int]:
        return {"h": self.state_size or self.features}

    def initial_state(self) -> dict[str, complex]:
        return {"h": 0j}

    def output_features(self) -> int:
        return self.features

    def weights(self, in_features: int) -> dict[str, Weight]:
        size = self.state_features()["h"]
        return {
            "nu_log": Weight("elementwise", (size,), init=self._draw_nu_log),
            "theta_log": Weight("elementwise", (size,), init=self._draw_theta_log),
            "gamma_log": Weight("elementwise", (size,), init=self._draw_gamma_log, key_of="nu_log"),
            **dict.fromkeys(("B_re", "B_im"), Weight("kernel", (in_features, size), scale=0.5**0.5)),
            **dict.fromkeys(("C_re", "C_im"), Weight("kernel", (size, self.features))),
            "D": Weight("kernel", (in_features, self.features)),
        }

    def update(self, state: State, inputs: Gates, vectors: Weights, ops: Ops) -> State:
        decay = jnp.exp(lax.complex(-jnp.exp(vectors["nu_log"]), jnp.exp(vectors["theta_log"])))
        drive = (jnp.exp(vectors["gamma_log"]) * ops.dot(name, inputs[0], 1)[0] for name in ("B_re", "B_im"))
        return {"h": decay * state["h"] + lax.complex(*drive)}

    def output(self, state: State, inputs: Gates, vectors: Weights, ops: Ops) -> Array:
        (real,), (imaginary,) = ops.dot("C_re", state["h"].real, 1), ops.dot("C_im", state["h"].imag, 1)
        return real - imaginary + ops.dot("D", inputs[0], 1)[0]

    def _draw_squared_radius(self, key: Array, shape: Shape, dtype: DTypeLike) -> Array:
        squares = jax.random.uniform(key, shape, dtype, self.r_min**2, self.r_max**2)
        return squares.clip(1e-12, 1 - 1e-7)  # At 0 and at 1, the logarithms are infinite.

    def _draw_nu_log(self, key: Array, shape: Shape, dtype: DTypeLike) -> Array:
        return jnp.log(-0.5 * jnp.log(self._draw_squared_radius(key, shape, dtype)))

    def _draw_gamma_log(self, key: Array, shape: Shape, dtype: DTypeLike) -> Array:
        return 0.5 * jnp.log1p(-self._draw_squared_radius(key, shape, dtype))

    def _draw_theta_log(self, key: Array, shape: Shape, dtype: DTypeLike) -> Array:
        return jnp.log(self.max_phase * (1 - jax.random.uniform(key, shape, dtype)))
