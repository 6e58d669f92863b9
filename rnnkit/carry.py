"""The state that a layer carries from one call to the next."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int, Real

from rnnkit.cells import Cell, State, forms
from rnnkit.cells.forms import Form
from rnnkit.core import sharding, validation
from rnnkit.core.precision import accumulation_dtype


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Carry:
    """The state of every layer and direction, and the counters that address dropout. A pytree.

    It cannot be unpacked as a pair: Flax says `(c, h)`, others say `(h, c)`, and a swap would be silent.

    Attributes:
        states: One dict of `[*batch, features]` arrays for each layer and direction, in PyTorch's order.
        position: `[*batch]`, the real steps so far.
        segment: `[*batch]`, the resets so far.
        h: Every layer's output state, `[layers * directions, *batch, features]`. So too an LSTM's `c`, and
            each part of another cell's state.
    """

    states: tuple[State, ...]
    position: Int[Array, "*batch"]
    segment: Int[Array, "*batch"]

    def replace(self, **parts: Real[ArrayLike, "states *batch _"] | None) -> "Carry":
        """A copy with new `h=` or `c=`, shaped like those attributes. The counters are kept."""
        states = [dict(state) for state in self.states]
        for name, value in parts.items():
            if value is None:
                continue
            if name not in states[0]:
                raise ValueError(
                    f"this cell's state has {' and '.join(map(repr, states[0]))}, but no {name!r}"
                )
            old = states[0][name]
            stacked = jnp.asarray(validation.real_array(name, value, or_complex=jnp.iscomplexobj(old)))
            meaning = "[layers * directions, *batch, features]"
            validation.check_shape(name, stacked.shape, (len(states), *old.shape), meaning)
            floats = [stacked.dtype] if jnp.issubdtype(stacked.dtype, jnp.inexact) else []
            dtype = _part_dtype(accumulation_dtype(old.dtype, *floats), jnp.iscomplexobj(old))
            for index, state in enumerate(states):
                state[name] = stacked[index].astype(dtype)
        return dataclasses.replace(self, states=tuple(states))

    def __iter__(self) -> NoReturn:
        raise TypeError("a Carry cannot be unpacked; read carry.h and carry.c, or carry.states")

    def __getattr__(self, name: str) -> Float[Array, "states *batch features"]:
        """Each part of the state, stacked: `[layers * directions, *batch, features]`."""
        parts = vars(self).get("states", [{}])[0]  # Unpickling asks before there are any.
        if name not in parts:
            raise AttributeError(f"this cell's state has no {name!r}, only {', '.join(parts)}")
        return jnp.stack([state[name] for state in self.states])


jax.export.register_pytree_node_serialization(
    Carry, serialized_name="rnnkit.Carry", serialize_auxdata=lambda _: b"", deserialize_auxdata=lambda _: ()
)


def _part_dtype(real: np.dtype, is_complex: bool) -> np.dtype:
    return np.promote_types(real, np.complex64) if is_complex else real


def fresh_carry(
    cell: Cell, count: int, batch_shape: validation.Shape, spatial_shape: validation.Shape, dtype: np.dtype
) -> Carry:
    """A carry of `count` initial states. No two leaves share a buffer, so it can be donated."""
    parts, values = forms.of_state(cell, spatial_shape), cell.initial_state()
    states = tuple(
        {
            name: jnp.full((*batch_shape, *shape), values.get(name, 0), _part_dtype(dtype, is_complex))
            for name, (shape, is_complex) in parts.items()
        }
        for _ in range(count)
    )
    return Carry(states, jnp.zeros(batch_shape, np.int32), jnp.zeros(batch_shape, np.int32))


def placed_like(carry: Carry, like: Array | None) -> Carry:
    """Spreads every leaf over devices as the rows of `like` are, by default as the given state's are."""
    batch_shape = carry.position.shape
    if like is not None:
        validation.check_shape(
            "the batch axes of like", like.shape[: len(batch_shape)], batch_shape, "batch_shape"
        )
    examples = list(carry.states[0].values()) if like is None else [like]
    axes = sharding.manual_axes()
    if like is None and len(axes) == 1:  # A shard_map over one axis nearly always splits the batch.
        carry = sharding.vary_over(carry, axes)
    for example in examples:
        if sharding.varying_axes(example) or any(sharding.spec_of(example)):
            rows = jnp.zeros_like(example.sum(tuple(range(len(batch_shape), example.ndim))), np.int32)
            carry = jax.tree.map(functools.partial(_add_to_rows, rows), carry)
    return carry


def _add_to_rows(rows: Array, leaf: Array) -> Array:
    return leaf + jnp.expand_dims(rows, range(rows.ndim, leaf.ndim)).astype(leaf.dtype)


def check_carry(
    name: str, carry: object, parts: Mapping[str, Form], count: int, batch_shape: validation.Shape
) -> None:
    """Raises unless `carry` is a carry of this layer for this batch."""
    if not isinstance(carry, Carry):
        expected = " and ".join(
            f"{part} of shape {(count, *batch_shape, *form.shape)}" for part, form in parts.items()
        )
        got = jax.tree.map(lambda leaf: getattr(leaf, "shape", leaf), carry)
        raise TypeError(
            f"{name} must be a Carry with {expected}, got a {type(carry).__name__} of shapes {got}. "
            f"Build one with initialize_carry({batch_shape}, {', '.join(f'{part}=...' for part in parts)})."
        )
    if len(carry.states) != count:
        raise ValueError(
            f"{name} must have {count} states, one for each layer and direction, but has {len(carry.states)}"
        )
    for state in carry.states:
        if state.keys() != parts.keys():
            raise ValueError(f"{name} must hold {sorted(parts)} for this cell, but holds {sorted(state)}")
        for part, (shape, is_complex) in parts.items():
            if not is_complex and jnp.iscomplexobj(state[part]):
                raise TypeError(f"{name}.{part} must be real for this cell, got dtype {state[part].dtype}")
            if state[part].shape != (*batch_shape, *shape):
                raise ValueError(
                    f"{name}.{part} must have shape {(count, *batch_shape, *shape)} but has shape "
                    f"{(count, *state[part].shape)}: this input and layer need states of "
                    f"{(*batch_shape, *shape)}, not {state[part].shape}. Build the carry with this "
                    f"layer's initialize_carry({batch_shape})."
                )
    for counter in ("position", "segment"):
        dtype = jnp.result_type(getattr(carry, counter))
        if not jnp.issubdtype(dtype, jnp.integer) or dtype.itemsize < 4:  # Masks would soon repeat.
            raise TypeError(
                f"{name}.{counter} must hold 32-bit integers, got dtype {dtype}. Convert only carry.states."
            )
        validation.check_shape(
            f"{name}.{counter}", jnp.shape(getattr(carry, counter)), batch_shape, "the batch's"
        )
