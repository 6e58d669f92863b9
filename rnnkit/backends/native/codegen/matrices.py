"""How the matmul's three matrices lie in memory, and how a vector of one is read.

A 16-bit matrix is read where it is, or packed into 32-bit words. Those are floats, in which the product of
two 16-bit numbers is exact. Some processors multiply and add two bfloat16 terms in one instruction. For
those, each word is a pair: one term, and the term that comes half a row later. The same code then runs on
half as many terms.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from rnnkit.backends.native.codegen.builder import FLOAT, INT32, Code, Int, Integer, Target

DEPTH = 256
"""The terms of a block."""

FIELDS = 14
"""The length of `Product.flat()`."""


class Left(NamedTuple):
    """Strides are in bytes. With the two swapped, this is the transposed matrix."""

    address: Any
    row: Any
    term: Any = 4


class Right(NamedTuple):
    """A matrix in panels of `panel_width` columns, which may be where it is stored or a packed copy."""

    address: Any
    term: Any
    panel: Any
    size: Any = 4
    """The bytes of an element."""
    second: Any = 0
    """From the first term of a pair to the second, in a 16-bit matrix."""


class Result(NamedTuple):
    address: Any
    row: Any
    add: Any = 0
    """Whether the product is added to what is there."""


class Product(NamedTuple):
    rows: Any
    columns: Any
    terms: Any
    left: Left
    right: Right
    out: Result

    @staticmethod
    def of(fields: Sequence[Any]) -> "Product":
        rows, columns, terms = fields[:3]
        return Product(rows, columns, terms, Left(*fields[3:6]), Right(*fields[6:11]), Result(*fields[11:]))

    def flat(self) -> tuple[Integer, ...]:
        return *self[:3], *self.left, *self.right, *self.out

    def some_rows(self, first: Int, stop: Int) -> "Product":
        left, out = moved(self.left, first * self.left.row), moved(self.out, first * self.out.row)
        return self._replace(rows=stop - first, left=left, out=out)

    def panels(self, code: Code, first: Int, stop: Int) -> "Product":
        width = panel_width(code.target)
        right, out = moved(self.right, first * self.right.panel), moved(self.out, first * (4 * width))
        columns = code.minimum(stop * width, self.columns) - first * width
        return self._replace(columns=columns, right=right, out=out)

    def block(self, code: Code, first: Int) -> "Product":
        """The block of terms from `first` on. All but the first block add to the result."""
        left, right = moved(self.left, first * self.left.term), moved(self.right, first * self.right.term)
        out = self.out._replace(add=first | self.out.add)
        return self._replace(terms=code.minimum(self.terms - first, DEPTH), left=left, right=right, out=out)


def moved(matrix: Any, offset: Int) -> Any:
    return matrix._replace(address=offset + matrix.address)


def can_pair(target: Target) -> bool:
    return target.lanes == 16 and "+avx512bf16" in target.features.split(",")


def panel_width(target: Target) -> int:
    """The columns of a tile, whose sums fill three quarters of the registers."""
    return target.lanes * target.registers // 8


def in_place(code: Code, address: Integer, row: Integer, transposed: bool = False, size: int = 4) -> Right:
    """A matrix whose stored rows are this many bytes apart, or its transpose."""
    width = panel_width(code.target)
    return Right(address, size, row * width, size) if transposed else Right(address, row, size * width, size)


def packed(code: Code, address: Int, terms: Integer) -> Right:
    """A copy by `pack`, in which each panel is contiguous."""
    return Right(address, 4 * panel_width(code.target), terms * 4 * panel_width(code.target))


def packed_size(target: Target, terms: Any, columns: Any) -> Any:
    """The floats in such a copy."""
    return terms * ((columns + panel_width(target) - 1) // panel_width(target) * panel_width(target))


def load(code: Code, address: Int, mask: ir.Value | None, narrow: str = "", second: Integer = 0) -> ir.Value:
    """One vector of words. `narrow` is as in `Target`."""
    floats, words = (ir.VectorType(kind, code.target.lanes) for kind in (FLOAT, INT32))
    if not narrow:
        return code.load(address, floats, mask)

    def halves(address: Int) -> ir.Value:
        return code.load(address, ir.VectorType(ir.IntType(16), floats.count), mask)

    if narrow == "float16":
        return code.emit.fpext(
            code.emit.bitcast(halves(address), ir.VectorType(ir.HalfType(), floats.count)), floats
        )
    high = code.emit.zext(halves(address + second if narrow == "pairs" else address), words)
    bits = code.emit.shl(high, words(INT32(16)))
    if narrow == "pairs":
        bits = code.emit.or_(bits, code.emit.zext(halves(address), words))
    return code.emit.bitcast(bits, floats)
