"""The one matrix product of all kernels, for sizes that are known only when it runs.

Each element is summed in one order, whatever the sizes, the vector width and the threads: a chain of fused
multiply-adds over each block of `DEPTH` terms, and those blocks from first to last.
"""

from rnnkit.backends.native import plan
from rnnkit.backends.native.codegen import threads, tiles
from rnnkit.backends.native.codegen.builder import PLAIN, POINTER, Code, Format, Int, Integer, Variable
from rnnkit.backends.native.codegen.matrices import (
    DEPTH,
    FIELDS,
    Left,
    Product,
    Result,
    Right,
    moved,
    packed,
    panel_width,
)

_ROWS = plan.TILE_ROWS
# Rows and panels, for few rows: one panel would keep too few sums in flight. Later ones are preferred.
_WIDE_TILES = (2, 2), (1, 2), (1, 4)
_HELD = 2**16  # The floats of the right side that stay in the cache while a weight gradient is written.


def multiply(
    code: Code,
    job: Int,
    sizes: tuple[Integer, ...],
    left: Left,
    right: Right,
    out: Result,
    flip: Integer = 0,
    format: Format = PLAIN,
) -> None:
    """`sizes` are the rows, columns and terms. With `flip`, the panels are walked from last to first.

    Flipping at every other step finds in the cache what the step before has read last.
    """
    code.call(f"multiply_{format}", job, flip, *sizes, *left, *right, *out)


