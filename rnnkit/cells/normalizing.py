"""The `layer_norm` option that the built-in cells share."""

import dataclasses

import jax.numpy as jnp

from rnnkit.cells.base import Cell, Gates, Ops, Weight, Weights
from rnnkit.core import validation


@dataclasses.dataclass(frozen=True)
class NormalizingCell(Cell):
    """A cell that may normalise each product before the bias, as Ba, Kiros and Hinton (2016) do."""

    layer_norm: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        validation.check_flag("layer_norm", self.layer_norm)
        if self.layer_norm and self.features == 1:
            raise ValueError("layer_norm=True needs at least 2 features, because one alone normalises to 0")

    def weights(self, in_features: int) -> dict[str, Weight]:
        scales = ("input_scale", "recurrent_scale") if self.layer_norm else ()
        return super().weights(in_features) | dict.fromkeys(
            scales, Weight("ones", (self.features,), self.gates)
        )

    def prepare(self, products: Gates, vectors: Weights, ops: Ops) -> Gates:
        return self.normalize(products, vectors, "input_scale", ops)

    def normalize(self, gates: Gates, vectors: Weights, scale: str, ops: Ops, first: int = 0) -> Gates:
        """With `layer_norm`: these gates, from number `first` on, normalised together and scaled."""
        if not self.layer_norm:
            return gates
        scales = vectors[scale][..., first * self.features : (first + len(gates)) * self.features]
        return tuple(jnp.split(ops.normalize(jnp.concatenate(gates, axis=-1)) * scales, len(gates), axis=-1))
