"""The `layer_norm` option that the built-in cells share."""

import dataclasses

import jax.numpy as jnp

from rnnkit import shapes
from rnnkit.cells.base import Cell, Gates, Ops, Weight, Weights


@dataclasses.dataclass(frozen=True)
class NormalizingCell(Cell):
    """A cell that may normalise its products, as in Ba, Kiros and Hinton (2016), "Layer Normalization"."""

    layer_norm: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        shapes.check_flag("layer_norm", self.layer_norm)
        if self.layer_norm and self.features == 1:
            raise ValueError("layer_norm=True needs at least 2 features, because one alone normalises to 0")

    def scales(self, *names: str) -> dict[str, Weight]:
        """With `layer_norm`, a scale of each name for every unit of every gate."""
        return {name: Weight("ones", (self.features,), self.gates) for name in names if self.layer_norm}

    def arrange(self, params: Weights) -> Weights:
        # The executor would add `bias` before the normalisation.
        renamed = {"bias": "shift"} if self.layer_norm else {}
        return {renamed.get(name, name): weight for name, weight in params.items()}

    def normalize(self, gates: Gates, first: int, vectors: Weights, scale: str, ops: Ops) -> Gates:
        """With `layer_norm`: gates from number `first` on, normalised together and scaled."""
        if not self.layer_norm:
            return gates
        scales = jnp.split(vectors[scale], self.gates, axis=-1)[first:]
        return tuple(gate * scale for gate, scale in zip(ops.normalize(gates), scales, strict=False))

    def shift(self, gates: Gates, vectors: Weights) -> Gates:
        """Adds the bias that `arrange` kept from the executor."""
        if "shift" not in vectors:
            return gates
        return tuple(map(jnp.add, gates, jnp.split(vectors["shift"], self.gates, axis=-1)))
