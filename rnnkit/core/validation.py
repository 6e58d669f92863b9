"""Argument checks. Each error names the argument, what was expected and what came."""

import functools
import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Shape = tuple[int, ...]
Lists = Sequence[Any]
"""Numbers in nested lists or tuples, which may stand in for an array."""


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")


def check_number(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a Python number, got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")


def check_rate(name: str, value: Any) -> None:
    check_number(name, value)
    if not 0 <= value <= 1:
        raise ValueError(f"{name} is a probability and must be from 0 to 1, got {value}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool | np.bool_):
        hint = "; under jit, make it a static argument" if isinstance(value, jax.Array) else ""
        raise TypeError(f"{name} must be True or False, got {value!r}{hint}")


def check_choice(name: str, value: object, choices: Collection[Any]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_precision(precision: Any) -> None:
    if isinstance(precision, list):
        raise TypeError(f"precision must be hashable: write {tuple(precision)}, not {precision}")
    scalar = jax.ShapeDtypeStruct((1,), np.float32)
    if precision is not None:
        # JAX's own error lists the choices.
        jax.eval_shape(lambda x: jax.lax.dot(x, x, precision=precision), scalar)


def without(items: tuple[Any, ...], index: int) -> tuple[Any, ...]:
    return items[:index] + items[index + 1 :]


def batch_shape(value: Any) -> Shape:
    """A tuple of sizes, from one size or several."""
    sizes = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not all(isinstance(size, numbers.Integral) or jax.export.is_symbolic_dim(size) for size in sizes):
        raise TypeError(f"batch_shape must be a tuple of sizes, such as (8,), got {value!r}")
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise ValueError(f"batch_shape must hold no negative size, got {value!r}")
    return sizes


def float_dtype(name: str, value: Any) -> np.dtype:
    """`value` as one of the float types that a layer computes in."""
    try:
        dtype = np.dtype(value)
    except TypeError:
        raise TypeError(f"{name} must be a dtype such as jnp.bfloat16, got {value!r}") from None
    # NumPy reads None as float64.
    check_choice(name, None if value is None else dtype.name, ("bfloat16", "float16", "float32", "float64"))
    return dtype


def check_shape(name: str, got: Shape, expected: Shape, meaning: str) -> None:
    if tuple(got) != tuple(expected):
        raise ValueError(f"{name} must have shape {tuple(expected)}, {meaning}, but has shape {tuple(got)}")


def real_array(name: str, value: Any, *, or_complex: bool = False) -> Any:
    """`value` as a JAX or NumPy array of booleans, integers or floats. Host data stays on the host."""
    if not isinstance(value, jax.Array | np.ndarray):
        leaves = jax.tree.leaves(list(value)) if isinstance(value, Sequence) else []
        if any(getattr(leaf, "ndim", 0) for leaf in leaves):
            raise TypeError(
                f"{name} must be one array, but is a {type(value).__name__} that holds arrays. Pass each as "
                "its own argument; or if they are rows, stack them, padded to the same length."
            )
        try:
            value = jnp.asarray(value) if is_traced(value) else np.asarray(value)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"{name} must be one array, with rows padded to the same length: {error}"
            ) from None
    if not _holds_numbers(value.dtype, or_complex):
        raise TypeError(
            f"{name} must be an array of {'real ' * (not or_complex)}numbers, got dtype {value.dtype}"
        )
    return value


@functools.cache
def _holds_numbers(dtype: np.dtype, or_complex: bool) -> bool:
    kinds = jnp.inexact if or_complex else jnp.floating, jnp.integer, jnp.bool_
    return any(jnp.issubdtype(dtype, kind) for kind in kinds)


def features_last(name: str, value: object) -> Any:
    """A real array with at least a feature axis."""
    array = real_array(name, value)
    if array.ndim < 1:
        raise ValueError(f"{name} must have features on its last axis, but has shape ()")
    return array


def step_flags(name: str, value: object, inputs: Array, spatial_axes: int = 0) -> Array | None:
    """One flag for each step of `inputs`, or None."""
    if value is None:
        return None
    meaning = f"that of the input {inputs.shape} without {'spatial axes and ' * bool(spatial_axes)}features"
    return flags(name, value, inputs.shape[: -1 - spatial_axes], meaning)


def flags(name: str, value: object, shape: Shape, meaning: str) -> Array:
    """An array of booleans. Zeros and ones of any type count as such.

    JAX arrays keep their type, because converting one costs as much as a small step. Where their values are
    unknown, `masking.invalid_rows` checks them when they are run.
    """
    array = real_array(name, value)
    check_shape(name, array.shape, shape, meaning)
    if array.dtype == bool or (known := _known(array)) is None:
        return array
    if (wrong := known[(known != 0) & (known != 1)]).size:
        raise ValueError(f"{name} must hold booleans, or zeros and ones, but holds {wrong[0]}")
    return array if isinstance(array, jax.Array) else array != 0


def integers(name: str, value: object, shape: Shape, meaning: str, most: int) -> Any:
    """An integer array. Values that are known must lie from 0 to `most`. Host data becomes uint32."""
    array = real_array(name, value)
    if array.dtype.kind not in "iu" and array.size != 0:  # An empty list reads as floats.
        raise TypeError(f"{name} must hold integers, got dtype {array.dtype}")
    check_shape(name, array.shape, shape, meaning)
    if (known := _known(array)) is None or not isinstance(most, int):
        return array if array.size != 0 else array.astype(np.uint32)
    if (wrong := known[(known < 0) | (known > most)]).size:
        raise ValueError(f"{name} must be from 0 to {most}, but holds {wrong[0]}")
    return array if isinstance(array, jax.Array) and array.size != 0 else array.astype(np.uint32)


def indices(name: str, value: object, size: int) -> Any:
    """Indices into an axis of this size. Values that are known must lie within it, from either end."""
    array = real_array(name, value)
    if array.size == 0:  # An empty list reads as floats.
        return array.astype(np.int32)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got dtype {array.dtype}")
    known = _known(array) if isinstance(size, int) else None
    if known is not None and (wrong := known[(known < -size) | (known >= size)]).size:
        raise ValueError(f"{name} must pick from {size} rows, but holds {wrong[0]}")
    return array


def word(name: str, value: object) -> Array:
    """One integer. If its value is known, it must fit 32 bits without a sign."""
    return integers(name, value, (), "a single integer", 2**32 - 1)


def lengths(value: object, inputs: Array, time_axis: int, spatial_axes: int = 0) -> Array | None:
    """One length for each row of `inputs`, or None."""
    if value is None:
        return None
    meaning = f"one length for each row of the input {inputs.shape}"
    return integers(
        "seq_lengths",
        value,
        without(inputs.shape[: -1 - spatial_axes], time_axis),
        meaning,
        inputs.shape[time_axis],
    )


def side_inputs(given: object, widths: Mapping[str, int], shape: Shape) -> dict[str, Any]:
    """The arrays that the cells declare. One of width 1 may lack its last axis."""
    given = {} if given is None else given
    if not isinstance(given, Mapping):
        raise TypeError(f"side_inputs must be a dict of arrays, got a {type(given).__name__}")
    if given.keys() != widths.keys():
        raise ValueError(
            f"side_inputs must hold {list(widths)}, the cell's side_features(), but holds {list(given)}"
        )
    arrays = {}
    for name, width in widths.items():
        array = real_array(f"side_inputs[{name!r}]", given[name])
        arrays[name] = array[..., None] if width == 1 and array.shape == shape else array
        check_shape(f"side_inputs[{name!r}]", arrays[name].shape, (*shape, width), "a vector for each step")
    return arrays


def is_traced(tree: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _known(array: Any) -> np.ndarray | None:
    """The values, unless they are traced or held by other processes."""
    if isinstance(array, jax.core.Tracer) or not getattr(array, "is_fully_addressable", True):
        return None
    return np.asarray(array)
