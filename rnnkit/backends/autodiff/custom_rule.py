"""Gives JAX a hand-scheduled backward pass without taking any other derivative away.

`jax.custom_vjp` forbids `jvp`, and under `jax.custom_jvp` JAX schedules the backward pass itself. So the
tangent here is a linear primitive. Evaluated, it is JAX's derivative of the plain scan; transposed, it is
our backward pass.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from rnnkit.backends.autodiff.linear_call import linear_call

Function = Callable[[PyTree, PyTree], PyTree]
"""`(operands, constants) -> outputs`. Operands and outputs hold floats, and constants have no derivative."""


def with_backward_pass(
    *,
    forward: Callable[..., tuple[PyTree, PyTree]],
    backward: Callable[[PyTree, PyTree, PyTree, PyTree], PyTree],
    plain: Function,
    opaque: bool = False,
) -> Function:
    """A function that runs `forward`, and `backward` for its gradient.

    Args:
        forward: `(operands, constants, taped=) -> (outputs, residuals)`. Only a taped pass needs residuals.
        backward: `(operands, constants, residuals, d_outputs) -> d_operands`.
        plain: The same function in a form that JAX differentiates well, for all other derivatives.
        opaque: JAX cannot differentiate the residuals, and `backward` does not rely on their tangents.
    """

    def plain_jvp(known: tuple[PyTree, ...], d_operands: PyTree) -> PyTree:
        operands, constants, _ = known
        return jax.jvp(lambda operands: plain(operands, constants), (operands,), (d_operands,))[1]

    # The tuned loops index whole arrays, and JAX would transpose each such read into a pass over all of the
    # array. So when a gradient is differentiated again, both passes take their derivatives from `plain`.
    # Each rule takes its values from the function itself: under vmap, JAX assumes that the two put the mapped
    # axis in the same place.
    taped = jax.custom_jvp(lambda operands, constants: forward(operands, constants, taped=True))
    vjp = jax.custom_jvp(lambda known, d_outputs: backward(known[0], known[1], known[2], d_outputs))
    function = jax.custom_jvp(lambda operands, constants: forward(operands, constants, taped=False)[0])

    @taped.defjvp
    def _(primals: PyTree, tangents: PyTree) -> PyTree:
        (operands, constants), (d_operands, _), results = primals, tangents, taped(*primals)
        # The rule of `vjp` ignores the tangents of the residuals, but JAX may drop that rule under a scan.
        if opaque:
            d_residuals = jax.tree.map(jnp.zeros_like, results[1])
        else:
            _, d_residuals = jax.jvp(
                lambda o: forward(o, constants, taped=True)[1], (operands,), (d_operands,)
            )
        return results, (plain_jvp((operands, constants, None), d_operands), d_residuals)

    @vjp.defjvp
    def _(primals: PyTree, tangents: PyTree) -> PyTree:
        ((operands, constants, _), d_outputs), ((dd_operands, _, _), dd_outputs) = primals, tangents
        moving = (operands, d_outputs), (dd_operands, dd_outputs)
        return vjp(*primals), jax.jvp(lambda o, d: plain_vjp(plain, o, constants, d), *moving)[1]

    @function.defjvp
    def _(primals: PyTree, tangents: PyTree) -> PyTree:
        outputs, residuals = taped(*primals)
        return outputs, linear_call(plain_jvp, vjp, (*primals, residuals), tangents[0], like=outputs)

    return function


def plain_vjp(function: Function, operands: PyTree, constants: PyTree, d_outputs: PyTree) -> PyTree:
    """The cotangents of the operands, as JAX derives them from a second run of `function`."""
    return jax.vjp(lambda operands: function(operands, constants), operands)[1](d_outputs)[0]
