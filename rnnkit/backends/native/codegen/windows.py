"""What both kernels do with a window of time, for a block of rows.

A window has an entry for each real step of each row, in the order in which they run. An entry's record says
where its step finds the state and where it leaves it. So padding and resets cost nothing in the step itself.
"""

import contextlib
import enum
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from rnnkit.backends.interface import OUTPUT
from rnnkit.backends.native.codegen import matrices, narrow, threads
from rnnkit.backends.native.codegen.builder import BYTE, FLOAT, Int, Integer, Variable
from rnnkit.backends.native.codegen.expressions import CONSTANTS, Place
from rnnkit.backends.native.codegen.kernel import Kernel
from rnnkit.backends.native.codegen.layout import Product, Work
from rnnkit.backends.native.codegen.stages import Stage
from rnnkit.backends.native.plan import WORTH_A_HELPER

RECORD = "number", "time", "previous", "next", "d_next", "d_previous"
"""The words of an entry's record. The last four are the addresses of the areas with those names."""

_SHARED_UNITS = 32  # Threads take units in multiples of this, so that they write to different cache lines.
_COPY_COST = 16  # Of one float that comes from main memory, in the unit of `Stage.cost`.


class Slot(enum.IntEnum):
    """The places that each row has for a state. A window starts from `STATE` and `D_STATE`."""

    STATE = 0
    OTHER_STATE = 1
    RESET_TO = 2
    D_STATE = 3
    OTHER_D_STATE = 4
    ZEROS = 5


class Row(NamedTuple):
    """One row of the block at one step."""

    local: Int
    """Its number in the block."""
    number: Int
    """Its number in the batch."""
    time: Int


