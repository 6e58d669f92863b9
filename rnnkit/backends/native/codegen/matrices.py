"""How the matmul's three matrices lie in memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rnnkit.backends.native.codegen.builder import Code, Int, Integer, Target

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
    is_packed: Any = 0
    second: Any = 0
    """From the first term of a pair to the second, where the matrix is stored."""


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


def panel_width(target: Target) -> int:
    """The columns of a tile, whose sums fill three quarters of the registers."""
    return target.lanes * target.registers // 8


def in_place(code: Code, address: Integer, row: Integer, transposed: bool = False, size: int = 4) -> Right:
    """A matrix whose stored rows are this many bytes apart, or its transpose."""
    width = panel_width(code.target)
    return Right(address, size, row * width) if transposed else Right(address, row, size * width)


def packed(code: Code, address: Int, terms: Integer) -> Right:
    """A copy by `pack`, in which each panel is contiguous."""
    return Right(address, 4 * panel_width(code.target), terms * 4 * panel_width(code.target), 1)


def packed_size(target: Target, terms: Any, columns: Any) -> Any:
    """The floats in such a copy."""
    return terms * ((columns + panel_width(target) - 1) // panel_width(target) * panel_width(target))
