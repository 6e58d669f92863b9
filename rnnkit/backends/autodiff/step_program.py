"""One time step and its derivative, traced from the cell's `update`, for every back end to evaluate.

The program is cut at each product: the rows that go in are a result, and the products an argument. A back
end multiplies between the two in its own way, and likewise between their cotangents.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from rnnkit.backends import normalization
from rnnkit.backends.autodiff import graph
from rnnkit.backends.autodiff.graph import Node, Value
from rnnkit.backends.interface import Recurrence, StepMasks
from rnnkit.backends.operations import Executor
from rnnkit.cells import Gates, Weights

_CUSTOM_RULES = "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint", "closed_call"


class Arguments(NamedTuple):
    """What a step can be differentiated by, as arrays, as their types or as a program's values."""

    state: dict[str, Any]
    inputs: tuple[Any, ...]
    """`x @ kernel`, by gate."""
    bias: tuple[Any, ...] | None
    """By gate. Like `vectors`, it has the batch axes."""
    vectors: dict[str, Any]
    reset_to: dict[str, Any] | None
    raw: tuple[Any, ...] = ()
    """As `Operands.raw`."""


class Dot(NamedTuple):
    """One matmul of a step: `products` are the gates of `rows @ matrices[name]`."""

    kind: str
    """One of `products.KINDS`."""
    name: str
    rows: Value
    products: tuple[Value, ...]
    d_products: tuple[Value, ...] = ()
    """A result of the derivative. It reads `d_rows` of the later dots only."""
    d_rows: Value | None = None
    """An argument of the derivative: `d_products` times the transposed matrix."""


@dataclasses.dataclass(frozen=True, eq=False)
class StepProgram:
    """The values of a step, for a `graph.Walker`. Those of the derivative are None without one."""

    arguments: Arguments
    masks: StepMasks
    dots: list[Dot]
    updated: dict[str, Value]
    output: Value
    activations: list[Value]
    """The results of the other `ops`, which cost more to compute again than to keep."""
    effects: list[Node]
    """Such as a debug print in the cell."""
    d_updated: Any
    d_output: Any
    d_arguments: Any

    def residuals(self, wanted: PyTree[Value]) -> list[Value]:
        """What the forward step must keep, so that `wanted` needs no matmul or activation of it again."""
        products = [dot.products for dot in self.dots]
        varying = jax.tree.leaves((self.arguments.state, self.arguments.inputs, products, self.activations))
        _, read = graph.dependencies(jax.tree.leaves(wanted), set(varying))
        return [value for value in dict.fromkeys(varying) if value in read]


def trace(
    recurrence: Recurrence,
    arguments: Arguments,
    masks: StepMasks,
    matrices: Weights,
    *,
    derivative: bool,
    prepares: bool = False,
    for_kernel: bool = False,
) -> StepProgram:
    """The program for arguments, masks and matrices of these types.

    Args:
        derivative: Whether to trace the derivative too.
        prepares: Whether the step starts with the cell's `prepare`, or `inputs` have been through it.
        for_kernel: JAX will not transform the result, so functions with custom rules are inlined too.
    """
    uses: list[tuple[str, str]] = []

    def step(arguments: Arguments, products: list[Gates] | None, masks: StepMasks) -> Any:
        state, inputs, bias, vectors, reset_to, raw = arguments
        ops = _Cutter(recurrence.matmul, {}, products)
        if prepares and inputs:
            inputs = recurrence.prepare(inputs, vectors, ops)
        ops.matrices = matrices
        inputs = inputs if bias is None else tuple(map(jnp.add, inputs, bias))
        updated, output = recurrence.advance(state, (*inputs, *raw), vectors, reset_to, masks, ops)
        uses[:] = ops.uses
        return (updated, output, ops.rows), (ops.activations, ops.products)

    def with_derivative(arguments: Arguments, products: list[Gates], masks: StepMasks, d_results: Any) -> Any:
        if not derivative:
            return *step(arguments, products, masks), (None, [() for _ in products])
        results, vjp, kept = jax.vjp(functools.partial(step, masks=masks), arguments, products, has_aux=True)
        return results, kept, vjp(d_results)

    result_types, (_, product_types) = graph.result_types(step, arguments, None, masks)
    types = arguments, product_types, masks, result_types if derivative else (None, None, [None] * len(uses))
    given, results, effects = graph.trace(with_derivative, types, ("jit", *_CUSTOM_RULES * for_kernel))
    arguments, products, masks, (d_updated, d_output, d_rows) = given
    (updated, output, rows), (activations, _), (d_arguments, d_products) = results
    cotangents = set(jax.tree.leaves((d_updated, d_output, d_rows)))
    return StepProgram(
        arguments,
        masks,
        [Dot(*use, *parts) for use, *parts in zip(uses, rows, products, d_products, d_rows, strict=True)],
        updated,
        output,
        activations,
        [node for node in effects if not graph.dependencies(node.operands, ())[1] & cotangents],
        d_updated,
        d_output,
        d_arguments,
    )


@dataclasses.dataclass
class _Cutter(Executor):
    """Hands out the given products, or with None placeholders, and notes every operation."""

    given: list[Gates] | None
    uses: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    rows: list[Array] = dataclasses.field(default_factory=list)
    products: list[Gates] = dataclasses.field(default_factory=list)
    activations: list[Array] = dataclasses.field(default_factory=list)

    def multiply(self, kind: str, name: str, rows: Array, gates: int) -> Gates:
        if self.given is None:
            joined = jnp.broadcast_to(rows[..., :1], (*rows.shape[:-1], self.matrix(name).shape[-1]))
            products = tuple(jnp.split(joined, gates, axis=-1))
        else:
            products = self.given[len(self.uses)]
        self.uses.append((kind, name))
        self.rows.append(rows)
        self.products.append(products)
        return products

    def sigmoid(self, x: Array) -> Array:
        return self._keep(super().sigmoid(x))

    def tanh(self, x: Array) -> Array:
        return self._keep(super().tanh(x))

    def relu(self, x: Array) -> Array:
        return self._keep(_relu(x))

    def normalize(self, x: Array) -> Array:
        return self._keep(*_normalize(x))

    def _keep(self, *results: Array) -> Array:
        self.activations += results
        return results[0]


# JAX's derivatives of sigmoid and tanh read only the result. These two do too, so no argument is kept.
_relu = jax.custom_jvp(lambda x: jnp.maximum(x, 0))
_relu.defjvps(lambda d_x, y, x: jnp.where(y > 0, d_x, 0))
_normalize = jax.custom_jvp(normalization.normalize)


@_normalize.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    (y, scale), (d_x,) = normalization.normalize(*primals), tangents
    along_y = (d_x * y).mean(-1, keepdims=True)
    return (y, scale), (scale * (d_x - d_x.mean(-1, keepdims=True) - y * along_y), -scale * scale * along_y)
