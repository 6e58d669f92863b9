"""Gives a Linen module that was passed into `nn.jit` a key of its own.

Flax hands all such modules one key. A module's absolute path cannot tell them apart, because `nn.jit` shares
one trace among like modules, and all would use the path of whichever ran first. So the key takes in the
jitted module's own key, which is an argument of that trace, and the attribute that leads from there to here.
"""

import dataclasses

import flax.linen as nn
import jax
from jax import Array

from rnnkit.rng import bits

Path = tuple[str, ...]


def own_key(module: nn.Module, key: Array, stream: str) -> Array:
    """A key for the running `module` alone, from the one that it drew from `stream`."""
    assert module.scope is not None
    path: Path = ()
    for caller in nn.module._context.module_stack:
        if caller is None or caller.scope is None or _within(module.path, caller.path):
            continue
        # A lifted transform wraps its name around the last part of a scope's debug path.
        if "jit(" not in "".join(caller.scope.debug_path[-1:]):
            continue
        # Past a further jit, the caller's key would be a constant of another shared trace.
        if _jit_depth(module.scope.debug_path) <= _jit_depth(caller.scope.debug_path) and caller.has_rng(
            stream
        ):
            theirs = bits.words_of(caller.scope.rngs[stream].as_jax_rng())
            key = bits.key_of(bits.derive(bits.words_of(key), *theirs))
        path += _attributes_to(caller, module.path) or module.path
    return bits.at_path(key, path)


def _attributes_to(holder: nn.Module, path: Path) -> Path | None:
    """The attributes that lead from `holder` to the module at `path`. None if that came as an argument."""
    for field in dataclasses.fields(holder):
        if field.name == "parent":
            continue
        for index, child in jax.tree.leaves_with_path(getattr(holder, field.name, None)):
            if isinstance(child, nn.Module) and child.scope is not None:
                rest = path[len(child.path) :] if _within(path, child.path) else _attributes_to(child, path)
                if rest is not None:
                    return field.name + jax.tree_util.keystr(index), *rest
    return None


def _within(path: Path, ancestor: Path) -> bool:
    return path[: len(ancestor)] == ancestor


def _jit_depth(debug_path: Path) -> int:
    return "/".join(debug_path).count("jit(")
