"""Turns the expressions between two matmuls, a stage, into vector loops over one row."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from llvmlite import ir

from rnnkit.backends.native.codegen import narrow
from rnnkit.backends.native.codegen.builder import BYTE, FLOAT, PLAIN, Code, Format, Int, Variable
from rnnkit.backends.native.codegen.elementwise import RULES, Vector
from rnnkit.backends.native.codegen.expressions import Expression, Pieces, Place

# A reduction keeps this many partial results on every processor, so that its order is always the same.
_REDUCTION_LANES = 16
_NEUTRAL = {"add": 0.0, "max": -math.inf, "min": math.inf}
_WORTH_STORING = 3  # A cheaper expression is computed again where a later loop needs it.


class Memory:
    """Hands out places in the areas that a kernel lays out itself, and remembers what is stored at them."""

    def __init__(self, formats: dict[Any, Format]) -> None:
        self._formats = formats
        self._sizes: collections.Counter[Hashable] = collections.Counter()
        self.owners: dict[tuple[Expression, int], _Loop] = {}
        """The loop that first computes an expression of a length. A reduction is filed under length 0."""
        self.fixed: dict[tuple[Expression, int], Place] = {}
        """The expressions of the weights alone, which are computed once for all steps."""

    def allocate(self, area: Hashable, length: int) -> Place:
        place = Place(area, self._sizes[area])
        self._sizes[area] += length + -length % 16
        return place

    def format(self, area: Hashable) -> Format:
        return self._formats.get(area, PLAIN)

    def size(self, area: Hashable) -> int:
        return self._sizes[area]

    def pitch(self, area: Hashable) -> int:
        """Bytes from one row's area to the next. An odd number of cache lines spreads rows over the cache."""
        return 4 * (self._sizes[area] | 16)


@dataclasses.dataclass(eq=False)
class _Loop:
    length: int
    area: Hashable
    stores: list[tuple[Expression, Place]] = dataclasses.field(default_factory=list)
    reductions: list[tuple[Expression, Place]] = dataclasses.field(default_factory=list)
    kept: dict[Expression, Place] = dataclasses.field(default_factory=dict)
    """What it stores for later loops."""
    reloads: dict[Expression, Place] = dataclasses.field(default_factory=dict)
    """What it reads from earlier loops."""


class Stage:
    """Writes arrays of one row. Stages must be made in the order in which they run, and all before `emit`.

    Args:
        area: Where it keeps what later loops and stages read.
    """

    def __init__(self, memory: Memory, area: Hashable, writes: list[tuple[Pieces, Place]]) -> None:
        self._memory, self._area = memory, area
        self._loops: dict[tuple[int, int], _Loop] = {}
        self._level = functools.cache(self._find_level)
        for pieces, place in writes:
            for length, expression in pieces:
                self._loop(self._level(expression), length).stores.append((expression, place))
                place = place.after(length)
        self._loops = dict(sorted(self._loops.items()))
        self.cost = 0
        """Roughly the instructions for one row, were they scalar."""
        for loop in self._loops.values():
            for expression, _ in loop.stores:
                self._claim(expression, loop)
            for reduction, _ in loop.reductions:
                self._claim(reduction.operands[0], loop)
            self.cost += loop.length * sum(1 + expression.cost for expression, _ in loop.stores)

    @classmethod
    def of_fixed(cls, memory: Memory) -> "Stage":
        """The stage that has to run before all others, and is made after them."""
        return cls(memory, "fixed", [([(length, x)], place) for (x, length), place in memory.fixed.items()])

    def independent_units(self, parts: Iterable[int]) -> int:
        """The length of the stage's one loop, if each unit reads only its own state, and otherwise 0.

        `parts` are the offsets of the parts of the state.
        """
        if len(self._loops) != 1:
            return 0
        (loop,), starts = self._loops.values(), list(parts)
        for x in _parts_of([expression for expression, _ in loop.stores], lambda x: x not in loop.reloads):
            if isinstance(x.detail, Place) and x.detail.area in ("previous", "d_next"):
                offset = x.detail.offset - max(start for start in starts if start <= x.detail.offset)
                if x.is_uniform or offset % loop.length:
                    return 0
        return loop.length

    def _loop(self, level: int, length: int) -> _Loop:
        return self._loops.setdefault((level, length), _Loop(length, self._area))

    def _find_level(self, expression: Expression) -> int:
        """How many reductions of this stage must finish, one after the other, before the expression."""
        if (expression, 0) in self._memory.owners:
            return 0
        level = max(map(self._level, expression.operands), default=0)
        if expression.operation != "reduce":
            return level
        loop = self._memory.owners[expression, 0] = self._loop(level, expression.detail[1])
        loop.kept[expression] = self._memory.allocate(self._area, 1)
        loop.reductions.append((expression, loop.kept[expression]))
        return level + 1

    def _claim(self, expression: Expression, loop: _Loop) -> None:
        """Has `loop` compute an expression, or read it from the earlier loop that does."""
        if expression.is_uniform or self._memory.owners.get(key := (expression, loop.length)) is loop:
            return
        is_cheap = expression.is_bool or expression.cost < _WORTH_STORING
        if expression.is_fixed and not is_cheap and self._area != "fixed":
            if key not in self._memory.fixed:
                self._memory.fixed[key] = self._memory.allocate("fixed", loop.length)
            loop.reloads[expression] = self._memory.fixed[key]
            return
        owner = self._memory.owners.setdefault(key, loop)
        if owner is loop or is_cheap:
            for operand in expression.operands:
                self._claim(operand, loop)
            return
        if expression not in owner.kept:
            stored = (at for x, at in owner.stores if x is expression and at.area == owner.area)
            if (place := next(stored, None)) is None:
                place = self._memory.allocate(owner.area, loop.length)
                owner.stores.append((expression, place))
            owner.kept[expression] = place
        loop.reloads[expression] = owner.kept[expression]

    def emit(self, code: Code, area: Callable[[Hashable], Int], units: tuple[Int, Int] | None = None) -> None:
        """Writes the code for one row, or for a range of its `independent_units`.

        `area` gives the address of each of the row's areas.
        """
        area = functools.cache(area)
        for loop in self._loops.values():
            _LoopWriter(code, self._memory, loop, area).write(units)


