"""Gives JAX a hand-scheduled backward pass without taking any other derivative away.

`jax.custom_vjp` forbids `jvp`, and under `jax.custom_jvp` JAX schedules the backward pass itself. So the
tangent here is a linear primitive. Evaluated, it is JAX's derivative of the plain scan; transposed, it is
our backward pass.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr

from rnnkit.backends.autodiff.linear_call import linear_call


def with_backward_pass(
    *,
    forward: Callable[..., tuple[Any, Any]],
    backward: Callable[[Any, Any, Any, Any], Any],
    plain: Callable[[Any, Any], Any],
    opaque: bool = False,
) -> Callable[[Any, Any], Any]:
    """A function `(operands, constants) -> outputs` that runs `forward`, and `backward` for its gradient.

    Args:
        forward: `(operands, constants, taped=) -> (outputs, tape)`. Operands and outputs hold floats.
        backward: `(operands, constants, tape, d_outputs) -> d_operands`.
        plain: The same function in a form that JAX differentiates well, for all other derivatives.
        opaque: JAX can differentiate neither pass, and `backward` raises if JAX tries.
    """

    def push(known: tuple[Any, Any, Any], d_operands: Any) -> Any:
        operands, constants, _ = known
        return jax.jvp(lambda operands: plain(operands, constants), (operands,), (d_operands,))[1]

    def plain_backward(operands: Any, constants: Any, d_outputs: Any) -> Any:
        return jax.vjp(lambda operands: plain(operands, constants), operands)[1](d_outputs)[0]

    # The tuned loops index whole arrays, and JAX would transpose each such read into a pass over all of the
    # array. So when a gradient is differentiated again, both passes take their derivatives from `plain`.
    taped = jax.custom_jvp(lambda operands, constants: forward(operands, constants, taped=True))

    @taped.defjvp
    def _(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
        (operands, constants), (d_operands, _) = primals, tangents
        # `pull` ignores the tape's tangent, but JAX may drop its rule under scan. Then the tangent has to be
        # right, unless `backward` refuses it anyway.
        if opaque:
            results = taped(operands, constants)
            d_tape = jax.tree.map(jnp.zeros_like, results[1])
        else:
            results, (_, d_tape) = jax.jvp(
                lambda o: forward(o, constants, taped=True), (operands,), (d_operands,)
            )
        return results, (push((operands, constants, None), d_operands), d_tape)

    def rule(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
        outputs, tape = taped(*primals)
        lean_backward, tape = _without_unread_tape(backward, *primals, tape, outputs)

        @jax.custom_jvp
        def pull(known: tuple[Any, Any, Any], d_outputs: Any) -> Any:
            return lean_backward(*known, d_outputs)

        @pull.defjvp
        def _(primals: Any, tangents: Any) -> Any:
            ((operands, constants, _), d_outputs), ((dd_operands, _, _), dd_outputs) = primals, tangents
            return jax.jvp(
                lambda operands, d_outputs: plain_backward(operands, constants, d_outputs),
                (operands, d_outputs),
                (dd_operands, dd_outputs),
            )

        return outputs, linear_call(push, pull, (*primals, tape), tangents[0], like=outputs)

    function = jax.custom_jvp(lambda operands, constants: forward(operands, constants, taped=False)[0])
    function.defjvp(rule)
    return function


def _without_unread_tape(
    backward: Callable[[Any, Any, Any, Any], Any], operands: Any, constants: Any, tape: Any, d_outputs: Any
) -> tuple[Callable[[Any, Any, Any, Any], Any], list[jax.Array]]:
    """Traces `backward` once, and returns it as a function of only the tape entries that it reads."""
    entries = jax.tree.leaves(tape)
    others = jax.tree.leaves((operands, constants, d_outputs))
    traced = jax.make_jaxpr(lambda tape, operands, constants, d: backward(operands, constants, tape, d))(
        tape, operands, constants, d_outputs
    )
    keep = [False] * len(entries) + [True] * len(others)
    jaxpr, read = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=keep)
    function = jaxpr_as_fun(ClosedJaxpr(jaxpr, traced.consts))

    def lean_backward(operands: Any, constants: Any, entries: list[jax.Array], d_outputs: Any) -> Any:
        d_operands = function(*jax.tree.leaves((entries, operands, constants, d_outputs)))
        return jax.tree.unflatten(jax.tree.structure(operands), d_operands)

    return lean_backward, [entry for entry, is_read in zip(entries, read, strict=False) if is_read]
