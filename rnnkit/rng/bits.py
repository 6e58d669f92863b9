"""Random words as a pure function of a key and an address.

Everything here is Threefry-2x32 with 20 rounds, applied to the key's raw words, so no JAX version or
flag can change a result. Users' stored seeds depend on these definitions: they never change.
"""

import enum
import hashlib
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.random import threefry2x32_p

Words = tuple[Array, Array]
"""A key as two uint32 arrays of one shape."""

Path = tuple[tuple[int, int], ...]
"""Addresses, each below the one before."""

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


class Tag(enum.IntEnum):
    """The first counter word of a derivation. `jax.random.split` and `fold_in` put small numbers there."""

    EXAMPLE = 0x726E_0000
    STEP_DROPOUT = 0x726E_0001
    STANDALONE_DROPOUT = 0x726E_0002
    SEQUENCE_DROPOUT = 0x726E_0003
    RECURRENT_DROPOUT = 0x726E_0004
    WEIGHT_DROPOUT = 0x726E_0005
    ZONEOUT = 0x726E_0006
    STANDALONE_SEQUENCE_DROPOUT = 0x726E_0007
    STEP = 0x726E_0100
    DRAW = 0x726E_0101
    ELEMENT = 0x726E_0102


def check_key(name: str, key: Any) -> None:
    """Accepts one typed or legacy JAX key."""
    dtype = getattr(key, "dtype", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key):
        batch_shape = key.shape
    elif dtype == np.uint32 and key.shape[-1:] in ((2,), (4,)):
        batch_shape = key.shape[:-1]
    else:
        raise TypeError(f"{name} must be a JAX key, such as jax.random.key(0), got {key!r}")
    if batch_shape:
        raise ValueError(
            f"{name} must be one key, of shape (), but is an array of keys of shape {batch_shape}"
        )


def words_of(key: Array) -> Words:
    """The two words of a key. A key of four, such as an `rbg` key, is hashed to two."""
    data = jax.random.key_data(key) if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jnp.asarray(key)
    if data.shape == (4,):
        return derive((data[0], data[1]), data[2], data[3])
    if data.shape != (2,):
        raise TypeError(f"keys must have 64 or 128 bits, but one of type {key.dtype} has {32 * data.size}")
    return data[0], data[1]


def key_of(words: Words) -> Array:
    """An ordinary typed JAX key."""
    return jax.random.wrap_key_data(jnp.stack(words, axis=-1), impl="threefry2x32")


@jax.jit
def _hash(*arguments: Array) -> Words:
    operands = jnp.broadcast_arrays(*arguments)
    # The bare primitive wants operands that agree in their vmap axes and in how they vary over devices.
    zero = (operands[0] | operands[1] | operands[2] | operands[3]) & np.uint32(0)
    low, high = threefry2x32_p.bind(*(operand | zero for operand in operands))
    return low | zero, high | zero


def derive(key: Words, first: Array | int, second: Array | int) -> Words:
    """The key at the address `(first, second)` below `key`. The arguments broadcast."""
    return _hash(*key, _uint32(first), _uint32(second))


def address_of(name: str) -> tuple[Any, Any]:
    """The address of a name: the first 64 bits of its SHA-256."""
    first, second = np.frombuffer(hashlib.sha256(name.encode()).digest()[:8], "<u4")
    return first, second


def at_path(key: Array, path: Iterable[object]) -> Array:
    """The key for the module at this path."""
    return key_of(derive(words_of(key), *address_of("/".join(map(str, path)))))


def threefry(key: Any, first: Any, second: Any) -> Any:
    """`derive` on unsigned words, unrolled so that XLA fuses it with whatever uses it.

    Use it only for the last of several derivations, because XLA takes minutes to compile a chain of these.
    """
    schedule = *key, key[0] ^ key[1] ^ _PARITY
    low, high = first + key[0], second + key[1]
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            low = low + high
            high = ((high << np.uint32(rotation)) | (high >> np.uint32(32 - rotation))) ^ low
        low = low + schedule[group % 3]
        high = high + schedule[(group + 1) % 3] + np.uint32(group)
    return low, high


def _uint32(value: Array | int) -> Any:
    return np.uint32(value) if isinstance(value, int) else value.astype(np.uint32)
