"""Keeps the rest of the library free of device meshes."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax


def varying_axes(*trees: Any) -> frozenset[str]:
    """The `shard_map` axes along which any of these arrays differs from device to device."""
    leaves = jax.tree.leaves(trees)
    return frozenset(axis for leaf in leaves for axis in jax.typeof(leaf).manual_axis_type.varying)


def vary_like(tree: Any, *others: Any) -> Any:
    """Marks each array as varying wherever `others` do, as a loop needs of its carry under `shard_map`."""
    axes = varying_axes(*others)

    def mark(leaf: Array) -> Array:
        missing = tuple(sorted(axes - varying_axes(leaf), key=str))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(mark, tree)


def manual_axes() -> tuple[str, ...]:
    """The axes of any enclosing `shard_map` or `pmap`."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def spec_of(array: Array) -> tuple[Any, ...]:
    """For each axis, the explicit mesh axes that it is split over."""
    return tuple(jax.typeof(array).sharding.spec)


def compiler_sharded(
    function: Callable[..., Any], args: tuple[Any, ...], out_specs: Callable[[], Any]
) -> Any:
    """`function(*args)`. On an explicit mesh the compiler shards its inside, and `out_specs` its results."""
    meshes = [
        jax.sharding.get_abstract_mesh(),
        *(jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args)),
    ]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=out_specs())(*args)