class WindowKernel(Kernel):
    residuals: Int | None
    sequences: dict[Any, tuple[Int, int]]
    """The address and width of each array with a time axis that a stage reads or writes, by its area."""

    def begin(self, residuals: Int | None, kind: str, outputs: Any) -> None:
        """`outputs` are the results for every step, or their cotangents, and `kind` names their areas."""
        layout, (history, ys) = self.layout, self.layout.signature.recurrence.output_parts(outputs)
        self.residuals, widths = residuals, layout.widths | {OUTPUT: layout.output_width}
        self.sequences = {(kind, name): (at, widths[name]) for name, at in (history | {OUTPUT: ys}).items()}
        for index, raw in enumerate(zip(self.operands.raw, layout.signature.raw, strict=True)):
            self.sequences["raw", index] = raw
        self._write_stage(layout.setup, 0, 0)

    @contextlib.contextmanager
    def each_row_block(self) -> Iterator[None]:
        plan = self.plan
        rows = (plan.rows - self.group + plan.groups - 1) // plan.groups
        with self.code.loop(0, rows, plan.block_rows) as first:
            self._first_row = self.group + first * plan.groups
            self._rows = self.code.minimum(rows - first, plan.block_rows)
            if self.operands.reset_to is not None:
                self.load_states(Slot.RESET_TO, self.operands.reset_to)
            yield

    @contextlib.contextmanager
    def each_row(self, step: Integer = 0, descending: bool = False) -> Iterator[Row]:
        time = self.code.select(self.plan.reverse, self.plan.steps - 1 - step, step)
        with self.code.loop(0, self._rows) as index:
            local = self._rows - 1 - index if descending else index
            yield Row(local, self._first_row + local * self.plan.groups, time)

    def when_set(self, flags: Int | None, row: Row, action: Callable[[], object]) -> None:
        """Runs `action` if the call has these flags, and this row's is set."""
        if flags is not None:
            with self.code.when(self.code.word(flags + self._in_masks(row.number, row.time), BYTE)):
                action()

    def real_or_padding(self, row: Row, real: Callable[[], object], padding: Callable[[], object]) -> None:
        if self.masks.mask is None or self.layout.signature.computes_padding:
            real()
            return
        flag = self.code.word(self.masks.mask + self._in_masks(row.number, row.time), BYTE)
        with self.code.either(flag) as (is_real, is_padding):
            with is_real:
                real()
            with is_padding:
                padding()

    def area(self, name: str, index: Integer) -> Int:
        return getattr(self.scratch, name) + index * self.layout.memory.pitch(name)

    def slot(self, row: Row, slot: Slot) -> Int:
        return self.area("state", slot * self.plan.block_rows + row.local)

    def each_part(self, area: Int, arrays: dict[str, Int], index: Int) -> Iterator[tuple[Int, Int, int]]:
        """Each part of a state: its address in an area, its address in row `index` of `arrays`, its width."""
        for name, array in arrays.items():
            width = self.layout.widths[name]
            yield area + 4 * self.layout.state[name], array + index * (4 * width), width

    def load_states(self, slot: Slot, arrays: dict[str, Int], start: Int | None = None) -> None:
        """With `start`, the arrays are the states that are kept at the start of each window."""
        for ours, theirs, size in self._each_state(slot, arrays, start):
            self.code.copy(ours, theirs, size)

    def store_states(self, slot: Slot, arrays: dict[str, Int], start: Int | None = None) -> None:
        for ours, theirs, size in self._each_state(slot, arrays, start):
            self.code.copy(theirs, ours, size)

    def _each_state(self, slot: Slot, arrays: dict[str, Int], start: Int | None) -> Iterator[Any]:
        steps, window = self.plan.steps, self.plan.window
        with self.each_row() as row:
            index = (
                row.number
                if start is None
                else row.number * ((steps + window - 1) // window) + start // window
            )
            for ours, theirs, width in self.each_part(self.slot(row, slot), arrays, index):
                yield ours, theirs, 4 * width

    def latest(self, row: Row) -> Int:
        return self.code.word(self.scratch.latest + 8 * row.local)

    def set_latest(self, row: Row, address: Int) -> None:
        self.code.store(self.scratch.latest + 8 * row.local, address)

    def start_from(self, slot: Slot) -> None:
        with self.each_row() as row:
            self.set_latest(row, self.slot(row, slot))

    def end_in(self, slot: Slot) -> None:
        """Copies each row's latest state into this slot."""
        with self.each_row() as row, self.code.when(self.latest(row) != self.slot(row, slot)):
            self.code.copy(self.slot(row, slot), self.latest(row), 4 * self.layout.memory.size("state"))

    def link(self, row: Row, entry: Int, fields: tuple[str, str], slot: Slot, lasting: Place | None) -> None:
        """Records that an entry reads the row's latest state, and where it writes the one that follows.

        That is at `lasting` in the entry's own area. With None, `slot` and the one after it take turns.
        """
        latest, first = self.latest(row), self.slot(row, slot)
        if lasting is None:
            following = self.code.select(latest == first, self.slot(row, Slot(slot + 1)), first)
        else:
            following = self.area("window", entry) + 4 * lasting.offset
        for field, address in zip(fields, (latest, following), strict=True):
            self.code.store(self._field(entry, field), address)
        self.set_latest(row, following)

    def list_entries(self, start: Int, stop: Int, zeroed: list[tuple[Int, Integer]]) -> Int:
        """Writes the window's records, and gives their number.

        It clears the padding of the `zeroed` sequences, each of which comes with the bytes of a step.
        """
        code, count = self.code, Variable(self.code, 0)

        def real() -> None:
            code.store(self._field(count.value, "number"), row.number)
            code.store(self._field(count.value, "time"), row.time)
            self.link(row, count.value, ("previous", "next"), Slot.STATE, self.layout.lasting_state)
            count.value += 1

        def padding() -> None:
            for array, size in zeroed:
                code.clear(array + self._in_sequences(row.number, row.time) * size, size)

        self.start_from(Slot.STATE)
        code.store(self.scratch.starts, 0)
        with code.loop(start, stop) as step:
            with self.each_row(step) as row:
                self.when_set(
                    self.masks.resets, row, lambda: self.set_latest(row, self.slot(row, Slot.RESET_TO))
                )
                self.real_or_padding(row, real, padding)
            code.store(self.scratch.starts + 8 * (step - start + 1), count.value)
        return count.value

    def gather_inputs(self, entries: Int, pairs: bool) -> None:
        """Copies each entry's `xs` into `Scratch.inputs`, as 32-bit words."""
        code, features, format = (
            self.code,
            self.plan.in_features,
            self.layout.format("xs")._replace(pairs=pairs),
        )
        size, words = format.size, (features + 1) // 2 if pairs else features

        def gather(ours: Int, step: Int) -> None:
            def copy(at: Int, mask: Any) -> None:
                code.store(
                    ours + 4 * at,
                    narrow.load(
                        code, step + size * at, format, code.target.lanes, mask, features // 2 * size
                    ),
                )

            code.each_vector(words, code.target.lanes, copy)
            if pairs:
                with code.when(features & 1):  # Two pairs have the middle term.
                    code.clear(ours + 2, 2)

        self.each_input(entries, self.operands.xs, size, gather)

    def each_input(self, entries: Int, array: Int, size: int, body: Callable[[Int, Int], None]) -> None:
        """Calls `body` with each entry's address in `Scratch.inputs`, and in an array like `xs`."""
        plan = self.plan

        def visit(entry: Int) -> None:
            step = array + self._in_sequences(*self._position(entry)) * (size * plan.in_features)
            body(self.scratch.inputs + entry * plan.in_pitch, step)

        self._each_entry(entries, plan.in_features * _COPY_COST, visit)

    def run_at_once(self, work: Work, first: Integer, count: Int, flip: Integer = 0) -> None:
        """Runs each stage and matmul on all of these entries, which must not depend on each other."""

        def rows_at(place: Place) -> tuple[Int, int]:
            start = self.area(str(place.area), first if place.area == "window" else 0)
            return start + 4 * place.offset, self.layout.memory.pitch(place.area)

        def write(stage: Stage, index: Int) -> None:
            self._write_stage(stage, index + first, index)

        for item in work:
            if isinstance(item, Product):
                left, out = matrices.Left(*rows_at(item.source)), matrices.Result(*rows_at(item.result))
                self.multiply(item.name, count, left, out, flip)
            elif item.cost:
                self._each_entry(count, item.cost, functools.partial(write, item))

    def run_in_order(self, work: Work, start: Int, stop: Int, entries: Int, descending: bool = False) -> None:
        """Runs the window's steps in turn. Threads may share units that do not read each other."""
        code = self.code
        if len(work) > 1:
            with code.loop(0, stop - start) as done:
                step = stop - start - 1 - done if descending else done
                first, end = (code.word(self.scratch.starts + 8 * at) for at in (step, step + 1))
                with code.when(end - first):
                    self.run_at_once(work, first, end - first, flip=(start + step) & 1)
            return
        stage: Any = work[0]
        length = stage.independent_units(self.layout.state.values())

        def run(units: tuple[Int, Int] | None) -> None:
            with code.loop(0, entries) as done:
                self._write_stage(stage, entries - 1 - done if descending else done, 0, units)

        def run_some(first: Int, end: Int) -> None:
            run((first * _SHARED_UNITS, code.minimum(end * _SHARED_UNITS, length)))

        if length <= _SHARED_UNITS:
            run(None)
        else:
            parts = entries * (stage.cost + _COPY_COST * length) // WORTH_A_HELPER
            threads.share(code, self.job, -(-length // _SHARED_UNITS), parts, run_some)

    def _each_entry(self, count: Int, cost: Integer, body: Callable[[Int], None]) -> None:
        def run(first: Int, stop: Int) -> None:
            with self.code.loop(first, stop) as index:
                body(index)

        threads.share(self.code, self.job, count, count * cost // WORTH_A_HELPER, run)

    def _write_stage(self, stage: Stage, entry: Integer, index: Integer, units: Any = None) -> None:
        """A stage's code for one entry, whose "step" area has this index."""
        layout, position = self.layout, functools.cache(lambda: self._position(entry))

        def address(area: Hashable) -> Int:
            kind, name = area if isinstance(area, tuple) else (area, None)
            if area in self.sequences:
                array, width = self.sequences[area]
                return array + self._in_sequences(*position()) * (layout.memory.format(area).size * width)
            if kind in RECORD:
                return self.code.word(self._field(entry, kind))
            if kind == "residuals":
                number, time = position()
                return (number * self.plan.steps + time) * (4 * layout.residual_size) + self.residuals
            if kind in self.masks._fields:
                flags = getattr(self.masks, kind)
                return (flags if name is None else flags[name]) + self._in_masks(*position()) * layout.flags[
                    area
                ]
            if kind == CONSTANTS:
                return self.code.table(FLOAT, layout.expressions.constants)
            if kind in ("vectors", "bias"):
                return self.operands.bias if name is None else self.operands.vectors[name]
            return self.area(kind, {"window": entry, "step": index, "fixed": 0}[kind])

        stage.emit(self.code, address, units)

    def _field(self, entry: Integer, name: str) -> Int:
        return self.scratch.entries + entry * (8 * len(RECORD)) + 8 * RECORD.index(name)

    def _position(self, entry: Integer) -> tuple[Int, Int]:
        return self.code.word(self._field(entry, "number")), self.code.word(self._field(entry, "time"))

    def _in_sequences(self, number: Int, time: Int) -> Int:
        return number * self.plan.row_stride + time * self.plan.time_stride

    def _in_masks(self, number: Int, time: Int) -> Int:
        return time * self.plan.rows + number
