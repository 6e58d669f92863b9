"""The one matrix product of all kernels, for sizes that are known only when it runs.

Each element is summed in one order, whatever the sizes, the vector width and the threads: a chain of fused
multiply-adds over each block of `_DEPTH` terms, and those blocks from first to last.

Some processors multiply and add two bfloat16 terms in one instruction. For those, the two halves of a row of
terms are joined into pairs of 32 bits, and the same code runs on half as many terms.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from rnnkit.backends.native import plan
from rnnkit.backends.native.codegen import threads
from rnnkit.backends.native.codegen.builder import (
    BFLOAT16,
    FLOAT,
    POINTER,
    Code,
    Int,
    Integer,
    Target,
    Variable,
    suffix,
)

_DEPTH = 256
_ROWS = plan.TILE_ROWS
# Rows and panels, for few rows: one panel would keep too few sums in flight. Later ones are preferred.
_WIDE_TILES = (2, 2), (1, 2), (1, 4)
_DOT_TILE = 3, 4  # Rows and columns.
_HELD = 2**16  # The floats of the right side that stay in the cache while a weight gradient is written.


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


class Result(NamedTuple):
    address: Any
    row: Any
    add: Any = 0
    """Whether the product is added to what is there."""


class _Product(NamedTuple):
    rows: Any
    columns: Any
    terms: Any
    left: Left
    right: Right
    out: Result

    @staticmethod
    def of(fields: Sequence[Any]) -> "_Product":
        rows, columns, terms = fields[:3]
        return _Product(rows, columns, terms, Left(*fields[3:6]), Right(*fields[6:9]), Result(*fields[9:]))

    def flat(self) -> tuple[Integer, ...]:
        return *self[:3], *self.left, *self.right, *self.out

    def some_rows(self, first: Int, stop: Int) -> "_Product":
        left, out = _moved(self.left, first * self.left.row), _moved(self.out, first * self.out.row)
        return self._replace(rows=stop - first, left=left, out=out)

    def panels(self, code: Code, first: Int, stop: Int) -> "_Product":
        width = panel_width(code.target)
        right, out = _moved(self.right, first * self.right.panel), _moved(self.out, first * (4 * width))
        columns = code.minimum(stop * width, self.columns) - first * width
        return self._replace(columns=columns, right=right, out=out)

    def block(self, code: Code, first: Int) -> "_Product":
        """The block of terms from `first` on. All but the first block add to the result."""
        left, right = _moved(self.left, first * self.left.term), _moved(self.right, first * self.right.term)
        out = self.out._replace(add=first | self.out.add)
        return self._replace(terms=code.minimum(self.terms - first, _DEPTH), left=left, right=right, out=out)


_FIELDS = 12  # The length of `_Product.flat()`.


def _moved(matrix: Any, offset: Int) -> Any:
    return matrix._replace(address=offset + matrix.address)


def can_pair(target: Target) -> bool:
    return target.lanes == 16 and "+avx512bf16" in target.features.split(",")


def _named(routine: str, paired: bool) -> str:
    return f"{routine}_pairs" if paired else routine


def panel_width(target: Target) -> int:
    """The columns of a tile, whose sums fill three quarters of the registers."""
    return target.lanes * target.registers // 8


def in_place(code: Code, address: Integer, row: Integer, transposed: bool = False) -> Right:
    """A matrix whose stored rows are this many bytes apart, or its transpose."""
    width = panel_width(code.target)
    return Right(address, 4, row * width) if transposed else Right(address, row, 4 * width)


def packed(code: Code, address: Int, terms: Integer) -> Right:
    """A copy by `pack`, in which each panel is contiguous."""
    return Right(address, 4 * panel_width(code.target), terms * 4 * panel_width(code.target))


def packed_size(target: Target, terms: Any, columns: Any) -> Any:
    """The floats in such a copy."""
    return terms * ((columns + panel_width(target) - 1) // panel_width(target) * panel_width(target))


def multiply(
    code: Code,
    job: Int,
    sizes: tuple[Integer, ...],
    left: Left,
    right: Right,
    out: Result,
    flip: Integer = 0,
    paired: bool = False,
) -> None:
    """`sizes` are the rows, columns and terms. With `flip`, the panels are walked from last to first.

    Flipping at every other step finds in the cache what the step before has read last.
    """
    code.call(_named("multiply", paired), job, flip, *sizes, *left, *right, *out)


def pack(code: Code, to: Int, matrix: Right, shape: tuple[Integer, ...], part: Int, parts: Int) -> None:
    """Copies one of several parts of a matrix that is in place. `shape` is its terms and columns."""
    (terms, columns), width = shape, panel_width(code.target)
    panels = (columns + width - 1) // width
    first, stop = part * panels // parts, (part + 1) * panels // parts
    columns = code.minimum(stop * width, columns) - first * width
    code.call("pack", to + first * terms * (4 * width), terms, columns, *_moved(matrix, first * matrix.panel))


def define(code: Code) -> None:
    """The library's part."""
    vectors = panel_width(code.target) // code.target.lanes
    _define_packing(code)
    for paired in (False, True)[: 1 + code.target.pairs]:
        tiles = [
            _define_tile(code, rows, count or vectors, paired, ragged=count > 0)
            for count in range(vectors + 1)
            for rows in range(1, _ROWS + 1)
        ]
        wide_tiles = [_define_tile(code, rows, panels * vectors, paired) for rows, panels in _WIDE_TILES]
        _define_walk(code, _named("walk", paired), tiles, wide_tiles)
        _define_dots(code, paired)
        _define_multiply(code, paired)


