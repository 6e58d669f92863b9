"""The one matrix product of all kernels, for sizes that are known only when it runs.

Each element is summed in one order, whatever the sizes, the vector width and the threads: a chain of fused
multiply-adds over each block of `_DEPTH` terms, and those blocks from first to last.
"""

from typing import NamedTuple

from llvmlite import ir

from rnnkit.backends.native import plan
from rnnkit.backends.native.codegen import threads
from rnnkit.backends.native.codegen.builder import (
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
_WIDE_TILES = (
    (1, 4),
    (1, 2),
    (2, 2),
)  # Rows and panels. With few rows, one panel keeps too few sums in flight.
_WORTH_A_HELPER = 100_000  # Multiply-adds, for each thread.


class Left(NamedTuple):
    """Strides are in bytes. With the two swapped, this is the transposed matrix."""

    address: Integer
    row: Integer
    term: Integer = 4


class Right(NamedTuple):
    """A matrix in panels of `panel_width` columns, which may be where it is stored or a packed copy."""

    address: Integer
    term: Integer
    panel: Integer


class Result(NamedTuple):
    address: Integer
    row: Integer
    add: Integer = 0
    """Whether the product is added to what is there."""


def panel_width(target: Target) -> int:
    """The columns of a tile, whose sums fill three quarters of the registers."""
    return target.lanes * target.registers // 8


def in_place(code: Code, address: Integer, row: Integer) -> Right:
    return Right(address, row, 4 * panel_width(code.target))


def packed(code: Code, address: Int, terms: Integer) -> Right:
    return Right(address, 4 * panel_width(code.target), terms * 4 * panel_width(code.target))


def multiply(
    code: Code, job: Int, sizes: tuple[Integer, ...], left: Left, right: Right, out: Result, flip: Integer = 0
) -> None:
    """`sizes` are the rows, columns and terms. With `flip`, the panels are walked from last to first.

    Flipping at every other step finds in the cache what the step before has read last.
    """
    code.call("multiply", job, *sizes, *left, *right, *out, flip)


def pack(
    code: Code, to: Int, matrix: Int, shape: tuple[Integer, ...], part: tuple[Int, Int], transpose: bool
) -> None:
    """Copies one of several parts of a row-major matrix, or of its transpose, into panels."""
    code.call("pack_transposed" if transpose else "pack", to, matrix, *shape, *part)


def define(code: Code) -> None:
    """The library's part."""
    vectors = panel_width(code.target) // code.target.lanes
    tiles = [
        _define_tile(code, rows, count or vectors, ragged=count > 0)
        for count in range(vectors + 1)
        for rows in range(1, _ROWS + 1)
    ]
    _define_multiply(
        code, tiles, [_define_tile(code, rows, panels * vectors) for rows, panels in _WIDE_TILES]
    )
    _define_packing(code)


def _define_tile(code: Code, rows: int, vectors: int, *, ragged: bool = False) -> str:
    """A few rows and vectors of the result, summed in registers. A ragged tile has fewer `columns`."""
    lanes, name = code.target.lanes, f"tile_{rows}_{vectors}_{ragged}"
    vector, per_panel = ir.VectorType(FLOAT, lanes), panel_width(code.target) // lanes
    with code.function(name, 11, private=True) as (terms, columns, *operands):
        left, right, out = Left(*operands[:3]), Right(*operands[3:6]), Result(*operands[6:])
        masks = [None] * (vectors - 1) + [
            code.first_lanes(columns - (vectors - 1) * lanes, lanes) if ragged else None
        ]
        sums = {(r, v): Variable(code, vector(None)) for v in range(vectors) for r in range(rows)}
        offsets = [v // per_panel * right.panel + v % per_panel * 4 * lanes for v in range(vectors)]
        starts, a, b = (
            [r * left.row for r in range(rows)],
            Variable(code, left.address),
            Variable(code, right.address),
        )
        with code.loop(0, terms):
            here, there = a.value, b.value
            weights = [code.load(there + at, vector, mask) for at, mask in zip(offsets, masks, strict=True)]
            for r, start in enumerate(starts):
                x = code.splat(code.load(here + start, FLOAT), lanes)
                for v, w in enumerate(weights):
                    sums[r, v].value = code.intrinsic(
                        f"llvm.fma.{suffix(vector)}", vector, x, w, sums[r, v].value
                    )
            a.value, b.value = here + left.term, there + right.term
        firsts = [out.address + r * out.row for r in range(rows)]
        places = {(r, v): firsts[r] + 4 * lanes * v for r, v in sums}
        with code.when(operands[-1]):
            for (r, v), total in sums.items():
                total.value = code.emit.fadd(code.load(places[r, v], vector, masks[v]), total.value)
        for (r, v), total in sums.items():
            code.store(places[r, v], total.value, masks[v])
    return name


def _define_multiply(code: Code, tiles: list[str], wide_tiles: list[str]) -> None:
    width, lanes = panel_width(code.target), code.target.lanes
    with code.function("multiply_alone", 13, private=True) as (rows, columns, terms, *operands, flip):
        left, right, out = Left(*operands[:3]), Right(*operands[3:6]), Result(*operands[6:])
        table = code.table(POINTER, [code.module.globals[name].bitcast(POINTER) for name in tiles])
        panels, done = (columns + width - 1) // width, Variable(code, 0)
        with code.repeat(lambda: done.value < panels):
            # The next panels are one or more whole ones, or the last, ragged one.
            whole = columns // width - done.value + flip * (panels - columns // width)
            at_ragged = (panels > columns // width) & (done.value == code.select(flip, 0, panels - 1))
            span, wide_tile = Variable(code, 1), Variable(code, 0)
            for (tile_rows, tile_panels), name in reversed([*zip(_WIDE_TILES, wide_tiles, strict=True)]):
                with code.when((rows == tile_rows) & (whole >= tile_panels) & (at_ragged == 0)):
                    span.value, wide_tile.value = tile_panels, code.address_of(name)
            panel = code.select(flip, panels - done.value - span.value, done.value)
            kind = table + 8 * _ROWS * code.select(at_ragged, (columns % width + lanes - 1) // lanes, 0)
            with code.loop(
                0, code.select(terms, terms, 1), _DEPTH
            ) as term:  # With no terms, it writes zeros.
                row, depth = Variable(code, 0), code.minimum(terms - term, _DEPTH)
                b = right._replace(address=right.address + panel * right.panel + term * right.term)
                with code.repeat(lambda: row.value < rows):
                    rest = rows - row.value  # The last two tiles share their rows evenly.
                    count = code.select(rest <= _ROWS, rest, code.minimum((rest + 1) // 2, _ROWS))
                    a = left._replace(address=left.address + row.value * left.row + term * left.term)
                    c = Result(out.address + row.value * out.row + panel * 4 * width, out.row, term | out.add)
                    tile = code.select(wide_tile.value, wide_tile.value, code.word(kind + 8 * (count - 1)))
                    code.call(tile, depth, columns % width, *a, *b, *c)
                    row.value += count
            done.value += span.value

    with code.function("multiply", 14) as (job, rows, columns, terms, *operands, flip):
        left, right, out = Left(*operands[:3]), Right(*operands[3:6]), Result(*operands[6:])
        # Fewer than three rows take as long as three, because reading the matrix bounds them.
        parts = code.select(rows < 3, 3, rows) * columns * terms // _WORTH_A_HELPER
        with code.when(parts < 2):
            code.call("multiply_alone", rows, columns, terms, *operands, flip)
            code.leave()

        def some_rows(first: Int, stop: Int) -> None:
            first, stop = first * _ROWS, code.minimum(stop * _ROWS, rows)
            a, c = (
                left._replace(address=left.address + first * left.row),
                out._replace(address=out.address + first * out.row),
            )
            code.call("multiply_alone", stop - first, columns, terms, *a, *right, *c, flip)

        def some_panels(first: Int, stop: Int) -> None:
            b, c = (
                right._replace(address=right.address + first * right.panel),
                out._replace(address=out.address + first * 4 * width),
            )
            code.call(
                "multiply_alone",
                rows,
                code.minimum(stop * width, columns) - first * width,
                terms,
                *left,
                *b,
                *c,
                flip,
            )

        blocks, panels = (rows + _ROWS - 1) // _ROWS, (columns + width - 1) // width
        with code.either(blocks > 2 * panels) as (tall, wide):
            with tall:
                threads.share(code, job, blocks, parts, some_rows)
            with wide:
                threads.share(code, job, panels, parts, some_panels)


def _define_packing(code: Code) -> None:
    width, lanes = panel_width(code.target), code.target.lanes
    vector = ir.VectorType(FLOAT, lanes)
    with code.function("pack", 6) as (to, matrix, terms, columns, part, parts):  # noqa: SIM117
        with code.loop(part * terms // parts, (part + 1) * terms // parts) as term:

            def copy(column: Int, mask: ir.Value | None) -> None:
                place = (column // width * terms + term) * width + column % width
                code.store(to + 4 * place, code.load(matrix + 4 * (term * columns + column), vector, mask))

            code.each_vector(columns, lanes, copy)

    with code.function("pack_transposed", 6) as (to, matrix, columns, terms, part, parts):
        blocks = (columns + lanes - 1) // lanes
        with code.loop(part * blocks // parts * lanes, (part + 1) * blocks // parts * lanes, lanes) as column:
            # Past the last row of the matrix, that row is read again. No tile uses those lanes.
            sources = [matrix + 4 * terms * code.minimum(column + lane, columns - 1) for lane in range(lanes)]
            first = to + 4 * (column // width * terms * width + column % width)

            def transpose(term: Int, mask: ir.Value | None) -> None:
                square = [code.load(source + 4 * term, vector, mask) for source in sources]
                half = lanes // 2
                zipped = [
                    [start + index // 2 + index % 2 * lanes for index in range(lanes)] for start in (0, half)
                ]
                for _ in range(lanes.bit_length() - 1):
                    square = [
                        code.shuffle(square[r], square[r + half], z) for r in range(half) for z in zipped
                    ]
                # Stored from last to first, the rows past the last term are overwritten by that term's.
                for index, row in reversed([*enumerate(square)]):
                    at = term + index if mask is None else code.minimum(term + index, terms - 1)
                    code.store(first + 4 * width * at, row)

            code.each_vector(terms, lanes, transpose)
