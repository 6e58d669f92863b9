"""The parameter tree: its layout, its initial values, and the check of one that is passed in."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import PyTree

from rnnkit.cells import Cell, Weight
from rnnkit.core import validation
from rnnkit.core.precision import accumulation_dtype, enabled

Params = dict[str, dict[str, dict[str, Array]]]
"""`params["layer_0"]["forward"]["kernel"]`."""

Layout = dict[str, dict[str, dict[str, Weight]]]
Initializer = Callable[..., Any]

_CONSTANTS: dict[str, Initializer] = {
    "ones": jax.nn.initializers.ones,
    **dict.fromkeys(("zeros", "elementwise"), jax.nn.initializers.zeros),
}


# The default initialisers. JAX's own are closures, and a layer that holds one cannot be pickled.
def lecun_normal(key: Array, shape: validation.Shape, dtype: DTypeLike) -> Array:
    return jax.nn.initializers.lecun_normal()(key, shape, dtype)


def orthogonal(key: Array, shape: validation.Shape, dtype: DTypeLike) -> Array:
    return jax.nn.initializers.orthogonal()(key, shape, dtype)


def noisy_bias(key: Array, shape: validation.Shape, dtype: DTypeLike) -> Array:
    """For LayerNorm, whose derivative is 316 at zero: noise moves the state off zero even on silent input."""
    return 0.5 * jax.random.normal(key, shape, dtype)


def draw(
    layout: PyTree[Weight], key: Array, initializers: Mapping[str, Initializer], dtype: DTypeLike
) -> PyTree[Array]:
    """Initial values for any part of a layout. Each depends on its path, and on no other parameter."""
    if isinstance(layout, Weight):
        initializer = layout.init or {**_CONSTANTS, **initializers}[layout.role]
        return _draw_weight(layout, key, initializer, enabled(dtype))

    def key_for(name: str) -> Array:
        return jax.random.fold_in(key, np.uint32(zlib.crc32(name.encode())))

    return {
        name: draw(part, key_for(getattr(part, "key_of", None) or name), initializers, dtype)
        for name, part in layout.items()
    }


def _draw_weight(weight: Weight, key: Array, initializer: Initializer, dtype: np.dtype) -> PyTree[Array]:
    def join(*blocks: Array) -> Array:
        name = "the result of " + ("a Weight's init" if weight.init else f"{weight.role}_init")
        for block in blocks:
            validation.check_shape(name, jnp.shape(block), weight.block, "one gate's")
            if jnp.iscomplexobj(block):
                raise TypeError(f"{name} must be real. Declare a weight for each of its two parts.")
        shifted = [weight.scale * block + weight.offsets.get(gate, 0) for gate, block in enumerate(blocks)]
        return jnp.astype(jnp.concatenate(shifted, axis=-1) if weight.block else shifted[0], dtype)

    wide = accumulation_dtype(dtype)
    blocks = [initializer(jax.random.fold_in(key, gate), weight.block, wide) for gate in range(weight.gates)]
    return jax.tree.map(join, *blocks)  # Keeps any box of partitioning metadata around the array.


def in_features_of(params: Any, cell: Cell) -> int:
    """The width of the inputs that a parameter tree was made for, given its first layer's cell.

    Where no weight's shape depends on that width, the cell works unit by unit, and it is the cell's own.
    """
    try:
        shapes = {name: np.shape(array) for name, array in params["layer_0"]["forward"].items()}
    except (AttributeError, KeyError, IndexError, TypeError):
        raise ValueError(
            f'params must hold arrays under ["layer_0"]["forward"], but is {jax.tree.structure(params)}. '
            'From Linen, pass nn.unbox(variables["params"]).'
        ) from None
    one, two = cell.weights(1), cell.weights(2)
    for name in (name for name in one if name in two and name in shapes):
        for size, first, second in zip(shapes[name], one[name].shape, two[name].shape, strict=False):
            if first != second:
                return max(1, 1 + (size - first) // (second - first))
    return cell.features


def check(params: object, layout: PyTree[Weight], in_features: int, path: str = "params") -> PyTree[Array]:
    """`params` as plain nested dicts, if it has exactly the names and shapes of `layout`."""
    if isinstance(layout, Weight):
        if not isinstance(params, jax.Array | np.ndarray) or not jnp.issubdtype(params.dtype, jnp.floating):
            raise TypeError(
                f"{path} must be an array of floats, got {getattr(params, 'dtype', type(params))}"
            )
        if params.shape != layout.shape:
            raise ValueError(
                f"{path} must have shape {layout.shape} for this layer and xs of {in_features} features, "
                f"but has shape {params.shape}. Check the last axis of xs, and that this layer made params."
            )
        return params
    if not isinstance(params, Mapping):
        raise TypeError(f"{path} must be a dict with the keys {list(layout)}, got a {type(params).__name__}")
    if params.keys() != layout.keys():
        hint = 'Pass variables["params"].' if "params" in params else "Was it made with other options?"
        raise ValueError(f"{path} must have the keys {list(layout)}, but has {list(params)}. {hint}")
    return {
        name: check(params[name], part, in_features, f"{path}[{name!r}]") for name, part in layout.items()
    }