def _multiply_add(code: Code, x: ir.Value, weight: ir.Value, total: ir.Value, paired: bool) -> ir.Value:
    if not paired:
        return code.intrinsic(f"llvm.fma.{suffix(total.type)}", total.type, x, weight, total)
    factors = (code.emit.bitcast(factor, ir.VectorType(BFLOAT16, 32)) for factor in (x, weight))
    return code.intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *factors)


def _define_tile(code: Code, rows: int, vectors: int, paired: bool, *, ragged: bool = False) -> str:
    """A few rows and vectors of the result, summed in registers. A ragged tile's last vector is partial.

    With each term it also prefetches one cache line, from `ahead` on in steps of `stride`.
    """
    lanes, name = code.target.lanes, _named(f"tile_{rows}_{vectors}_{ragged}", paired)
    vector, per_panel = ir.VectorType(FLOAT, lanes), panel_width(code.target) // lanes
    with code.function(name, _FIELDS + 2, private=True) as (ahead, stride, *fields):
        _, columns, terms, left, right, out = _Product.of(fields)
        last = code.first_lanes(columns - (vectors - 1) * lanes, lanes) if ragged else None
        masks = [*[None] * (vectors - 1), last]
        sums = {(r, v): Variable(code, vector(None)) for r in range(rows) for v in range(vectors)}
        offsets = [v // per_panel * right.panel + v % per_panel * 4 * lanes for v in range(vectors)]
        starts, firsts = ([r * step for r in range(rows)] for step in (left.row, out.row))
        with code.when(out.add):
            for r, v in sums:
                code.prefetch(out.address + firsts[r] + 4 * lanes * v)
        with code.loop(0, terms) as term:
            code.prefetch(ahead + term * stride)
            here, there = left.address + term * left.term, right.address + term * right.term
            weights = [code.load(there + at, vector, mask) for at, mask in zip(offsets, masks, strict=True)]
            for r, start in enumerate(starts):
                x = code.splat(code.load(here + start, FLOAT), lanes)
                for v, weight in enumerate(weights):
                    sums[r, v].value = _multiply_add(code, x, weight, sums[r, v].value, paired)
        places = {(r, v): out.address + firsts[r] + 4 * lanes * v for r, v in sums}
        with code.when(out.add):
            for (r, v), total in sums.items():
                total.value = code.emit.fadd(code.load(places[r, v], vector, masks[v]), total.value)
        for (r, v), total in sums.items():
            code.store(places[r, v], total.value, masks[v])
    return name


def _define_walk(code: Code, routine: str, tiles: list[str], wide_tiles: list[str]) -> None:
    """One thread's product: panel by panel, each in blocks of terms, and each of those in tiles of rows."""
    width, lanes = panel_width(code.target), code.target.lanes
    with code.function(routine, _FIELDS + 1, private=True) as (flip, *fields):
        product = _Product.of(fields)
        rows, columns, terms, _, right, _ = product
        table = code.table(POINTER, [code.module.globals[name].bitcast(POINTER) for name in tiles])
        panels, done = (columns + width - 1) // width, Variable(code, 0)
        # Tiles cannot read a transposed matrix in place, so that is packed block by block.
        is_packed, copy = right.term == 4 * width, packed(code, code.stack(4 * width * _DEPTH), _DEPTH)
        copies = right.term == 4
        with code.repeat(lambda: done.value < panels):
            # The next panels are one or more whole ones, or the ragged one at the end.
            is_ragged = (columns % width != 0) & (done.value == code.select(flip, 0, panels - 1))
            remaining = code.select(flip, panels, columns // width) - done.value
            whole = code.select(is_ragged | copies, 0, remaining)
            span, wide_tile = Variable(code, 1), Variable(code, 0)
            for (tile_rows, tile_panels), name in zip(_WIDE_TILES, wide_tiles, strict=True):
                with code.when((rows == tile_rows) & (whole >= tile_panels)):
                    span.value, wide_tile.value = tile_panels, code.address_of(name)
            first = code.select(flip, panels - done.value - span.value, done.value)
            panel = product.panels(code, first, first + span.value)
            kinds = table + 8 * _ROWS * code.select(is_ragged, (columns % width + lanes - 1) // lanes, 0)
            following = panel.right.address + code.select(flip, -1, 1) * right.panel
            # With no terms, the one block writes zeros.
            with code.loop(0, code.select(terms, terms, 1), _DEPTH) as term:
                block, row = panel.block(code, term), Variable(code, 0)
                # The tiles of a packed block share the work of prefetching the next block.
                next_block = block.right.address + _DEPTH * right.term
                ahead = code.select(term + _DEPTH < terms, next_block, following)
                stride = code.select((rows > _ROWS) & is_packed, code.select(rows > 3 * _ROWS, 64, 128), 0)
                with code.when(copies):
                    code.call("pack", copy.address, block.terms, block.columns, *block.right)
                pairs = zip(copy, block.right, strict=True)
                block = block._replace(right=Right(*(code.select(copies, *pair) for pair in pairs)))
                done_tiles = Variable(code, 0)
                with code.repeat(lambda: row.value < rows):
                    rest = rows - row.value  # The last two tiles share their rows evenly.
                    count = code.select(rest <= _ROWS, rest, code.minimum((rest + 1) // 2, _ROWS))
                    tile = code.select(wide_tile.value, wide_tile.value, code.word(kinds + 8 * (count - 1)))
                    own = code.select(done_tiles.value * stride < 4 * width, stride, 0)
                    share = ahead + done_tiles.value * stride * block.terms
                    at = code.select(own, share, block.right.address)
                    code.call(tile, at, own, *block.some_rows(row.value, row.value + count).flat())
                    row.value, done_tiles.value = row.value + count, done_tiles.value + 1
            done.value += span.value


def _define_dots(code: Code, paired: bool) -> None:
    """One thread's product of a few rows with a transposed matrix in place, as dot products along the terms.

    Transposing would take longer than multiplying. The sums have another order, so only gradients use this.
    """
    vector, (tile_rows, tile_columns) = ir.VectorType(FLOAT, code.target.lanes), _DOT_TILE

    def tile(rows: int, row: Int, column: Int) -> None:
        # Past the last column, that one is computed again.
        columns = [code.minimum(column + index, product.columns - 1) for index in range(tile_columns)]
        lefts = [left.address + (row + r) * left.row for r in range(rows)]
        rights = [right.address + at * (right.panel // panel_width(code.target)) for at in columns]
        sums = {(r, c): Variable(code, vector(None)) for r in range(rows) for c in range(tile_columns)}

        def add(term: Int, mask: ir.Value | None) -> None:
            xs, weights = (
                [code.load(at + 4 * term, vector, mask) for at in side] for side in (lefts, rights)
            )
            for (r, c), total in sums.items():
                total.value = _multiply_add(code, xs[r], weights[c], total.value, paired)

        code.each_vector(product.terms, vector.count, add)
        for (r, c), total in sums.items():
            with code.when(column + c < product.columns):
                place = out.address + (row + r) * out.row + 4 * (column + c)
                result = Variable(code, code.fold(total.value, code.emit.fadd))
                with code.when(out.add):
                    result.value = code.emit.fadd(code.load(place, FLOAT), result.value)
                code.store(place, result.value)

    with code.function(_named("dots", paired), _FIELDS + 1, private=True) as (flip, *fields):
        product = _Product.of(fields)
        (left, right, out), last = product[3:], (product.columns - 1) // tile_columns * tile_columns
        with (
            code.loop(0, product.columns, tile_columns) as done,
            code.loop(0, product.rows, tile_rows) as row,
        ):
            for rows in range(1, tile_rows + 1):
                with code.when(code.minimum(product.rows - row, tile_rows) == rows):
                    tile(rows, row, code.select(flip, last - done, done))


def _define_multiply(code: Code, paired: bool) -> None:
    width, walk = panel_width(code.target), _named("walk", paired)

    def alone(product: _Product, flip: Int) -> None:
        # A weight gradient is written in stretches of a row, for which a few panels are held in the cache.
        panels, held = (product.columns + width - 1) // width, _HELD // width // (product.terms + 1) + 1
        with code.either(product.left.row == 4) as (transposed, plain):
            with transposed, code.loop(0, panels, held) as first:
                stretch = product.panels(code, first, first + held)
                with code.loop(0, product.rows, _ROWS) as row:
                    stop = code.minimum(row + _ROWS, product.rows)
                    code.call(walk, 0, *stretch.some_rows(row, stop).flat())
            with plain:
                code.call(routine, flip, *product.flat())

    with code.function(_named("multiply", paired), _FIELDS + 2) as (job, flip, *fields):
        product = _Product.of(fields)
        rows, columns, terms = product[:3]
        # This is decided before the work is shared, so that the threads cannot change a sum. A matrix of one
        # column only looks transposed.
        few_transposed = (product.right.term == 4) & (rows <= _ROWS) & (columns > 1)
        routine = code.select(few_transposed, code.address_of(_named("dots", paired)), code.address_of(walk))
        # Fewer than three rows take as long as three, because reading the matrix bounds them.
        parts = code.select(rows < 3, 3, rows) * columns * terms // plan.WORTH_A_HELPER
        with code.when(parts < 2):
            code.call(routine, flip, *fields)
            code.leave()

        def some_rows(first: Int, stop: Int) -> None:
            alone(product.some_rows(first * _ROWS, code.minimum(stop * _ROWS, rows)), flip)

        def boundary(column: Int) -> Int:
            """Counts tiles, panel by panel, up to the one that has about this share of the work before it."""
            panel = code.minimum(column // width, panels - 1)
            size = code.minimum(columns - panel * width, width)
            return panel * tiles + (2 * (column - panel * width) * tiles + size) // (2 * size)

        def some_columns(first: Int, stop: Int) -> None:
            at, end = Variable(code, boundary(first)), boundary(stop)
            with code.repeat(lambda: at.value < end):
                panel, tile, whole = at.value // tiles, at.value % tiles, (end - at.value) // tiles
                is_whole = (tile == 0) & (whole > 0)
                span = code.select(is_whole, whole, 1)
                count = code.select(is_whole, tiles, code.minimum(tiles - tile, end - at.value))
                part = product.some_rows(tile * rows // tiles, (tile + count) * rows // tiles)
                alone(part.panels(code, panel, panel + span), flip)
                at.value += span * count

        tiles, panels = (rows + _ROWS - 1) // _ROWS, (columns + width - 1) // width
        with code.either(tiles > 2 * panels) as (tall, wide):
            with tall:
                threads.share(code, job, tiles, parts, some_rows)
            with wide:
                threads.share(code, job, columns, parts, some_columns)


def _define_packing(code: Code) -> None:
    width, lanes = panel_width(code.target), code.target.lanes
    vector, half = ir.VectorType(FLOAT, lanes), lanes // 2
    interleaved = [[start + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for start in (0, half)]
    with code.function("pack", 6) as (to, terms, columns, address, term_stride, panel_stride):

        def place(term: Integer, column: Int) -> Int:
            return to + 4 * ((column // width * terms + term) * width + column % width)

        def copy(column: Int, mask: ir.Value | None) -> None:
            values = code.load(address + term * term_stride + 4 * column, vector, mask)
            code.store(place(term, column), values)

        def transpose(term: Int, mask: ir.Value | None) -> None:
            square = [code.load(source + 4 * term, vector, mask) for source in sources]
            for _ in range(lanes.bit_length() - 1):
                square = [
                    code.shuffle(square[r], square[r + half], order)
                    for r in range(half)
                    for order in interleaved
                ]
            # Stored from last to first, the rows past the last term are overwritten by that term's.
            for index, row in reversed([*enumerate(square)]):
                at = term + index if mask is None else code.minimum(term + index, terms - 1)
                code.store(first + 4 * width * at, row)

        with code.either(term_stride == 4) as (is_transposed, is_plain):
            with is_transposed, code.loop(0, columns, lanes) as column:
                # Past the last column, that one is read again. No tile uses those lanes.
                sources = [
                    address + panel_stride // width * code.minimum(column + lane, columns - 1)
                    for lane in range(lanes)
                ]
                first = place(0, column)
                code.each_vector(terms, lanes, transpose)
            with is_plain, code.loop(0, terms) as term:
                code.each_vector(columns, lanes, copy)