def _parts_of(roots: list[Expression], descends: Callable[[Expression], bool]) -> list[Expression]:
    """The roots and their operands, as deep as `descends` allows."""
    seen, pending = {}, list(roots)
    while pending:
        if (expression := pending.pop()) not in seen:
            seen[expression] = True
            pending += expression.operands if descends(expression) else ()
    return list(seen)


class _LoopWriter:
    def __init__(self, code: Code, memory: Memory, loop: _Loop, area: Callable[[Hashable], Int]) -> None:
        self._code, self._memory, self._loop, self._area = code, memory, loop, area
        self._lanes = _REDUCTION_LANES if loop.reductions else code.target.lanes
        self._zero = Vector(code, ir.VectorType(FLOAT, self._lanes)(None))

    def write(self, units: tuple[Int, Int] | None) -> None:
        code, loop = self._code, self._loop
        rules = [reduction.detail[0] for reduction, _ in loop.reductions]
        totals = [Variable(code, self._zero.like(_NEUTRAL[rule]).value) for rule in rules]
        roots = [expression for expression, _ in loop.stores] + [x.operands[0] for x, _ in loop.reductions]
        places = [*(place for _, place in loop.stores), *loop.reloads.values()]
        for area in sorted({place.area for place in places}.union(*(x.areas for x in roots)), key=str):
            self._area(area)  # Each address is computed once, before the loop.
        uniforms: dict[Expression, Vector] = {}
        for expression in _parts_of(roots, lambda x: not x.is_uniform and x not in loop.reloads):
            if expression.is_uniform:
                self._evaluate(expression, uniforms, None, None)

        def body(first: Int, mask: ir.Value | None) -> None:
            known = dict(uniforms)
            values = [self._evaluate(expression, known, first, mask) for expression in roots]
            for (_, place), value in zip(loop.stores, values, strict=False):
                format = self._memory.format(place.area)
                narrow.store(
                    code, self._address(place, format.size) + format.size * first, format, value, mask
                )
            for rule, total, value in zip(rules, totals, values[len(loop.stores) :], strict=True):
                before = Vector(code, total.value)
                after = RULES[rule](before, value)
                total.value = (after if mask is None else before.replace(Vector(code, mask), after)).value

        code.each_vector(loop.length, self._lanes, body, units)
        for rule, total, (_, place) in zip(rules, totals, loop.reductions, strict=True):
            code.store(self._address(place), code.fold(total.value, functools.partial(self._combine, rule)))

    def _combine(self, rule: str, *values: ir.Value) -> ir.Value:
        return RULES[rule](*(Vector(self._code, value) for value in values)).value

    def _evaluate(
        self, expression: Expression, known: dict[Expression, Vector], first: Any, mask: Any
    ) -> Vector:
        if expression not in known:
            operation, place = expression.operation, self._loop.reloads.get(expression, expression.detail)
            if operation == "reduce":
                place = self._memory.owners[expression, 0].kept[expression]
            if isinstance(place, Place):
                value = self._load(place, expression, first, mask)
            elif operation == "number":
                value = self._zero.like(float.fromhex(expression.detail))
                value = value.differs(0) if expression.is_bool else value
            else:
                operands = [self._evaluate(x, known, first, mask) for x in expression.operands]
                value = RULES[operation](*operands)
            known[expression] = value
        return known[expression]

    def _load(self, place: Place, expression: Expression, first: Int, mask: ir.Value | None) -> Vector:
        code, format = self._code, self._memory.format(place.area)
        size = 1 if expression.is_bool else format.size
        lanes, mask = (1, None) if expression.is_uniform else (self._lanes, mask)
        address = self._address(place, size) + size * (0 if expression.is_uniform else first)
        if expression.is_bool:
            flags = code.load(address, ir.VectorType(BYTE, lanes), mask)
            value = code.emit.icmp_unsigned("!=", flags, flags.type(None))
        else:
            value = narrow.load(code, address, format, lanes, mask)
        return Vector(code, code.shuffle(value, value, [0] * self._lanes) if expression.is_uniform else value)

    def _address(self, place: Place, size: int = 4) -> Int:
        return self._area(place.area) + size * place.offset