def pack(
    code: Code, to: Int, matrix: Right, shape: tuple[Integer, ...], part: Integer, parts: Integer
) -> None:
    """Copies one of several parts of a matrix that is in place. `shape` is its terms and columns."""
    (terms, columns), width = shape, panel_width(code.target)
    panels = Int(code, code.raw((columns + width - 1) // width))
    first, stop = part * panels // parts, (part + 1) * panels // parts
    columns = code.minimum(stop * width, columns) - first * width
    code.call(
        f"pack_{code.target.weights}",
        to + first * terms * (4 * width),
        terms,
        columns,
        *moved(matrix, first * matrix.panel),
    )


def define(code: Code) -> None:
    """The library's part."""
    for format in dict.fromkeys((PLAIN, code.target.weights)):
        tiles.define_packing(code, format)
        tiles.define_dots(code, format)
        _define_walk(code, format)
        _define_multiply(code, format)


def _tile_table(code: Code, most_rows: int, paired: bool, format: Format = PLAIN) -> Int:
    """The tiles of a whole panel by their rows, then those of each ragged width, then the wide ones."""
    vectors = panel_width(code.target) // code.target.lanes
    shapes = [
        (rows, count or vectors, count > 0) for count in range(vectors + 1) for rows in range(1, _ROWS + 1)
    ]
    shapes += [(rows, panels * vectors, False) for rows, panels in _WIDE_TILES]
    names = [tiles.define_tile(code, min(r, most_rows), v, ragged, paired, format) for r, v, ragged in shapes]
    return code.table(POINTER, [code.module.globals[name].bitcast(POINTER) for name in names])


def _define_walk(code: Code, format: Format) -> None:
    """One thread's product: panel by panel, each in blocks of terms, and each of those in tiles of rows."""
    width, lanes = panel_width(code.target), code.target.lanes
    with code.function(f"walk_{format}", FIELDS + 1, private=True) as (flip, *fields):
        product = Product.of(fields)
        rows, columns, terms, _, right, _ = product
        panels, done = (columns + width - 1) // width, Variable(code, 0)
        # What tiles cannot read in place is packed block by block.
        is_packed, copy = right.is_packed, packed(code, code.stack(4 * width * DEPTH), DEPTH)
        copies, table = right.term == format.size, _tile_table(code, _ROWS, format.pairs)
        if format != PLAIN:
            copies |= (is_packed == 0) & (rows > plan.NARROW_ROWS)
            in_place = _tile_table(code, plan.NARROW_ROWS, format.pairs, format)
            table = code.select(is_packed | copies, table, in_place)
        with code.repeat(lambda: done.value < panels):
            # The next panels are one or more whole ones, or the ragged one at the end.
            is_ragged = (columns % width != 0) & (done.value == code.select(flip, 0, panels - 1))
            remaining = code.select(flip, panels, columns // width) - done.value
            whole = code.select(is_ragged | copies, 0, remaining)
            span, wide_tile = Variable(code, 1), Variable(code, 0)
            for index, (tile_rows, tile_panels) in enumerate(_WIDE_TILES, _ROWS * (width // lanes + 1)):
                with code.when((rows == tile_rows) & (whole >= tile_panels)):
                    span.value, wide_tile.value = tile_panels, code.word(table + 8 * index)
            first = code.select(flip, panels - done.value - span.value, done.value)
            panel = product.panels(code, first, first + span.value)
            kinds = table + 8 * _ROWS * code.select(is_ragged, (columns % width + lanes - 1) // lanes, 0)
            following = panel.right.address + code.select(flip, -1, 1) * right.panel
            # With no terms, the one block writes zeros.
            with code.loop(0, code.select(terms, terms, 1), DEPTH) as term:
                block, row = panel.block(code, term), Variable(code, 0)
                # The tiles of a block share the work of prefetching the next block.
                next_block = block.right.address + DEPTH * right.term
                ahead = code.select(term + DEPTH < terms, next_block, following)
                # Each takes a stretch of a packed block, or one cache line in each row of any other.
                stride = code.select(is_packed, code.select(rows > 3 * _ROWS, 64, 128), right.term)
                part = code.select(is_packed, stride * block.terms, 64)
                size = code.select(is_packed, 4 * width * block.terms, format.size * width + 1)
                size = code.select((rows > _ROWS) & (copies == 0), size, 0)
                with code.when(copies):
                    code.call(f"pack_{format}", copy.address, block.terms, block.columns, *block.right)
                pairs = zip(copy, block.right, strict=True)
                block = block._replace(right=Right(*(code.select(copies, *pair) for pair in pairs)))
                done_tiles = Variable(code, 0)
                with code.repeat(lambda: row.value < rows):
                    rest = rows - row.value  # The last two tiles share their rows evenly.
                    count = code.select(rest <= _ROWS, rest, code.minimum((rest + 1) // 2, _ROWS))
                    tile = code.select(wide_tile.value, wide_tile.value, code.word(kinds + 8 * (count - 1)))
                    own = code.select(done_tiles.value * part < size, stride, 0)
                    at = code.select(own, ahead + done_tiles.value * part, block.right.address)
                    code.call(tile, at, own, *block.some_rows(row.value, row.value + count).flat())
                    row.value, done_tiles.value = row.value + count, done_tiles.value + 1
            done.value += span.value


def _define_multiply(code: Code, format: Format) -> None:
    width, walk = panel_width(code.target), f"walk_{format}"

    def alone(product: Product, flip: Int) -> None:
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

    with code.function(f"multiply_{format}", FIELDS + 2) as (job, flip, *fields):
        product = Product.of(fields)
        rows, columns, terms = product[:3]
        # This is decided before the work is shared, so that the threads cannot change a sum. A matrix of one
        # column only looks transposed.
        few_transposed = (product.right.term == format.size) & (rows <= _ROWS) & (columns > 1)
        routine = code.select(few_transposed, code.address_of(f"dots_{format}"), code.address_of(walk))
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
            return panel * row_tiles + (2 * (column - panel * width) * row_tiles + size) // (2 * size)

        def some_columns(first: Int, stop: Int) -> None:
            at, end = Variable(code, boundary(first)), boundary(stop)
            with code.repeat(lambda: at.value < end):
                panel, tile, whole = (
                    at.value // row_tiles,
                    at.value % row_tiles,
                    (end - at.value) // row_tiles,
                )
                is_whole = (tile == 0) & (whole > 0)
                span = code.select(is_whole, whole, 1)
                count = code.select(is_whole, row_tiles, code.minimum(row_tiles - tile, end - at.value))
                part = product.some_rows(tile * rows // row_tiles, (tile + count) * rows // row_tiles)
                alone(part.panels(code, panel, panel + span), flip)
                at.value += span * count

        row_tiles, panels = (rows + _ROWS - 1) // _ROWS, (columns + width - 1) // width
        with code.either(row_tiles > 2 * panels) as (tall, wide):
            with tall:
                threads.share(code, job, row_tiles, parts, some_rows)
            with wide:
                threads.share(code, job, columns, parts, some_columns)
