"""Raises a `Refusal` with the reason where a kernel would otherwise fail inside JAX, or end the process.

The platform, a `vmap` and a higher derivative are known only after tracing. So a kernel's arguments pass
through a primitive that returns them unchanged, and whose rules for those three cases do the checking.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from rnnkit.backends.interface import Refusal
from rnnkit.backends.pallas.tiling import LONGEST_GRID
from rnnkit.core import sharding


def call_kernel(kernel: Callable[..., Sequence[Array]], *arrays: Array) -> Sequence[Array]:
    """`kernel(*arrays)`. It refuses platforms other than CUDA, unless Pallas's interpreter is switched on."""
    jitted, guarded = jax.jit(kernel), _guard_p.bind(*arrays, needs_cuda=False, lanes=1)
    # Pallas offers no way to read that switch, but an interpreted kernel has the effects of its callbacks.
    if not any("IOEffect" in type(effect).__name__ for effect in jitted.trace(*guarded).jaxpr.effects):
        guarded = _guard_p.bind(*guarded, needs_cuda=True, lanes=1)
    return sharding.vary_over(jitted(*guarded), sharding.varying_axes(arrays))


def _result_types(*types: Any, **_: Any) -> list[Any]:
    # Inside a kernel, JAX would track the `shard_map` axes of what is loaded but not of what is computed.
    return [given.update(manual_axis_type=jax.sharding.ManualAxisType()) for given in types]


def _evaluate(*arrays: Array, **params: Any) -> Sequence[Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_guard_p.bind, **params))(*arrays)


def _lower_elsewhere(context: Any, *values: Any, needs_cuda: bool, **_: Any) -> Sequence[Any]:
    if needs_cuda:
        platforms = " and ".join(context.module_context.platforms)
        raise Refusal("pallas", f"it needs an NVIDIA Hopper GPU, and the program is compiled for {platforms}")
    return values


def _differentiate(*_: Any, **__: Any) -> NoReturn:
    raise Refusal("pallas", "JAX drops the rule for this higher derivative inside a scan")


def _batch(axis: Any, arrays: Sequence[Array], dims: Sequence[Any], *, lanes: int, **params: Any) -> Any:
    if any(dim is not None for dim in dims):
        lanes *= axis.size
    if not 0 < lanes <= LONGEST_GRID:
        raise Refusal(
            "pallas", f"a launch holds 1 to {LONGEST_GRID} lanes of vmap, and this call has {lanes}"
        )
    return _guard_p.bind(*arrays, lanes=lanes, **params), dims


_guard_p = Primitive("rnnkit_kernel_guard")
_guard_p.multiple_results = True
_guard_p.def_impl(_evaluate)
_guard_p.def_abstract_eval(_result_types)
mlir.register_lowering(_guard_p, lambda _, *values, **__: values, platform="cuda")
mlir.register_lowering(_guard_p, _lower_elsewhere)
ad.primitive_jvps[_guard_p] = _differentiate
batching.fancy_primitive_batchers[_guard_p] = _batch
