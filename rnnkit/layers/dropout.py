"""Where each kind of dropout acts in a layer, and the address of its masks."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rnnkit.cells import Cell, State, Weights
from rnnkit.layers.plan import Plan, Slot
from rnnkit.rng import bits, masks
from rnnkit.rng.bits import Tag


class Counters(NamedTuple):
    """The part of an address that changes with time. Each has the axes of the input but its last."""

    positions: Array
    segments: Array
    """Of size 1 on the time axis if there are no resets."""


def drop_input(plan: Plan, layer: int, xs: Array, examples: masks.Examples, counters: Counters) -> Array:
    """Both directions of a layer share this mask, as direction 0."""
    counter = counters.segments if plan.per_sequence else counters.positions
    site = masks.site_key(examples.key, _input_kind(plan), layer)
    keep = masks.keep(examples.keys_below(site), counter, xs.shape[-1], plan.input_rates[layer])
    return masks.drop(xs, keep, plan.input_rates[layer])


def drop_weights(plan: Plan, slot: Slot, params: Weights, key: bits.Words) -> Weights:
    """DropConnect on the stored recurrent kernels of `slot = (layer, direction)`."""

    def drop(name: str) -> Array:
        rows, columns = math.prod(params[name].shape[:-1]), params[name].shape[-1]
        site = _named(masks.site_key(key, Tag.WEIGHT_DROPOUT, *slot), name)
        return masks.drop(
            params[name],
            masks.keep(site, jnp.arange(rows), columns, plan.weight_dropout_rate).reshape(params[name].shape),
            plan.weight_dropout_rate,
        )

    return params | {name: drop(name) for name in recurrent_kernels(plan.recurrences[slot[0]].cell)}


def recurrent_kernels(cell: Cell) -> list[str]:
    """The parameters that weight dropout acts on."""
    return [name for name, weight in cell.weights(1).items() if weight.role == "recurrent_kernel"]


def recurrent_mask(plan: Plan, slot: Slot, examples: masks.Examples, counters: Counters) -> Array:
    """True at the units of `h` that enter the recurrent matmul, at every step."""
    keys = examples.keys_below(masks.site_key(examples.key, Tag.RECURRENT_DROPOUT, *slot))
    recurrence = plan.recurrences[slot[0]]
    units = recurrence.forms["h"].units
    keep = masks.keep(keys, counters.segments, units, recurrence.recurrent_dropout_rate)
    return jnp.broadcast_to(keep, (*counters.positions.shape, units))


def zoneout_masks(plan: Plan, slot: Slot, examples: masks.Examples, counters: Counters) -> State:
    """True at the units of the state that take their new value, at every step."""
    site = masks.site_key(examples.key, Tag.ZONEOUT, *slot)
    return {
        name: masks.keep(
            examples.keys_below(_named(site, name)),
            counters.positions,
            form.units,
            plan.shared.zoneout_rate,
        )
        for name, form in plan.recurrences[slot[0]].forms.items()
    }


def sites(plan: Plan, key: bits.Words) -> dict[str, bits.Words]:
    """The key of each place that draws masks, by the name that an audit gives it."""
    found = {}
    for layer, (recurrence, input_rate) in enumerate(zip(plan.recurrences, plan.input_rates, strict=True)):
        weight_rate = plan.weight_dropout_rate if recurrent_kernels(recurrence.cell) else 0
        inside = {
            "recurrent dropout": (recurrence.recurrent_dropout_rate, Tag.RECURRENT_DROPOUT),
            "weight dropout": (weight_rate, Tag.WEIGHT_DROPOUT),
            "zoneout": (recurrence.zoneout_rate, Tag.ZONEOUT),
        }
        if 0 < input_rate < 1:
            found[f"input of layer {layer}"] = masks.site_key(key, _input_kind(plan), layer)
        for index, (direction, _) in enumerate(plan.directions):
            for what, (rate, kind) in inside.items():
                if 0 < rate < 1:
                    found[f"{what} of layer {layer}, {direction}"] = masks.site_key(key, kind, layer, index)
    return found


def _input_kind(plan: Plan) -> Tag:
    return Tag.SEQUENCE_DROPOUT if plan.per_sequence else Tag.STEP_DROPOUT


def _named(key: bits.Words, name: str) -> bits.Words:
    return bits.derive(key, *bits.address_of(name))
