"""Rewrites the values of a step program as elementwise expressions over stretches of memory.

An array is flattened into pieces. Slices, joins, reshapes and broadcasts only rearrange the pieces, so they
cost nothing when the kernel runs.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from rnnkit.backends.autodiff.graph import Value
from rnnkit.backends.native.codegen.elementwise import COSTS, RULES
from rnnkit.backends.native.host import Unsupported

_MOST_PIECES = 256
_DEEPEST = 200  # Expressions are walked recursively, so Python's stack bounds their depth.
_OTHER_ROW = "other row"
CONSTANTS = "constants"
_WEIGHTS = CONSTANTS, "bias", "vectors"


class Place(NamedTuple):
    """A position in one of the areas of memory that belong to a row."""

    area: Hashable
    offset: int = 0
    """In elements."""

    def after(self, elements: int) -> "Place":
        return Place(self.area, self.offset + elements)


@dataclasses.dataclass(frozen=True, eq=False)
class Expression:
    """A run of elements, of any length. Equal expressions are the same object."""

    operation: str
    """One of `elementwise.RULES`; or "load", "element", "number" or "reduce", which have a `detail`."""
    operands: tuple["Expression", ...]
    detail: Any
    """A `Place`, a number, or the rule and the length of a reduction."""
    is_bool: bool
    is_uniform: bool
    """Whether all its elements are equal."""
    is_fixed: bool
    """Whether it is an elementwise function of the weights alone."""
    cost: int
    """Roughly the instructions for one element. An operand counts once for each path to it."""
    depth: int
    areas: frozenset[Hashable]
    """Those that it reads."""


Pieces = list[tuple[int, Expression]]
"""The length and the expression of each piece of a flattened array."""


def _slice(array: np.ndarray, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    return array[tuple(map(slice, start_indices, limit_indices, strides or [1] * array.ndim))]


def _broadcast_in_dim(array: np.ndarray, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    new_axes = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(array, new_axes), shape)


def _pad(array: np.ndarray, filler: np.ndarray, padding_config: Any) -> np.ndarray:
    for axis, (low, high, interior) in enumerate(padding_config):
        places = low + np.arange(array.shape[axis]) * (interior + 1)
        size = places[-1] + 1 + high
        padded = np.full((size, *np.delete(array.shape, axis)), filler)
        inside = (places >= 0) & (places < size)
        padded[places[inside]] = np.moveaxis(array, axis, 0)[inside]
        array = np.moveaxis(padded, 0, axis)
    return array


# Primitives that only move elements, as NumPy functions. They are applied to the elements' indices.
MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": lambda *arrays, dimension: np.concatenate(arrays, dimension),
    "pad": _pad,
    "reshape": lambda array, dimensions, **_: array if dimensions is None else array.transpose(dimensions),
    "rev": lambda array, dimensions: np.flip(array, dimensions),
    "slice": _slice,
    "split": lambda array, sizes, axis: np.split(array, np.cumsum(sizes)[:-1], axis),
    "stack": lambda *arrays, axis: np.stack(arrays, axis),
    "tile": lambda array, reps: np.tile(array, reps),
    "transpose": lambda array, permutation: array.transpose(permutation),
    "unstack": lambda array, axis: list(np.moveaxis(array, axis, 0)),
}
IDENTITIES = "copy", "name", "optimization_barrier", "pvary", "reshard", "squeeze", "stop_gradient"
_REDUCTIONS = {"reduce_sum": "add", "reduce_max": "max", "reduce_min": "min"}
_ON_BOOLEANS = "and", "or", "xor", "not", "select_n"


class Expressions:
    """Makes the expressions of one kernel. `apply` and `constant` are the rules for a `graph.Walker`.

    The program is traced for two rows, and the kernel computes the first. So a cell whose rows affect each
    other is found out, and refused.
    """

    def __init__(self) -> None:
        self._known: dict[Any, Expression] = {}
        self.constants: list[float] = []

    def stored(self, place: Place, length: int, *, is_bool: bool = False) -> Pieces:
        """An array of two rows, the first of which is at `place`."""
        return [(length, self._make("load", (), at, is_bool)) for at in (place, Place(_OTHER_ROW))]

    def first_row(self, pieces: Pieces) -> Pieces:
        size = sum(length for length, _ in pieces)
        row = self._gather(pieces, np.arange(size // 2))
        if size % 2 or any(_OTHER_ROW in expression.areas for _, expression in row):
            raise Unsupported("the cell mixes the rows of the batch, or hands ops an array in another layout")
        return row

    def map(self, rule: str, *arrays: Pieces, is_bool: bool = False) -> Pieces:
        """Applies an elementwise rule to arrays of one size."""
        ends = sorted({end for pieces in arrays for end in itertools.accumulate(n for n, _ in pieces)})
        aligned = [self._cut(pieces, ends) for pieces in arrays]
        return [
            (parts[0][0], self._make(rule, tuple(part for _, part in parts), None, is_bool))
            for parts in zip(*aligned, strict=True)
        ]

    def paired(self, pieces: Pieces) -> Pieces:
        """Pairs each element with the one half a row later. If two pairs share one, the first gets a zero."""
        size = sum(length for length, _ in pieces)
        halves = [np.arange((size + 1) // 2) + start for start in (0, size // 2)]
        halves[1][: size % 2] = size
        return self.map("pair", *(self._gather(pieces + self._number(0.0, 1), half) for half in halves))

    def constant(self, value: Value) -> Pieces:
        return self.numbers(value.constant, is_bool=value.type.dtype == bool)

    def numbers(self, array: Any, *, is_bool: bool = False) -> Pieces:
        floats = np.asarray(array).ravel().astype(np.float32)
        if len(set(floats.view(np.int32))) == 1:
            return [(floats.size, self._make("number", (), float(floats[0]).hex(), is_bool))]
        pieces = [(floats.size, self._make("load", (), Place(CONSTANTS, len(self.constants)), False))]
        self.constants += floats.tolist()
        return self._to_bool(pieces) if is_bool else pieces

    def apply(self, equation: JaxprEqn, *operands: Pieces) -> Any:
        name, params = equation.primitive.name, equation.params
        given: list[Any] = [atom.aval for atom in equation.invars]
        made: list[Any] = [var.aval for var in equation.outvars]
        if name in IDENTITIES:
            return list(operands) if equation.primitive.multiple_results else operands[0]
        if not all(array.size for array in given + made):
            raise Unsupported("the cell has an array of no elements")
        if name in MOVES:
            starts = itertools.accumulate((array.size for array in given), initial=0)
            indices = [
                start + np.arange(a.size).reshape(a.shape) for start, a in zip(starts, given, strict=False)
            ]
            moved, source = MOVES[name](*indices, **params), [*itertools.chain(*operands)]
            many = equation.primitive.multiple_results
            return [self._gather(source, index) for index in moved] if many else self._gather(source, moved)
        # Other types pass only as constants on their way to float32.
        computed = made if name == "convert_element_type" else given + made
        if others := {str(array.dtype) for array in computed} - {"float32", "complex64", "bool"}:
            raise Unsupported(f"the cell computes {name} in {others.pop()}, and the kernels only in float32")
        is_bool, takes_bool = made[0].dtype == bool, any(array.dtype == bool for array in given)
        if name == "convert_element_type":
            if is_bool == takes_bool:
                return operands[0]
            return self._to_bool(*operands) if is_bool else self.map("to_float", *operands)
        if name in _REDUCTIONS and not takes_bool:
            return self._reduce(_REDUCTIONS[name], operands[0], given[0].shape, params["axes"])
        if name == "dot_general":
            return self._contract(operands, given, *params["dimension_numbers"])
        if name == "integer_pow":
            return self._power(operands[0], params["y"], made[0].size)
        if name not in RULES or (takes_bool and name not in _ON_BOOLEANS) or len(operands) > 3:
            raise Unsupported(f"the kernels have no rule for the primitive {name}")
        return self.map(name, *self.broadcast(equation, operands), is_bool=is_bool)

    def broadcast(self, equation: Any, operands: Sequence[Pieces]) -> list[Pieces]:
        """The operands of an elementwise primitive, in the shape of its result."""
        shape, given = equation.outvars[0].aval.shape, (atom.aval for atom in equation.invars)
        return [
            x
            if a.shape == shape
            else self._gather(x, np.broadcast_to(np.arange(a.size).reshape(a.shape), shape))
            for x, a in zip(operands, given, strict=True)
        ]

    def _number(self, value: float, size: int) -> Pieces:
        return [(size, self._make("number", (), value.hex(), False))]

    def _to_bool(self, pieces: Pieces) -> Pieces:
        return self.map("ne", pieces, self._number(0.0, sum(length for length, _ in pieces)), is_bool=True)

    def _power(self, base: Pieces, exponent: int, size: int) -> Pieces:
        if exponent < 0:
            return self.map("div", self._number(1.0, size), self._power(base, -exponent, size))
        if exponent < 2:
            return base if exponent else self._number(1.0, size)
        halves = exponent // 2, exponent - exponent // 2
        return self.map("mul", *(self._power(base, half, size) for half in halves))

    def _reduce(self, rule: str, pieces: Pieces, shape: tuple[int, ...], axes: Sequence[int]) -> Pieces:
        terms = math.prod(shape[axis] for axis in axes)
        index = np.arange(math.prod(shape)).reshape(shape)
        index = np.moveaxis(index, axes, range(len(axes))).reshape(terms, -1)
        combine = functools.partial(functools.reduce, functools.partial(self.map, rule))
        if terms == 1 or (len(shape) - 1 not in axes and terms <= _MOST_PIECES):
            # The last axis stays, so whole runs of elements are combined.
            return combine(self._gather(pieces, row) for row in index)
        results = []
        for column in index.T:
            by_length = itertools.groupby(self._gather(pieces, column), lambda piece: piece[0])
            folded = [combine([piece] for piece in group)[0] for _, group in by_length]
            results += combine([(1, self._make("reduce", (part,), (rule, n), False))] for n, part in folded)
        return results

    def _contract(self, operands: Sequence[Pieces], types: list[Any], summed: Any, batch: Any) -> Pieces:
        indices = []
        for array, inner, outer in zip(types, summed, batch, strict=True):
            free = [axis for axis in range(array.ndim) if axis not in (*inner, *outer)]
            sizes = [math.prod(array.shape[axis] for axis in axes) for axes in (outer, free, inner)]
            indices.append(
                np.arange(array.size).reshape(array.shape).transpose(*outer, *free, *inner).reshape(sizes)
            )
        terms = np.stack(np.broadcast_arrays(indices[0][:, :, None], indices[1][:, None]))
        # The terms are summed along the last axis only if they lie next to each other on both sides.
        axis = 3 if terms.shape[-1] > 1 and (np.diff(terms[..., :2]) == 1).all() else 1
        terms = np.moveaxis(terms, -1, 1 + axis)
        return self._reduce(
            "add", self.map("mul", *map(self._gather, operands, terms)), terms.shape[1:], [axis]
        )

    def _cut(self, pieces: Pieces, ends: list[int]) -> Pieces:
        if len(pieces) == len(ends):
            return pieces
        return [self._gather(pieces, np.arange(*span))[0] for span in itertools.pairwise([0, *ends])]

    def _gather(self, pieces: Pieces, index: np.ndarray) -> Pieces:
        """The elements at these indices, in as few pieces as runs and repeats of elements allow."""
        starts, index, result = np.cumsum([0, *(length for length, _ in pieces)]), index.ravel(), []
        while index.size:
            number = np.searchsorted(starts, index[0], "right") - 1
            (length, expression), offset = pieces[number], int(index[0] - starts[number])
            repeats = index.size > 1 and index[1] == index[0]
            moved = index - index[0]
            breaks = moved if repeats else (moved - np.arange(index.size))[: length - offset]
            count = int(np.argmax(breaks != 0)) or breaks.size
            result.append((count, self._shift(expression, offset, repeats)))
            index = index[count:]
            if len(result) > _MOST_PIECES:
                raise Unsupported("the cell rearranges its units one by one")
        return result

    def _shift(self, expression: Expression, offset: int, repeat: bool) -> Expression:
        """The expression from this element on, or that one element repeated."""
        if expression.is_uniform or not (offset or repeat):
            return expression
        if expression.operation == "load":
            place = expression.detail.after(offset)
            return self._make("element" if repeat else "load", (), place, expression.is_bool)
        if (key := (expression, offset, repeat)) not in self._known:
            operands = tuple(self._shift(x, offset, repeat) for x in expression.operands)
            self._known[key] = self._make(expression.operation, operands, None, expression.is_bool)
        return self._known[key]

    def _make(self, operation: str, operands: tuple[Any, ...], detail: Any, is_bool: bool) -> Expression:
        if (key := (operation, operands, detail, is_bool)) not in self._known:
            if (depth := 1 + max((x.depth for x in operands), default=0)) > _DEEPEST:
                raise Unsupported(f"the cell or its derivative has a chain of over {_DEEPEST} operations")
            is_uniform = operation != "load" and all(x.is_uniform for x in operands)
            is_uniform |= operation == "reduce"
            own = frozenset([detail.area] if isinstance(detail, Place) else [])
            is_fixed = operation != "reduce" and all(x.is_fixed for x in operands)
            is_fixed &= all((area[0] if isinstance(area, tuple) else area) in _WEIGHTS for area in own)
            cost = COSTS.get(operation, 1) + sum(x.cost for x in operands if is_fixed or not x.is_fixed)
            cost = 0 if is_uniform or not operands else cost
            areas = own.union(*(x.areas for x in operands))
            self._known[key] = Expression(*key, is_uniform, is_fixed, cost, depth, areas)
        return self._known[key]
