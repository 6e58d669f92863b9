"""A primitive for a linear function with a transpose of our own.

`jax.custom_derivatives.linear_call` has this purpose, but no `vmap` rule and no derivative with respect
to its known arguments.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Flat = Callable[[Sequence[Array], Sequence[Array]], list[Array]]
"""`(known, linear) -> results` on flat lists, linear in its second argument."""


def linear_call(
    function: Callable[[Any, Any], Any],
    transpose: Callable[[Any, Any], Any],
    known: Any,
    linear: Any,
    like: Any,
) -> Any:
    """`function(known, linear)`, which JAX transposes to `transpose(known, cotangents)`.

    The results have the structure and types of `like`, so a gradient never has to trace `function`.
    """
    knowns, known_tree = jax.tree.flatten((like, known))
    linears, linear_tree = jax.tree.flatten(linear)
    likes, result_tree = jax.tree.flatten(like)

    def flat(on_trees: Callable[[Any, Any], Any], tree: Any) -> Flat:
        return lambda knowns, leaves: jax.tree.leaves(
            on_trees(jax.tree.unflatten(known_tree, knowns)[1], jax.tree.unflatten(tree, leaves))
        )

    results = _linear_p.bind(
        *knowns,
        *linears,
        function=flat(function, linear_tree),
        transpose=flat(transpose, result_tree),
        num_known=len(knowns),
        num_results=len(likes),
    )
    return jax.tree.unflatten(result_tree, results)


# Its operands are the known values, which start with `like`, and then the linear ones.
_linear_p = Primitive("rnnkit_linear_call")
_linear_p.multiple_results = True


def _evaluate(*args: Array, function: Flat, num_known: int, **_: Any) -> list[Array]:
    return function(args[:num_known], args[num_known:])


def _result_types(*types: Any, num_results: int, **_: Any) -> list[Any]:
    return list(types[:num_results])


def _transpose(d_outputs: Sequence[Any], *args: Any, transpose: Flat, num_known: int, **_: Any) -> list[Any]:
    d_operands = transpose(args[:num_known], [ad.instantiate_zeros(d_output) for d_output in d_outputs])
    wanted = zip(args[num_known:], d_operands, strict=True)
    return [None] * num_known + [d if ad.is_undefined_primal(arg) else None for arg, d in wanted]


def _jvp(args: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    moving = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def of_moving(*values: Array) -> list[Array]:
        replaced = dict(zip(moving, values, strict=True))
        return _evaluate(*(replaced.get(index, arg) for index, arg in enumerate(args)), **params)

    return jax.jvp(of_moving, [args[index] for index in moving], [tangents[index] for index in moving])


def _batch(
    axis: Any,
    args: Sequence[Array],
    dims: Sequence[int | None],
    *,
    function: Flat,
    transpose: Flat,
    num_known: int,
    num_results: int,
) -> tuple[list[Array], list[int | None]]:
    bind = functools.partial(_linear_p.bind, num_known=num_known, num_results=num_results)
    if all(dim is None for dim in dims):
        return bind(*args, function=function, transpose=transpose), [None] * num_results
    # `like` gives the result types, and each lane has its own cotangent of every operand.
    args, dims = list(args), list(dims)
    for index in (*range(num_results), *range(num_known, len(args))):
        args[index] = batching.bdim_at_front(args[index], dims[index], axis.size, axis.explicit_mesh_axis)
        dims[index] = 0

    def mapped(flat: Flat) -> Flat:
        vmapped = jax.vmap(flat, (dims[:num_known], 0), spmd_axis_name=axis.spmd_name)
        return lambda known, linear: vmapped(list(known), list(linear))

    return bind(*args, function=mapped(function), transpose=mapped(transpose)), [0] * num_results


_linear_p.def_impl(_evaluate)
_linear_p.def_abstract_eval(_result_types)
mlir.register_lowering(_linear_p, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_transposes[_linear_p] = _transpose
ad.primitive_jvps[_linear_p] = _jvp
batching.fancy_primitive_batchers[_linear_p] = _batch
