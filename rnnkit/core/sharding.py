"""Keeps the rest of the library free of device meshes."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax import Array, lax
from jaxtyping import PyTree


def varying_axes(*trees: PyTree[Array]) -> frozenset[str]:
    """The `shard_map` axes along which any of these arrays differs from device to device."""
    leaves = jax.tree.leaves(trees)
    return frozenset(axis for leaf in leaves for axis in jax.typeof(leaf).manual_axis_type.varying)


def vary_over(tree: PyTree[Array], axes: Iterable[str]) -> PyTree[Array]:
    """Marks each array as varying along these `shard_map` axes, as a loop needs of its carry."""

    def mark(leaf: Array) -> Array:
        missing = tuple(sorted(set(axes) - varying_axes(leaf), key=str))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(mark, tree)


def tracks_varying(axis: str) -> bool:
    """False under `pmap`, and under `shard_map` with `check_vma=False`."""
    return axis in varying_axes(lax.axis_index(axis))


def manual_axes() -> tuple[str, ...]:
    """The axes of any enclosing `shard_map` or `pmap`."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def is_split(tree: PyTree[Array]) -> bool:
    """Whether any of these arrays is on a mesh of several devices, besides the axes of a `shard_map`."""
    if jax.device_count() == 1:
        return False
    meshes = {jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree) if isinstance(leaf, Array)}
    meshes.add(jax.sharding.get_abstract_mesh())
    return any(n > 1 and axis not in mesh.manual_axes for mesh in meshes for axis, n in mesh.shape.items())


def spec_of(array: Array) -> tuple[Any, ...]:
    """For each axis, the explicit mesh axes that it is split over."""
    return tuple(jax.typeof(array).sharding.spec)


def compiler_sharded(
    function: Callable[..., Any], args: tuple[Any, ...], out_specs: Callable[[], PyTree[jax.P]]
) -> PyTree[Array]:
    """`function(*args)`. On an explicit mesh the compiler shards its inside, and `out_specs` its results."""
    shardings = (jax.typeof(leaf).sharding for leaf in jax.tree.leaves(args))
    mesh = next((sharding.mesh for sharding in shardings if any(sharding.spec)), None)
    if mesh is None:
        return function(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=out_specs())
        # shard_map cannot keep values of another mesh for its backward pass, so there they are recomputed.
        return (jax.checkpoint(automatic) if mesh.manual_axes else automatic)(*args)
