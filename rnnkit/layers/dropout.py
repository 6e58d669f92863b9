"""Where each kind of dropout acts in a layer, and the address of its masks."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rnnkit.cells import Cell, State, Weights
from rnnkit.rng import bits, masks
from rnnkit.rng.bits import Tag


@dataclasses.dataclass(frozen=True)
class Rates:
    """The rates in force in one call. A deterministic call has only zoneout, which takes its expectation."""

    inputs: tuple[float, ...]
    """On the input of each layer."""
    per_sequence: bool = False
    recurrent: float = 0.0
    weight: float = 0.0
    zoneout: float = 0.0

    @property
    def by_example(self) -> bool:
        """Whether any mask differs from one example to the next."""
        return bool(any(self.inputs) or self.recurrent or self.zoneout)


class Counters(NamedTuple):
    """The part of an address that changes with time. Each has the axes of the input but its last."""

    positions: Array
    segments: Array
    """Of size 1 on the time axis if there are no resets."""


def drop_input(rates: Rates, layer: int, xs: Array, examples: masks.Examples, counters: Counters) -> Array:
    """Both directions of a layer share this mask, as direction 0."""
    counter = counters.segments if rates.per_sequence else counters.positions
    site = masks.site_key(examples.key, _input_kind(rates), layer)
    keep = masks.keep(examples.keys_below(site), counter, xs.shape[-1], rates.inputs[layer])
    return masks.drop(xs, keep, rates.inputs[layer])


def drop_weights(
    rates: Rates, slot: tuple[int, int], cell: Cell, params: Weights, key: bits.Words
) -> Weights:
    """DropConnect on the stored recurrent kernels of `slot = (layer, direction)`."""

    def drop(name: str) -> Array:
        rows, columns = params[name].shape
        site = _named(masks.site_key(key, Tag.WEIGHT_DROPOUT, *slot), name)
        return masks.drop(
            params[name], masks.keep(site, jnp.arange(rows), columns, rates.weight), rates.weight
        )

    return params | {name: drop(name) for name in recurrent_kernels(cell)}


def recurrent_kernels(cell: Cell) -> list[str]:
    """The parameters that weight dropout acts on."""
    return [name for name, weight in cell.weights(1).items() if weight.role == "recurrent_kernel"]


def recurrent_mask(
    rates: Rates, slot: tuple[int, int], cell: Cell, examples: masks.Examples, counters: Counters
) -> Array:
    """True at the units of `h` that enter the recurrent matmul, at every step."""
    keys = examples.keys_below(masks.site_key(examples.key, Tag.RECURRENT_DROPOUT, *slot))
    units = cell.state_features()["h"]
    keep = masks.keep(keys, counters.segments, units, rates.recurrent)
    return jnp.broadcast_to(keep, (*counters.positions.shape, units))


def zoneout_masks(
    rates: Rates, slot: tuple[int, int], cell: Cell, examples: masks.Examples, counters: Counters
) -> State:
    """True at the units of the state that take their new value, at every step."""
    site = masks.site_key(examples.key, Tag.ZONEOUT, *slot)
    return {
        name: masks.keep(examples.keys_below(_named(site, name)), counters.positions, units, rates.zoneout)
        for name, units in cell.state_features().items()
    }


def sites(rates: Rates, directions: tuple[str, ...], key: bits.Words) -> dict[str, bits.Words]:
    """The key of each place that draws masks, by the name that an audit gives it."""
    inside = {
        "recurrent dropout": (rates.recurrent, Tag.RECURRENT_DROPOUT),
        "weight dropout": (rates.weight, Tag.WEIGHT_DROPOUT),
        "zoneout": (rates.zoneout, Tag.ZONEOUT),
    }
    found = {}
    for layer, input_rate in enumerate(rates.inputs):
        if 0 < input_rate < 1:
            found[f"input of layer {layer}"] = masks.site_key(key, _input_kind(rates), layer)
        for index, direction in enumerate(directions):
            for what, (rate, kind) in inside.items():
                if 0 < rate < 1:
                    found[f"{what} of layer {layer}, {direction}"] = masks.site_key(key, kind, layer, index)
    return found


def _input_kind(rates: Rates) -> Tag:
    return Tag.SEQUENCE_DROPOUT if rates.per_sequence else Tag.STEP_DROPOUT


def _named(key: bits.Words, name: str) -> bits.Words:
    return bits.derive(key, *bits.address_of(name))
