"""Drawing a dropout mask and applying it, as primitives with the bits of `rng.masks`.

XLA hashes slowly, draws a mask again for the backward pass, and spreads even small masks over its threads.
Wherever the layer's passes become the portable scan, these primitives become the functions of `rng.masks`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from rnnkit.backends.native import calls, primitives
from rnnkit.backends.native.codegen import compiler, threads
from rnnkit.backends.native.codegen import dropout as kernels
from rnnkit.backends.native.codegen.builder import Code, Target
from rnnkit.backends.native.plan import Plan
from rnnkit.core import sharding
from rnnkit.rng import bits, masks

_TASK = 2**14  # The elements of one task.
_WORTH_A_THREAD = 2**17  # Elements. A thread that wakes after a short kernel has ended slows the next one.


def draw(
    key: bits.Words, path: bits.Path, ids: Array | None, counters: Array, units: int, rate: float
) -> Array:
    """`masks.draw`, for a rate below 1. The primitive takes the words of each row's address."""
    columns = [*key, counters.astype(np.uint32), *([] if ids is None else [ids])]
    columns = sharding.vary_over(jnp.broadcast_arrays(*columns), sharding.varying_axes(columns))
    return _draw_p.bind(*columns, path=path, units=units, rate=rate)


def drop(xs: Array, keep: Array, rate: float) -> Array:
    """`masks.drop` in float32, for a rate below 1. One leading axis of `keep` may have size 1."""
    return _drop_p.bind(*sharding.vary_over((xs, keep), sharding.varying_axes(xs, keep)), rate=rate)


def _draw_in_jax(
    low: Array, high: Array, counters: Array, ids: Array | None = None, *, path: bits.Path, **rest: Any
) -> Array:
    return masks.draw((low, high), path, ids, counters, **rest)


def _draw_natively(*columns: Array, path: bits.Path, units: int, rate: float) -> Array:
    name = _compile(kernels.draw, compiler.host(), depth=len(path), by_example=len(columns) == 4)
    result = jax.ShapeDtypeStruct((*columns[0].shape, units), bool)
    return _run(name, result, [masks.threshold(rate), *np.ravel(path)], *columns)


def _drop_natively(xs: Array, keep: Array, *, rate: float) -> Array:
    axis = next((axis for axis in range(xs.ndim) if keep.shape[axis] != xs.shape[axis]), None)
    repeats = (1, 1) if axis is None else (xs.shape[axis], math.prod(xs.shape[axis + 1 : -1]))
    numbers = [np.float32(1 / (1 - rate)).view(np.uint32), *repeats]
    name = _compile(kernels.drop, compiler.host())
    return _run(name, jax.ShapeDtypeStruct(xs.shape, xs.dtype), numbers, keep, xs)


def _run(name: str, result: jax.ShapeDtypeStruct, numbers: list[Any], *arrays: Array) -> Array:
    count, units = math.prod(result.shape[:-1]), result.shape[-1]
    rows = kernels.Rows(count, 16 * math.ceil(_TASK / 16 / units), units)  # Whole vectors of rows.
    tasks = math.ceil(count / rows.per_task)
    workers = max(1, min(calls.pool_size(), tasks, math.isqrt(4 * result.size // _WORTH_A_THREAD)))
    plan = Plan[int]._make([0] * len(Plan._fields))._replace(workers=workers, runs=tasks, tasks=tasks)
    return calls.run(name, [result], np.array([*plan, *rows, *numbers], np.int64).view(np.uint32), *arrays)[0]


@functools.cache
def _compile(kernel: Callable[..., None], target: Target, **options: Any) -> str:
    code = Code(target)
    threads.define_handler(code, lambda job, number, _: kernel(code, job, number, **options))
    return compiler.register(code)


def _define(name: str, in_jax: Callable[..., Array], natively: Callable[..., Array]) -> Primitive:
    primitive = Primitive(name)

    def lower_for(platform: str | None, context: Any, *values: Any, **params: Any) -> Any:
        portable = primitives.why_portable(context.module_context, platform) or not context.avals_out[0].size
        return mlir.lower_fun(in_jax if portable else natively, multiple_results=False)(
            context, *values, **params
        )

    def batch(axis: Any, arrays: Sequence[Array], dims: Any, **params: Any) -> Any:
        if all(dim is None for dim in dims):
            return primitive.bind(*arrays, **params), None
        to_front = functools.partial(
            batching.bdim_at_front, size=axis.size, mesh_axis=axis.explicit_mesh_axis
        )
        return primitive.bind(*map(to_front, arrays, dims), **params), 0

    primitive.def_impl(in_jax)
    batching.fancy_primitive_batchers[primitive] = batch
    for platform in ("cpu", None):
        mlir.register_lowering(primitive, functools.partial(lower_for, platform), platform=platform)
    return primitive


def _mask_type(column: Any, *_: Any, units: int, **__: Any) -> Any:
    return column.update(shape=(*column.shape, units), dtype=np.dtype(bool))


def _transpose_drop(d_ys: Any, xs: Any, keep: Array, *, rate: float) -> tuple[Array, None]:
    return drop(ad.instantiate_zeros(d_ys), keep, rate), None


_draw_p = _define("rnnkit_draw", _draw_in_jax, _draw_natively)
_draw_p.def_abstract_eval(_mask_type)

_drop_p = _define("rnnkit_drop", masks.drop, _drop_natively)
_drop_p.def_abstract_eval(lambda xs, keep, rate: xs)
ad.defjvp(_drop_p, lambda d_xs, xs, keep, rate: drop(d_xs, keep, rate), None)
ad.primitive_transposes[_drop_p] = _transpose_drop
