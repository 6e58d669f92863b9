"""Compares two pytrees to rounding, and says which leaf differs."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

_TOLERANCE_BY_BYTES = {2: 1e-2, 4: 1e-5, 8: 1e-10}


def to_host(tree: PyTree) -> PyTree:
    def copy(leaf: jax.Array) -> np.ndarray:
        is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.array(jax.random.key_data(leaf) if is_key else leaf)

    return jax.tree.map(copy, tree)


def compare(actual: PyTree, expected: PyTree, how: str, tolerance: float | None) -> None:
    if not jax.tree.leaves(expected):
        raise ValueError(f"the function must return arrays to compare, but returned {expected!r}")
    actual = to_host(actual)
    chex.assert_trees_all_equal_structs(
        actual, expected, custom_message=f"The result's structure differs {how}"
    )
    for (path, got), wanted in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        if problem := _difference(got, wanted, tolerance):
            raise AssertionError(f"result{jax.tree_util.keystr(path)} differs {how}: {problem}")


def _difference(got: np.ndarray, wanted: np.ndarray, tolerance: float | None) -> str | None:
    if tolerance != 0:  # Python and NumPy numbers get the types that jit would give them.
        got, wanted = (array.astype(jax.dtypes.canonicalize_dtype(array.dtype)) for array in (got, wanted))
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return f"it is {got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}"
    agrees = got == wanted  # NaN agrees with nothing: a model that gives only NaN must not pass.
    if tolerance != 0 and jnp.issubdtype(wanted.dtype, jnp.inexact):
        relative = tolerance or _TOLERANCE_BY_BYTES[max(2, jnp.finfo(wanted.dtype).bits // 8)]
        finite = np.isfinite(wanted)
        target = np.where(finite, wanted, 0).astype(np.complex128)
        sizes = np.abs(target)
        # A mask value such as -1e9 is exact, and far above all that differs. It must not set the scale.
        scale = sizes.max(initial=0, where=sizes <= 1e4 * sizes.max(initial=0, where=~agrees))
        agrees |= finite & (np.abs(got.astype(np.complex128) - target) <= relative * scale)
    if agrees.all():
        return None
    first = tuple(np.argwhere(~agrees)[0].tolist())
    return f"{np.sum(~agrees)} of {got.size} entries; at {first} it is {got[first]}, not {wanted[first]}"
