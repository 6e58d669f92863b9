"""Hints at how XLA's CPU runtime should run a piece of code. No hint changes what is computed.

That runtime launches each kernel from a queue, which costs about as much as a small step's maths, and it
leaves independent work on one thread. A hint is a primitive around a jaxpr, so JAX can still drop the
results that nobody reads. Lowered for one CPU device, it becomes what `calls` makes of it. Lowered for
anything else, it is only its jaxpr.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from rnnkit.backends.autodiff.linear_call import jvp_of
from rnnkit.backends.xla import calls

A = TypeVar("A")
B = TypeVar("B")


def apart(function: Callable[..., A], *, independent: bool = False) -> Callable[..., A]:
    """Gives `function` kernels and a queue of its own. A short queue is run with no bookkeeping.

    Results that are `independent`, one kernel each, are spread over as many short queues as it takes.
    """
    lower = calls.in_short_queues if independent else calls.Part.call
    # Under `jit`, it is traced once for all its calls.
    return jax.jit(lambda *args: _hint(lower, lambda: function(*args))[0], inline=True)


def row_major(arrays: A) -> A:
    """Has transposed arrays copied here and now, where XLA would relabel them and copy them later."""
    return _hint(calls.row_major, lambda: arrays)[0]


def as_one_kernel(function: Callable[..., A], *args: Any) -> A:
    """Compiles `function(*args)`, loops and all, into one kernel, if it needs no matmul library."""
    return _hint(calls.as_one_kernel, lambda: function(*args))[0]


def side_by_side(matmuls: Callable[[], A], other: Callable[[], B]) -> tuple[A, B]:
    """Runs two functions on two threads, provided that the first computes no array but its results."""
    first, second = _hint(calls.side_by_side, matmuls, other)
    return first, second


def _hint(lower: calls.Lowering, *functions: Callable[[], Any]) -> list[Any]:
    traced, types = jax.make_jaxpr(lambda: [function() for function in functions], return_shape=True)()

    def flat(*consts: Array) -> list[Array]:
        return jax.core.eval_jaxpr(traced.jaxpr, consts)

    if traced.effects:  # Such as a debug print in a cell.
        results = flat(*traced.consts)
    else:
        owners = tuple(index for index, tree in enumerate(types) for _ in jax.tree.leaves(tree))
        results = _bind(flat, traced.consts, owners=owners, lower=lower)
    return jax.tree.unflatten(jax.tree.structure(types), results)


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
    def hinted(*args: Array) -> list[Array]:
        parts = (calls.Part(jaxpr, [owner == n for owner in owners], args) for n in sorted(set(owners)))
        return lower(*parts)

    # Several devices may need collectives inside. An exported program may meet them later, or another XLA.
    module = context.module_context
    alone = getattr(module.axis_context, "num_devices", 0) == 1 and not module.lowering_parameters.for_export
    function = hinted if alone else functools.partial(calls.evaluate, jaxpr)
    return mlir.lower_fun(function, multiple_results=True)(context, *args)


def _drop_unread(read: list[bool], *args: Any) -> tuple[list[bool], JaxprEqn | None]:
    eqn = args[-1]  # From JAX 0.12 on, it comes third.
    if not any(read):
        return [False] * len(eqn.invars), None
    jaxpr, needed = partial_eval.dce_jaxpr(eqn.params["jaxpr"], read)
    return needed, eqn.replace(
        invars=list(itertools.compress(eqn.invars, needed)),
        outvars=list(itertools.compress(eqn.outvars, read)),
        params=eqn.params | {"jaxpr": jaxpr, "owners": tuple(itertools.compress(eqn.params["owners"], read))},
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
