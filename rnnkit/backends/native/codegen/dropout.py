"""The kernels that draw a dropout mask and apply it. Each task takes some rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from rnnkit.backends.native.codegen import threads
from rnnkit.backends.native.codegen.builder import BYTE, FLOAT, INT32, Code, Int
from rnnkit.backends.native.plan import Plan
from rnnkit.rng import bits


class Rows(NamedTuple):
    """What both kernels read after the `Plan`. Their own numbers follow it."""

    count: Any
    per_task: Any
    units: Any


def _operator(instruction: str) -> Callable[["_Words", Any], "_Words"]:
    def apply(self: "_Words", other: Any) -> "_Words":
        kind = self.value.type
        operand = other.value if isinstance(other, _Words) else kind([int(other)] * kind.count)
        return _Words(self.code, getattr(self.code.emit, instruction)(self.value, operand))

    return apply


class _Words:
    """A vector of the generated code, with the operators that `bits.threefry` uses."""

    def __init__(self, code: Code, value: ir.Value) -> None:
        self.code, self.value = code, value

    __add__, __xor__, __or__, __lshift__, __rshift__ = map(_operator, ("add", "xor", "or_", "shl", "lshr"))


def draw(code: Code, job: Int, number: Int, *, depth: int, by_example: bool) -> None:
    """`masks.draw` for a path of `depth` addresses. Its own numbers are the threshold and the path."""
    rows, start, stop, (threshold, *path) = _task(code, job, number, 1 + 2 * depth)
    *columns, out = (threads.buffer(code, job, index) for index in range(1, 5 + by_example))
    # Each operation of a hash waits for the one before, so several rows are hashed side by side.
    lanes, chains = code.target.lanes, min(code.target.lanes, code.target.registers // 4)
    wide, found = chains * lanes, [code.stack(4 * lanes) for _ in range(3)]

    def splat(word: Int | int, count: int = lanes) -> Any:
        return _Words(code, code.splat(code.emit.trunc(code.raw(word), INT32), count))

    def spread(address: Int) -> Any:
        """A few rows' words, each repeated to fill a vector."""
        words = code.load(address, ir.VectorType(INT32, chains))
        return _Words(code, code.shuffle(words, words, [lane // lanes for lane in range(wide)]))

    with code.loop(start, stop, lanes) as block:
        count, kind = code.minimum(stop - block, lanes), ir.VectorType(INT32, lanes)
        low, high, counters, *ids = (
            _Words(code, code.load(column + 4 * block, kind, code.first_lanes(count, lanes)))
            for column in columns
        )
        key: Any = low, high
        for first, second in zip(path[::2], path[1::2], strict=True):
            key = bits.threefry(key, splat(first), splat(second))
        if by_example:
            key = bits.threefry(key, splat(bits.Tag.EXAMPLE), *ids)
        for address, words in zip(found, (*key, counters), strict=True):
            code.store(address, words.value)
        with code.loop(0, count, chains) as row:
            *key, counters = (spread(address + 4 * row) for address in found)

            def write(unit: Int, mask: ir.Value | None) -> None:
                units = _Words(code, ir.VectorType(INT32, wide)([*range(lanes)] * chains)) + splat(unit, wide)
                words, _ = bits.threefry(key, counters, units)
                # A row past the end is stored in place of the last row, which then overwrites it.
                for chain in reversed(range(chains)):
                    own = code.shuffle(words.value, words.value, range(chain * lanes, (chain + 1) * lanes))
                    keep = code.emit.icmp_unsigned(">=", own, splat(threshold).value)
                    to = out + code.minimum(block + row + chain, stop - 1) * rows.units + unit
                    code.store(to, code.emit.zext(keep, ir.VectorType(BYTE, lanes)), mask)

            code.each_vector(rows.units, lanes, write)


def drop(code: Code, job: Int, number: Int) -> None:
    """`masks.drop` on rows `[outer, steps, inner]`, with a mask on rows `[outer, inner]`.

    Its own numbers are the bits of the scale, `steps` and `inner`.
    """
    rows, start, stop, (scale, steps, inner) = _task(code, job, number, 3)
    keep, xs, out = (threads.buffer(code, job, index) for index in range(1, 4))
    flags, floats = (ir.VectorType(kind, code.target.lanes) for kind in (BYTE, FLOAT))
    factor = code.splat(code.emit.bitcast(code.emit.trunc(code.raw(scale), INT32), FLOAT), floats.count)
    with code.loop(start, stop) as row:
        own, offset = keep + (row // (steps * inner) * inner + row % inner) * rows.units, 4 * row * rows.units

        def write(unit: Int, mask: ir.Value | None) -> None:
            kept = code.emit.icmp_unsigned("!=", code.load(own + unit, flags, mask), flags(None))
            scaled = code.emit.fmul(code.load(xs + offset + 4 * unit, floats, mask), factor)
            code.store(out + offset + 4 * unit, code.emit.select(kept, scaled, floats(None)), mask)

        code.each_vector(rows.units, floats.count, write)


def _task(code: Code, job: Int, number: Int, numbers: int) -> tuple[Rows, Int, Int, list[Int]]:
    """The sizes, this task's first row and the one after its last, and the kernel's own numbers."""
    address, fields = threads.buffer(code, job, 0) + 8 * len(Plan._fields), len(Rows._fields)
    words = [code.word(address + 8 * index) for index in range(fields + numbers)]
    rows = Rows(*words[:fields])
    start = number * rows.per_task
    return rows, start, code.minimum(start + rows.per_task, rows.count), words[fields:]
