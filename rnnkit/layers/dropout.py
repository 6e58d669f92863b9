"""Where each kind of dropout acts in a layer, and the address of its masks."""

import math
from types import ModuleType
from typing import Any, NamedTuple

import jax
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
    path, rate = (masks.site_address(_input_kind(plan), layer),), plan.input_rates[layer]
    keep = _drawer(plan, layer, rate).draw(examples.key, path, examples.ids, counter, xs.shape[-1], rate)
    return _drop(plan, layer, xs, keep, rate)


def drop_weights(plan: Plan, slot: Slot, params: Weights, key: bits.Words) -> Weights:
    """DropConnect on the stored recurrent kernels of `slot = (layer, direction)`."""
    rate = plan.weight_dropout_rate

    def drop(name: str) -> Array:
        rows, columns = math.prod(params[name].shape[:-1]), params[name].shape[-1]
        path = masks.site_address(Tag.WEIGHT_DROPOUT, *slot), bits.address_of(name)
        keep = _drawer(plan, slot[0], rate).draw(key, path, None, jnp.arange(rows), columns, rate)
        return _drop(plan, slot[0], params[name], keep.reshape(params[name].shape), rate)

    return params | {name: drop(name) for name in recurrent_kernels(plan.recurrences[slot[0]].cell)}


def recurrent_kernels(cell: Cell) -> list[str]:
    """The parameters that weight dropout acts on."""
    return [name for name, weight in cell.weights(1).items() if weight.role == "recurrent_kernel"]


def recurrent_mask(plan: Plan, slot: Slot, examples: masks.Examples, counters: Counters) -> Array:
    """True at the units of `h` that enter the recurrent matmul, at every step. It is time-major."""
    ids, (positions, segments) = _time_major(plan, (examples.ids, counters))
    recurrence, path = plan.recurrences[slot[0]], (masks.site_address(Tag.RECURRENT_DROPOUT, *slot),)
    units, rate = recurrence.forms["h"].units, recurrence.recurrent_dropout_rate
    keep = _drawer(plan, slot[0], rate).draw(examples.key, path, ids, segments, units, rate)
    return jnp.broadcast_to(keep, (*positions.shape, units))


def zoneout_masks(plan: Plan, slot: Slot, examples: masks.Examples, counters: Counters) -> State:
    """True at the units of the state that take their new value, at every step. They are time-major."""
    ids, positions = _time_major(plan, (examples.ids, counters.positions))
    site, rate = masks.site_address(Tag.ZONEOUT, *slot), plan.shared.zoneout_rate
    draw = _drawer(plan, slot[0], rate).draw
    return {
        name: draw(examples.key, (site, bits.address_of(name)), ids, positions, form.units, rate)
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


def _time_major(plan: Plan, tree: Any) -> Any:
    return jax.tree.map(lambda array: jnp.moveaxis(array, plan.shared.time_axis, 0), tree)


def _drop(plan: Plan, layer: int, xs: Array, keep: Array, rate: float) -> Array:
    """In a 16-bit layer, XLA applies the mask in the same pass as its conversions."""
    is_wide = plan.shared.matmul.operand == jnp.float32
    return (_drawer(plan, layer, rate) if is_wide else masks).drop(xs, keep, rate)


def _drawer(plan: Plan, layer: int, rate: float) -> ModuleType:
    """The module whose `draw` and `drop` suit the layer's path. Both modules give the same bits."""
    if plan.implementations[layer] != "native" or rate == 1:
        return masks
    from rnnkit.backends.native import dropout  # It loads llvmlite.

    return dropout
