"""Writes LLVM IR with Python's operators and `with` blocks. Addresses and sizes are 64-bit integers."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

BYTE, INT32, WORD, FLOAT = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
POINTER, VOID = ir.PointerType(), ir.VoidType()


class Format(NamedTuple):
    """How the numbers of an array are stored, and what `narrow.load` makes of them."""

    dtype: str = "float32"
    """They are rounded to this type."""
    size: int = 4
    """In bytes."""
    pairs: bool = False

    def __str__(self) -> str:
        return f"{self.dtype}_{self.size}{'_pairs' * self.pairs}"


PLAIN = Format()


class Target(NamedTuple):
    """The processor that code is compiled for."""

    cpu: str
    features: str
    is_x86: bool
    lanes: int
    """The floats in one vector register."""
    registers: int
    weights: Format = PLAIN
    """The library has a matmul for these, and one for plain floats."""


def _operator(instruction: str, reflected: bool = False) -> Callable[["Int", "Integer"], "Int"]:
    def apply(self: "Int", other: "Integer") -> "Int":
        operands = self.code.raw(self), self.code.raw(other)
        return Int(self.code, getattr(self.code.emit, instruction)(*operands[:: -1 if reflected else 1]))

    return apply


def _comparison(relation: str) -> Callable[["Int", Any], Any]:
    def apply(self: "Int", other: "Integer") -> "Int":
        holds = self.code.emit.icmp_signed(relation, self.code.raw(self), self.code.raw(other))
        return Int(self.code, self.code.emit.zext(holds, WORD))

    return apply


class Int:
    """An integer of the generated code. Comparisons give 0 or 1."""

    def __init__(self, code: "Code", value: ir.Value) -> None:
        self.code, self.value, self.scope = code, value, code.scope

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("udiv"), _operator("udiv", reflected=True)
    __mod__ = _operator("urem")
    __and__, __or__ = _operator("and_"), _operator("or_")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("this value is known only when the kernel runs; use Code.when")


Integer = Int | int


class Variable:
    """A value that a function's code can change."""

    def __init__(self, code: "Code", initial: Any) -> None:
        self._code, self._slot = code, code.scope.entry.alloca(code.raw(initial).type)
        self.value = initial

    @property
    def value(self) -> Any:
        value = self._code.emit.load(self._slot)
        return Int(self._code, value) if value.type == WORD else value

    @value.setter
    def value(self, value: Any) -> None:
        self._code.emit.store(self._code.raw(value), self._slot)


@dataclasses.dataclass(eq=False)
class _Scope:
    """A function under construction."""

    entry: ir.IRBuilder
    body: ir.IRBuilder
    captured: dict[int, tuple[Int, ir.Value]] = dataclasses.field(default_factory=dict)
    """The integers of enclosing functions that this one reads, from the array that its first argument is."""


