"""The vector loops of the matmul: a tile of the result, dot products, and the packing of a matrix.

In each, `format` is that of the right side.
"""

from llvmlite import ir

from rnnkit.backends.native.codegen import narrow
from rnnkit.backends.native.codegen.builder import (
    BFLOAT16,
    FLOAT,
    Code,
    Format,
    Int,
    Integer,
    Variable,
    suffix,
)
from rnnkit.backends.native.codegen.matrices import FIELDS, Product, Right, panel_width

_DOT_TILE = 3, 4  # Rows and columns.


def _multiply_add(code: Code, x: ir.Value, weight: ir.Value, total: ir.Value, paired: bool) -> ir.Value:
    if not paired:
        return code.intrinsic(f"llvm.fma.{suffix(total.type)}", total.type, x, weight, total)
    factors = (code.emit.bitcast(factor, ir.VectorType(BFLOAT16, 32)) for factor in (x, weight))
    return code.intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *factors)


def define_tile(code: Code, rows: int, vectors: int, ragged: bool, paired: bool, format: Format) -> str:
    """A few rows and vectors of the result, summed in registers. A ragged tile's last vector is partial.

    With each term it also prefetches one cache line, from `ahead` on in steps of `stride`.
    """
    lanes, name = code.target.lanes, f"tile_{rows}_{vectors}_{ragged}_{paired}_{format}"
    if name in code.module.globals:
        return name
    vector, per_panel = ir.VectorType(FLOAT, lanes), panel_width(code.target) // lanes
    with code.function(name, FIELDS + 2, private=True) as (ahead, stride, *fields):
        _, columns, terms, left, right, out = Product.of(fields)
        last = code.first_lanes(columns - (vectors - 1) * lanes, lanes) if ragged else None
        masks = [*[None] * (vectors - 1), last]
        sums = {(r, v): Variable(code, vector(None)) for r in range(rows) for v in range(vectors)}
        offsets = [v // per_panel * right.panel + v % per_panel * format.size * lanes for v in range(vectors)]
        starts, firsts = ([r * step for r in range(rows)] for step in (left.row, out.row))
        with code.when(out.add):
            for r, v in sums:
                code.prefetch(out.address + firsts[r] + 4 * lanes * v)
        with code.loop(0, terms) as term:
            code.prefetch(ahead + term * stride)
            here, there = left.address + term * left.term, right.address + term * right.term
            weights = [
                narrow.load(code, there + at, format, lanes, mask, right.second)
                for at, mask in zip(offsets, masks, strict=True)
            ]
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


def define_dots(code: Code, format: Format) -> None:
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
            xs = [code.load(at + 4 * term, vector, mask) for at in lefts]
            weights = [
                narrow.load(code, at + format.size * term, format, vector.count, mask, right.second)
                for at in rights
            ]
            for (r, c), total in sums.items():
                total.value = _multiply_add(code, xs[r], weights[c], total.value, format.pairs)

        code.each_vector(product.terms, vector.count, add)
        for (r, c), total in sums.items():
            with code.when(column + c < product.columns):
                place = out.address + (row + r) * out.row + 4 * (column + c)
                result = Variable(code, code.fold(total.value, code.emit.fadd))
                with code.when(out.add):
                    result.value = code.emit.fadd(code.load(place, FLOAT), result.value)
                code.store(place, result.value)

    with code.function(f"dots_{format}", FIELDS + 1, private=True) as (flip, *fields):
        product = Product.of(fields)
        (left, right, out), last = product[3:], (product.columns - 1) // tile_columns * tile_columns
        with (
            code.loop(0, product.columns, tile_columns) as done,
            code.loop(0, product.rows, tile_rows) as row,
        ):
            for rows in range(1, tile_rows + 1):
                with code.when(code.minimum(product.rows - row, tile_rows) == rows):
                    tile(rows, row, code.select(flip, last - done, done))


def define_packing(code: Code, format: Format) -> None:
    width, lanes = panel_width(code.target), code.target.lanes
    size, half = format.size, lanes // 2
    interleaved = [[start + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for start in (0, half)]
    with code.function(f"pack_{format}", 3 + len(Right._fields)) as (to, terms, columns, *fields):
        address, term_stride, panel_stride, _, second = fields

        def place(term: Integer, column: Int) -> Int:
            return to + 4 * ((column // width * terms + term) * width + column % width)

        def copy(column: Int, mask: ir.Value | None) -> None:
            values = narrow.load(
                code, address + term * term_stride + size * column, format, lanes, mask, second
            )
            code.store(place(term, column), values)

        def transpose(term: Int, mask: ir.Value | None) -> None:
            square = [
                narrow.load(code, source + size * term, format, lanes, mask, second) for source in sources
            ]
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

        with code.either(term_stride == size) as (is_transposed, is_plain):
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
