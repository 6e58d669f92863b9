"""Hints at how XLA's CPU runtime should run a piece of code. No hint changes what is computed.

That runtime launches each kernel from a queue, which costs about as much as a small step's maths, and it
leaves independent work on one thread. A hint is a primitive around a jaxpr, so JAX can still drop the
results that nobody reads. Lowered for one CPU device, it becomes calls that XLA may not inline. Lowered for
anything else, it is only its jaxpr.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from rnnkit.backends.linear import jvp_of
from rnnkit.backends.xla import calls

A, B = TypeVar("A"), TypeVar("B")


def apart(function: Callable[..., A]) -> Callable[..., A]:
    """Gives `function` a queue and kernels of its own. Up to 8 kernels are run with no bookkeeping."""
    # Under `jit`, it is traced once for all its calls.
    return jax.jit(lambda *args: _hint([lambda: function(*args)], calls.apart)[0], inline=True)


def row_major(arrays: A) -> A:
    """Has transposed arrays copied here and now, where XLA would relabel them and copy them later."""
    return _hint([lambda: arrays], calls.row_major)[0]


def as_one_kernel(function: Callable[..., A], *args: Any) -> A:
    """Compiles `function(*args)`, loops and all, into one kernel, if it needs no matmul library."""
    return _hint([lambda: function(*args)], calls.as_one_kernel)[0]


def side_by_side(matmuls: Callable[[], A], other: Callable[[], B]) -> tuple[A, B]:
    """Runs two functions on two threads, provided that the first computes no array but its results."""
    return tuple(_hint([matmuls, other], calls.side_by_side))


def _hint(functions: Sequence[Callable[[], Any]], lower: calls.Lowering) -> list[Any]:
    traced, types = jax.make_jaxpr(lambda: [function() for function in functions], return_shape=True)()
    flat = functools.partial(_with_consts, traced.jaxpr)
    if traced.effects:  # Such as a debug print in a cell.
        results = flat(*traced.consts)
    else:
        owners = tuple(index for index, tree in enumerate(types) for _ in jax.tree.leaves(tree))
        results = _bind(flat, traced.consts, owners=owners, lower=lower)
    return jax.tree.unflatten(jax.tree.structure(types), results)


def _with_consts(jaxpr: Jaxpr, *consts: Array) -> list[Array]:
    return jax.core.eval_jaxpr(jaxpr, consts)


def _bind(flat: Callable[..., list[Array]], args: Sequence[Array], **params: Any) -> list[Array]:
    return _hint_p.bind(*args, jaxpr=jax.make_jaxpr(flat)(*args).jaxpr, **params)


# `owners` has the number of the function that each result came from.
_hint_p = Primitive("rnnkit_hint")
_hint_p.multiple_results = True


def _evaluate(*args: Array, jaxpr: Jaxpr, **_: Any) -> list[Array]:
    return calls.evaluate(jaxpr, *args)


def _lower_for_cpu(
    context: Any, *args: Any, jaxpr: Jaxpr, owners: tuple[int, ...], lower: calls.Lowering
) -> Any:
    module = context.module_context
    # Several devices may need collectives inside. An exported program may meet them later, or another XLA.
    alone = (
        getattr(module.axis_context, "num_devices", None) == 1 and not module.lowering_parameters.for_export
    )
    parts = [
        partial_eval.dce_jaxpr(jaxpr, [owner == index for owner in owners], instantiate=True)[0]
        for index in sorted(set(owners))
    ]
    function = functools.partial(lower, parts) if alone else functools.partial(calls.evaluate, jaxpr)
    return mlir.lower_fun(function, multiple_results=True)(context, *args)


def _drop_unread(read: list[bool], *args: Any) -> tuple[list[bool], JaxprEqn | None]:
    eqn = args[-1]  # From JAX 0.12 on, it comes third.

    def among(items: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
        return [item for item, flag in zip(items, flags, strict=True) if flag]

    if not any(read):
        return [False] * len(eqn.invars), None
    jaxpr, needed = partial_eval.dce_jaxpr(eqn.params["jaxpr"], read)
    params = eqn.params | {"jaxpr": jaxpr, "owners": tuple(among(eqn.params["owners"], read))}
    return needed, eqn.replace(
        invars=among(eqn.invars, needed), outvars=among(eqn.outvars, read), params=params
    )


def _batch(
    axis: Any, args: Sequence[Array], dims: Sequence[int | None], *, jaxpr: Jaxpr, **params: Any
) -> tuple[list[Array], list[int | None]]:
    if all(dim is None for dim in dims):
        return _hint_p.bind(*args, jaxpr=jaxpr, **params), [None] * len(jaxpr.outvars)
    mapped = jax.vmap(functools.partial(calls.evaluate, jaxpr), tuple(dims), spmd_axis_name=axis.spmd_name)
    return _bind(mapped, args, **params), [0] * len(jaxpr.outvars)


_hint_p.def_impl(_evaluate)
_hint_p.def_abstract_eval(lambda *types, jaxpr, **_: [result.aval for result in jaxpr.outvars])
mlir.register_lowering(_hint_p, mlir.lower_fun(_evaluate, multiple_results=True))
mlir.register_lowering(_hint_p, _lower_for_cpu, platform="cpu")
partial_eval.dce_rules[_hint_p] = _drop_unread
ad.primitive_jvps[_hint_p] = jvp_of(_evaluate)
batching.fancy_primitive_batchers[_hint_p] = _batch