class Code:
    """One module under construction. Its functions take integers and return one."""

    def __init__(self, target: Target) -> None:
        self.target, self.module = target, ir.Module()
        self._scopes: list[_Scope] = []

    @property
    def scope(self) -> _Scope:
        return self._scopes[-1]

    @property
    def emit(self) -> ir.IRBuilder:
        return self.scope.body

    @contextlib.contextmanager
    def function(self, name: str, arguments: int, *, private: bool = False) -> Iterator[list[Int]]:
        function = self._declare(name, WORD, [WORD] * arguments)
        function.linkage = "internal" if private else ""
        function.attributes.add("nounwind")
        scope = _Scope(*(ir.IRBuilder(function.append_basic_block()) for _ in range(2)))
        scope.entry.position_before(scope.entry.branch(scope.body.block))
        self._scopes.append(scope)
        yield [Int(self, argument) for argument in function.args]
        self.leave()
        self._scopes.pop()

    def closure(self, body: Callable[..., None], arguments: int) -> tuple[Int, Int]:
        """Makes `body` a function. Gives its address, and the value for an extra, first argument.

        `body` may read the integers of the function that it is written in, but not its variables.
        """
        name = self.module.get_unique_name("closure")
        with self.function(name, 1 + arguments, private=True) as (_, *others):
            body(*others)
            captured = [integer for integer, _ in self.scope.captured.values()]
        return self.address_of(name), self.words(captured)

    def leave(self, result: Integer = 0) -> None:
        """Returns from the function."""
        self.emit.ret(self.raw(result))

    def raw(self, value: Any) -> ir.Value:
        """The IR of a value. An integer of an enclosing function is captured at its first use."""
        if not isinstance(value, Int):
            return WORD(int(value)) if isinstance(value, int) else value
        if value.scope is self.scope:
            return value.value
        entry, captured = self.scope.entry, self.scope.captured
        if id(value) not in captured:
            address = entry.add(entry.function.args[0], WORD(8 * len(captured)))
            captured[id(value)] = value, entry.load(entry.inttoptr(address, POINTER), typ=WORD)
        return captured[id(value)][1]

    def call(self, function: str | Int, *arguments: Integer) -> Int:
        """Calls a function by name, or at an address."""
        if isinstance(function, str):
            return Int(self, self.intrinsic(function, WORD, *arguments))
        kind = ir.FunctionType(WORD, [WORD] * len(arguments))
        callee = self.emit.inttoptr(self.raw(function), kind.as_pointer())
        return Int(self, self.emit.call(callee, [*map(self.raw, arguments)]))

    def intrinsic(self, name: str, result: ir.Type, *arguments: Any) -> ir.Value:
        """Calls a function of any type."""
        values = [*map(self.raw, arguments)]
        return self.emit.call(self._declare(name, result, [value.type for value in values]), values)

    def address_of(self, name: str) -> Int:
        return Int(self, self.emit.ptrtoint(self.module.globals[name], WORD))

    def table(self, element: ir.Type, entries: Sequence[Any]) -> Int:
        """The address of a constant array."""
        constant, name = ir.ArrayType(element, len(entries))(entries), self.module.get_unique_name("table")
        table = ir.GlobalVariable(self.module, constant.type, name)
        table.initializer, table.global_constant, table.linkage = constant, True, "private"
        return self.address_of(name)

    def _declare(self, name: str, result: ir.Type, arguments: Sequence[ir.Type]) -> ir.Function:
        declared = self.module.globals.get(name)
        return declared or ir.Function(self.module, ir.FunctionType(result, arguments), name)

    def when(self, condition: Int) -> Any:
        """A `with` block that runs unless `condition` is 0."""
        return self.emit.if_then(self._holds(condition))

    def either(self, condition: Int) -> Any:
        """A `with` block that gives two more: one for a condition that holds, and one for 0."""
        return self.emit.if_else(self._holds(condition))

    @contextlib.contextmanager
    def repeat(self, condition: Callable[[], Int]) -> Iterator[None]:
        """A while loop."""
        test, body, end = (self.emit.append_basic_block() for _ in range(3))
        self.emit.branch(test)
        self.emit.position_at_end(test)
        self.emit.cbranch(self._holds(condition()), body, end)
        self.emit.position_at_end(body)
        yield
        self.emit.branch(test)
        self.emit.position_at_end(end)

    @contextlib.contextmanager
    def loop(self, start: Integer, stop: Integer, step: Integer = 1) -> Iterator[Int]:
        index = Variable(self, start)
        with self.repeat(lambda: index.value < stop):
            yield index.value
            index.value += step

    def select(self, condition: Int, if_true: Integer, if_false: Integer) -> Int:
        return Int(self, self.emit.select(self._holds(condition), self.raw(if_true), self.raw(if_false)))

    def minimum(self, first: Int, second: Integer) -> Int:
        return self.select(first < second, first, second)

    def _holds(self, condition: Int) -> ir.Value:
        return self.emit.icmp_signed("!=", self.raw(condition), WORD(0))

    def pointer(self, address: Integer) -> ir.Value:
        return self.emit.inttoptr(self.raw(address), POINTER)

    def stack(self, size: int) -> Int:
        """The address of this many bytes, which last until the function returns."""
        slot = self.scope.entry.alloca(ir.ArrayType(BYTE, size))
        slot.align = 64 if size > 1024 else 8
        return Int(self, self.emit.ptrtoint(slot, WORD))

    def words(self, values: Sequence[Integer]) -> Int:
        """The address of an array of these values, on the stack."""
        address = self.stack(8 * len(values))
        for index, value in enumerate(values):
            self.store(address + 8 * index, value)
        return address

    def word(self, address: Int, kind: ir.Type = WORD) -> Int:
        """Loads an unsigned integer."""
        return Int(self, self.emit.zext(self.load(address, kind), WORD))

    def load(self, address: Int, kind: ir.Type, mask: ir.Value | None = None) -> ir.Value:
        """With a mask, only those lanes of a vector are read, and the others are 0."""
        if mask is None:
            return self.emit.load(self.pointer(address), typ=kind, align=1)
        name = f"llvm.masked.load.{suffix(kind)}.p0"
        return self.intrinsic(name, kind, self.pointer(address), INT32(1), mask, kind(None))

    def store(self, address: Int, value: Any, mask: ir.Value | None = None) -> None:
        if mask is not None and mask == self.first_lanes(1, mask.type.count):
            # LLVM makes this a plain store too, but of 32 bits if the vector has just been truncated to 16.
            value, mask = self.emit.extract_element(value, INT32(0)), None
        if mask is None:
            self.emit.store(self.raw(value), self.pointer(address), align=1)
        else:
            name = f"llvm.masked.store.{suffix(value.type)}.p0"
            self.intrinsic(name, VOID, value, self.pointer(address), INT32(1), mask)

    def copy(self, to: Int, source: Int, size: Integer) -> None:
        pointers = self.pointer(to), self.pointer(source)
        self.intrinsic("llvm.memcpy.p0.p0.i64", VOID, *pointers, size, ir.IntType(1)(0))

    def clear(self, to: Int, size: Integer) -> None:
        self.intrinsic("llvm.memset.p0.i64", VOID, self.pointer(to), BYTE(0), size, ir.IntType(1)(0))

    def prefetch(self, address: Int) -> None:
        self.intrinsic("llvm.prefetch.p0", VOID, self.pointer(address), INT32(0), INT32(2), INT32(1))

    def shuffle(self, first: ir.Value, second: ir.Value, lanes: Sequence[int]) -> ir.Value:
        return self.emit.shuffle_vector(first, second, ir.VectorType(INT32, len(lanes))([*lanes]))

    def fold(self, vector: ir.Value, combine: Callable[[ir.Value, ir.Value], ir.Value]) -> ir.Value:
        """Combines the two halves of a vector until one number is left."""
        while (half := vector.type.count // 2) > 0:
            vector = combine(*(self.shuffle(vector, vector, range(at, at + half)) for at in (0, half)))
        return self.emit.extract_element(vector, INT32(0))

    def splat(self, scalar: ir.Value, lanes: int) -> ir.Value:
        single = self.emit.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, INT32(0))
        return self.emit.shuffle_vector(single, single, ir.VectorType(INT32, lanes)(None))

    def first_lanes(self, count: Integer, lanes: int) -> ir.Value:
        """The mask of the first `count` lanes of a vector."""
        if isinstance(count, int):
            return ir.VectorType(ir.IntType(1), lanes)([int(lane < count) for lane in range(lanes)])
        limit = self.splat(self.emit.trunc(self.raw(count), INT32), lanes)
        return self.emit.icmp_signed("<", ir.VectorType(INT32, lanes)([*range(lanes)]), limit)

    def each_vector(
        self,
        length: Integer,
        lanes: int,
        body: Callable[[Int, Any], None],
        span: tuple[Int, Int] | None = None,
    ) -> None:
        """Calls `body(first element, mask)` for whole vectors with no mask, and then for any rest.

        With `span`, only those from its start to its end. Each is a multiple of `lanes`, or the length.
        """
        rest, known = length % lanes, isinstance(length, int)
        if not known or length >= lanes:
            start, stop = (span[0], self.minimum(span[1], length - rest)) if span else (0, length - rest)
            with self.loop(start, stop, lanes) as first:
                body(first, None)
        if not known or rest:
            wanted = span[1] == length if span else rest
            with contextlib.nullcontext() if isinstance(wanted, int) else self.when(wanted):
                body(Int(self, self.raw(length - rest)), self.first_lanes(rest, lanes))

    def add_floats(self, to: Int, first: Int, second: Int, length: Integer) -> None:
        """Writes the sum of two arrays."""
        vector = ir.VectorType(FLOAT, self.target.lanes)

        def add(index: Int, mask: ir.Value | None) -> None:
            terms = (self.load(array + 4 * index, vector, mask) for array in (first, second))
            self.store(to + 4 * index, self.emit.fadd(*terms), mask)

        self.each_vector(length, vector.count, add)


class _BFloat16(ir.Type):
    """llvmlite has no class for this type."""

    def _to_string(self) -> str:
        return "bfloat"


BFLOAT16 = _BFloat16()


def suffix(vector: ir.VectorType) -> str:
    """How the name of an intrinsic spells a vector type."""
    return f"v{vector.count}{vector.element.intrinsic_name}"
