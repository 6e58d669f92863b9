"""A jaxpr as a graph of values, and the one walker that back ends evaluate it with.

A walker computes only what it is asked for, and stops at the values that it was given. So one graph serves
every part of a step: what comes before a matmul, what comes after it, and the derivative of either.
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params
from jaxtyping import PyTree

_order = itertools.count()


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """One array: an argument, a constant, or a result of a node. Values are compared by identity."""

    type: Any
    node: "Node | None" = None
    constant: Any = None


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One use of a primitive."""

    equation: JaxprEqn
    operands: list[Value]
    results: list[Value] = dataclasses.field(default_factory=list)
    order: int = dataclasses.field(default_factory=_order.__next__)


def trace(
    function: Callable[..., PyTree], types: Sequence[PyTree], inlined: Collection[str]
) -> tuple[PyTree[Value], PyTree[Value], list[Node]]:
    """The arguments and results of `function(*types)`, and its nodes that have effects.

    Calls of the primitives named in `inlined` are replaced by their bodies.
    """
    effects = []

    def convert(jaxpr: Any, consts: Sequence[Any], operands: Sequence[Value]) -> list[Value]:
        values = dict(zip(jaxpr.invars, operands, strict=True))
        values |= {var: Value(var.aval, constant=c) for var, c in zip(jaxpr.constvars, consts, strict=True)}

        def read(atom: Any) -> Value:
            return Value(atom.aval, constant=atom.val) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            node = Node(equation, [read(atom) for atom in equation.invars])
            if equation.primitive.name in inlined:
                (body,) = jaxprs_in_params(equation.params)
                closed = (param.consts for param in equation.params.values() if hasattr(param, "consts"))
                node.results = convert(body, next(closed, ()), node.operands)
            else:
                node.results = [Value(var.aval, node) for var in equation.outvars]
                effects.extend([node] if equation.effects else [])
            values.update(zip(equation.outvars, node.results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*types)
    arguments = [Value(aval) for aval in closed.in_avals]
    results = convert(closed.jaxpr, closed.consts, arguments)
    unflatten, structure = jax.tree.unflatten, jax.tree.structure
    return unflatten(structure(types), arguments), unflatten(structure(shapes), results), effects


def result_types(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """As `jax.eval_shape`, but the types keep their mesh, so they can be traced with inside a `shard_map`."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    return jax.tree.unflatten(jax.tree.structure(shapes), closed.out_avals)


def dependencies(wanted: Iterable[Value], known: Container[Value]) -> tuple[list[Node], set[Value]]:
    """The nodes that compute `wanted` from `known`, in order, and every value that is read on the way."""
    nodes, read, pending = set(), set(), list(wanted)
    while pending:
        if (value := pending.pop()) not in read:
            read.add(value)
            if value not in known and value.node is not None:
                nodes.add(value.node)
                pending += value.node.operands
    return sorted(nodes, key=lambda node: node.order), read


def bind(equation: JaxprEqn, *operands: Any) -> Any:
    """Applies an equation's primitive, as JAX would."""
    with equation.ctx.manager:
        return equation.primitive.bind(*operands, **equation.primitive.get_bind_params(equation.params))


class Walker:
    """Evaluates values on demand, each at most once.

    Args:
        apply: `(equation, *operands)` gives the result, or a list if the primitive has `multiple_results`.
        constant: Gives the operand that stands for a constant value.
    """

    def __init__(
        self,
        apply: Callable[..., Any] = bind,
        constant: Callable[[Value], Any] = lambda value: value.constant,
    ) -> None:
        self._apply, self._constant = apply, constant
        self._known: dict[Value, Any] = {}

    def give(self, values: PyTree[Value], operands: PyTree) -> "Walker":
        """Sets each of `values` to the operand at its place in the tree."""
        jax.tree.map(self._known.__setitem__, values, operands)
        return self

    def __call__(self, values: PyTree[Value]) -> PyTree:
        """The operand for each of `values`."""
        for node in dependencies(jax.tree.leaves(values), self._known)[0]:
            self.run(node)
        return jax.tree.map(self._read, values)

    def run(self, node: Node) -> None:
        """Evaluates a node, unless that has been done."""
        if node.results and all(result in self._known for result in node.results):
            return
        if any(operand.node and operand not in self._known for operand in node.operands):
            self(node.operands)
        results = self._apply(node.equation, *map(self._read, node.operands))
        many = node.equation.primitive.multiple_results
        for value, result in zip(node.results, results if many else [results], strict=True):
            self._known.setdefault(value, result)

    def _read(self, value: Value) -> Any:
        return self._known[value] if value.constant is None else self._constant(value)
