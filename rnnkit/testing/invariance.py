"""Assertions that a function gives one result however it is run."""

import contextlib
import unittest
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Int, PyTree

from rnnkit import backends
from rnnkit.core import validation
from rnnkit.testing.comparison import compare, to_host


def assert_repeatable(function: Callable[..., PyTree], *args: PyTree, repeats: int = 2) -> None:
    """`function(*args)` gives exactly the same result each time."""
    validation.check_count("repeats", repeats)
    expected = to_host(function(*args))
    for repeat in range(1, repeats + 1):
        compare(function(*args), expected, f"on repeat {repeat}", tolerance=0)


def assert_same_across_variants(
    function: Callable[..., PyTree], *args: PyTree, tolerance: float | None = None
) -> None:
    """`function(*args)` agrees across chex's variants: jitted or not, with arguments on the device or not.

    Each variant runs twice, because a cache hit skips the Python body.
    """
    expected = to_host(function(*args))

    class Variants(chex.TestCase):
        @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
        def test(self) -> None:
            variant = self.variant(function)
            for call in ("first", "second"):
                compare(
                    variant(*args),
                    expected,
                    f"on the {call} call of variant {str(self.variant.type).lstrip('_')}",
                    tolerance,
                )

    for name in unittest.defaultTestLoader.getTestCaseNames(Variants):
        getattr(Variants(name), name)()


def assert_same_in_chunks(
    function: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]],
    carry: PyTree,
    xs: PyTree,
    *,
    sizes: Sequence[int] | None = None,
    time_axis: int = 1,
    tolerance: float | None = None,
) -> None:
    """`function(carry, xs) -> (carry, ys)` agrees on a whole sequence and on its chunks in turn.

    Every leaf of `xs` and `ys` has time on `time_axis`. By default, chunks are single steps, then halves.
    """
    names = "carry", "ys"
    expected = to_host(dict(zip(names, function(carry, xs), strict=True)))
    for size, chunks in _cuts(xs, time_axis, sizes):
        state, outputs = carry, []
        for chunk in chunks:
            state, ys = function(state, chunk)
            outputs.append(ys)
        actual = dict(zip(names, (state, _join(outputs, time_axis, expected["ys"])), strict=True))
        compare(actual, expected, f"in chunks of {size}", tolerance)


def assert_same_in_microbatches(
    function: Callable[[PyTree, Int[jax.Array, " batch"]], PyTree],
    batch: PyTree,
    *,
    sizes: Sequence[int] | None = None,
    tolerance: float | None = None,
) -> None:
    """`function(batch, example_ids)` agrees on a whole batch and on its parts.

    Every leaf of `batch` and of the result has one row for each example. By default, parts are single
    examples, then halves.
    """
    ids = jnp.arange(_extent(batch, 0))
    expected = to_host(function(batch, ids))
    for size, parts in _cuts((batch, ids), 0, sizes):
        actual = _join([function(*part) for part in parts], 0, expected)
        compare(actual, expected, f"in microbatches of {size}", tolerance)


def assert_same_across_devices(
    function: Callable[[PyTree, Int[jax.Array, " batch"]], PyTree],
    batch: PyTree,
    *,
    devices: Sequence[Any] | None = None,
    tolerance: float | None = None,
) -> None:
    """`function(batch, example_ids)` agrees on one device, under a sharded `jit`, and under `shard_map`.

    Every leaf of `batch` and of the result has one row for each example. It tries each number of
    `devices`, by default the local ones, that divides the batch.
    """
    devices, rows = list(devices or jax.local_devices()), _extent(batch, 0)
    counts = [count for count in range(2, len(devices) + 1) if rows % count == 0]
    if not counts:
        raise ValueError(
            f"a batch of {rows} cannot be split over 2 or more of {len(devices)} devices. On a CPU, call "
            'jax.config.update("jax_num_cpu_devices", 4) before anything else, and use an even batch.'
        )
    args, spec = (batch, jnp.arange(rows)), PartitionSpec("examples")
    expected = to_host(function(*args))
    for count in counts:
        mesh = Mesh(np.array(devices[:count]), ("examples",))
        sharded = jax.device_put(jax.device_get(args), NamedSharding(mesh, spec))
        # Without the check, a model's own scans need no pcast, and a repeated mask shows as a wrong leaf.
        mapped = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
        for name, run in (("a sharded jit", function), ("shard_map", mapped)):
            with jax.set_mesh(mesh):
                actual = jax.jit(run)(*sharded)
            compare(actual, expected, f"under {name} on {count} devices", tolerance)


def assert_same_across_implementations(
    function: Callable[[str | None], PyTree],
    *,
    implementations: Iterable[str | None] | None = None,
    tolerance: float | None = None,
) -> None:
    """`function(implementation)` agrees with `function("reference")`, by default on every path that runs."""
    expected = to_host(function("reference"))
    for name in implementations or (None, *(name for name in backends.BACKENDS if name != "reference")):
        with contextlib.suppress(*(() if implementations else (backends.Refusal,))):
            compare(function(name), expected, f"with implementation={name!r}", tolerance)


def _extent(tree: PyTree, axis: int) -> int:
    sizes = {np.shape(leaf)[axis] if np.ndim(leaf) > axis else 0 for leaf in jax.tree.leaves(tree)}
    if len(sizes) != 1 or min(sizes) < 2:
        raise ValueError(
            f"inputs must share a size of 2 or more on axis {axis}, got {jax.tree.map(np.shape, tree)}"
        )
    return sizes.pop()


def _cuts(tree: PyTree, axis: int, sizes: Sequence[int] | None) -> Iterable[tuple[int, list[PyTree]]]:
    """For each size, `tree` in consecutive parts of that size along `axis`."""
    extent = _extent(tree, axis)

    def part(start: int, stop: int) -> PyTree:
        return jax.tree.map(
            lambda leaf: jax.lax.slice_in_dim(leaf, start, min(stop, extent), axis=axis), tree
        )

    for size in sizes or sorted({1, (extent + 1) // 2}):
        if not 1 <= size < extent:
            raise ValueError(f"sizes must be from 1 to {extent - 1} to cut anything, got {size}")
        yield size, [part(start, start + size) for start in range(0, extent, size)]


def _join(parts: list[PyTree], axis: int, like: PyTree) -> PyTree:
    if any(leaf.ndim <= axis for leaf in jax.tree.leaves(like)):
        raise ValueError(
            f"outputs need an axis {axis} to be joined on, got shapes {jax.tree.map(np.shape, like)}"
        )
    return jax.tree.map(lambda *leaves: np.concatenate(leaves, axis), *map(to_host, parts))
