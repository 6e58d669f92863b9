"""What both kernels do around a step: their tasks, and the loops over a block of rows."""

import abc
import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax

from rnnkit.backends.native.codegen import matmul, threads
from rnnkit.backends.native.codegen.builder import BYTE, FLOAT, Code, Int, Integer, Variable
from rnnkit.backends.native.codegen.expressions import CONSTANTS, Place
from rnnkit.backends.native.codegen.layout import Layout, Product
from rnnkit.backends.native.codegen.stages import Stage
from rnnkit.backends.native.plan import WORTH_A_HELPER, Plan


class Scratch(NamedTuple):
    """Working memory from XLA, one of each for every worker, or for every group if those are fewer."""

    state: Any
    step: Any
    window: Any
    inputs: Any
    """A window's real steps of `xs`, one after the other."""
    real: Any
    """The numbers, within the block, of the rows for which the current step is real."""
    d_state: Any = None


class Buffer:
    """An array of the call. Its first axis counts members or workers, or has size 1 if they share it."""

    def __init__(self, code: Code, job: Int, number: int) -> None:
        self._code, self._job, self._number = code, job, number

    @property
    def stride(self) -> Int:
        plan = threads.buffer(self._code, self._job, 0)
        return self._code.word(plan + 8 * (len(Plan._fields) + self._number))

    def __getitem__(self, index: Integer) -> Int:
        return threads.buffer(self._code, self._job, 1 + self._number) + index * self.stride


class Row(NamedTuple):
    """One row of the block at one step."""

    local: Int
    """Its number in the block."""
    number: Int
    """Its number in the batch."""
    time: Int


class Kernel(abc.ABC):
    """Writes a kernel whose arguments and results form the pytree `tree`."""

    backward: bool

    def __init__(self, code: Code, layout: Any, tree: Any) -> None:
        self.code, self.layout, self._tree = code, layout, tree
        threads.define_handler(code, self._task)

    @abc.abstractmethod
    def run_group(self, arguments: Any, results: Any) -> None:
        """Takes this task's rows through all steps. The trees hold `Buffer`s."""

    def finish(self, results: Any, member: Int, part: Int) -> None:  # noqa: B027
        """A task of the last phase."""

    def _task(self, job: Int, number: Int, worker: Int) -> None:
        code, self.job = self.code, job
        buffers = [Buffer(code, job, index) for index in range(self._tree.num_leaves)]
        arguments, (results, packed, scratch) = jax.tree.unflatten(self._tree, buffers)
        address = threads.buffer(code, job, 0)
        plan = self.plan = Plan(*(code.word(address + 8 * index) for index in range(len(Plan._fields))))
        operands, masks = arguments[:2]
        sources = operands.matrices | {"kernel": operands.kernel}

        def is_packed(name: str) -> Int:
            return plan.packs_kernel if name == "kernel" else plan.packs_matrices

        def stored(name: str, member: Int) -> matmul.Right:
            terms, columns = self.terms_and_columns(name)
            row = 4 * (terms if self.backward else columns)
            return matmul.in_place(code, sources[name][member], row, self.backward)

        with code.when(number < plan.packs):
            member, part = number // plan.parts, number % plan.parts
            for name, copy in packed.items():
                # The first member packs a matrix that all share.
                with code.when(is_packed(name) & ((member == 0) | (copy.stride != 0))):
                    shape = self.terms_and_columns(name)
                    matmul.pack(code, copy[member], stored(name, member), shape, part, plan.parts)
            code.leave()
        with code.when(number >= plan.runs):
            self.finish(results, (number - plan.runs) // plan.parts, (number - plan.runs) % plan.parts)
            code.leave()
        self.member, self.group = (number - plan.packs) // plan.groups, (number - plan.packs) % plan.groups
        self.operands, self.masks = self.of_member((operands, masks))
        owner = code.select(plan.runs - plan.packs < plan.workers, number - plan.packs, worker)
        self.scratch = jax.tree.map(lambda buffer: buffer[owner], scratch)
        self.matrices = {}
        for name, copy in packed.items():
            terms, _ = self.terms_and_columns(name)
            both = zip(matmul.packed(code, copy[self.member], terms), stored(name, self.member), strict=True)
            self.matrices[name] = matmul.Right(*(code.select(is_packed(name), *pair) for pair in both))
        self.run_group(arguments, results)

    def shape(self, name: str) -> tuple[Any, ...]:
        """The shape of a weight."""
        return (self.layout.shapes | {"kernel": (self.plan.in_features, self.layout.signature.gates)})[name]

    def terms_and_columns(self, name: str) -> tuple[Integer, ...]:
        """The shape of a matrix as this pass multiplies by it."""
        terms, columns = self.shape(name)[:: -1 if self.backward else 1]
        return (terms + 1) // 2 if self.layout.signature.paired else terms, columns

    def multiply(
        self, name: str, rows: Int, left: matmul.Left, out: matmul.Result, flip: Integer = 0
    ) -> None:
        """Multiplies by a matrix, or in the backward pass by its transpose."""
        (terms, columns), paired = self.terms_and_columns(name), self.layout.signature.paired
        matmul.multiply(
            self.code, self.job, (rows, columns, terms), left, self.matrices[name], out, flip, paired
        )

    def of_member(self, buffers: Any) -> Any:
        return jax.tree.map(lambda buffer: buffer[self.member], buffers)

    @contextlib.contextmanager
    def each_block(self) -> Iterator[None]:
        plan = self.plan
        rows = (plan.rows - self.group + plan.groups - 1) // plan.groups
        with self.code.loop(0, rows, plan.block_rows) as first:
            self._first_row = self.group + first * plan.groups
            self._rows = self.code.minimum(rows - first, plan.block_rows)
            yield

    def row(self, local: Int, step: Integer) -> Row:
        time = self.code.select(self.plan.reverse, self.plan.steps - 1 - step, step)
        return Row(local, self._first_row + local * self.plan.groups, time)

    @contextlib.contextmanager
    def each_row(self, step: Integer = 0) -> Iterator[Row]:
        with self.code.loop(0, self._rows) as local:
            yield self.row(local, step)

    def when_set(self, flags: Int | None, row: Row, action: Callable[[], object]) -> None:
        """Runs `action` if the call has these flags, and this row's is set."""
        if flags is not None:
            with self.code.when(self.code.word(flags + self._in_masks(row), BYTE)):
                action()

    def real_or_padding(
        self, row: Row, real: Callable[[], object], padding: Callable[[], object] = lambda: None
    ) -> None:
        if self.masks.mask is None:
            real()
            return
        flag = self.code.word(self.masks.mask + self._in_masks(row), BYTE)
        with self.code.either(flag) as (is_real, is_padding):
            with is_real:
                real()
            with is_padding:
                padding()

    def select_real(self, row: Row, count: Variable) -> Int:
        """Adds a row to those that the step runs, and gives the address of its "step" area."""
        index = count.value
        self.code.store(self.scratch.real + 8 * index, row.local)
        count.value = index + 1
        return self.area("step", index)

    def area(self, name: str, index: Integer) -> Int:
        return getattr(self.scratch, name) + index * self.layout.memory.pitch(name)

    def each_part(self, area: Int, arrays: dict[str, Int], index: Int) -> Iterator[tuple[Int, Int, int]]:
        """Each part that `arrays` has: its address in an area, its address in row `index`, and its width."""
        for name, array in arrays.items():
            width = self.layout.widths[name]
            yield area + 4 * self.layout.state[name].offset, array + index * (4 * width), width

    def load_state(self, area: Int, arrays: dict[str, Int], index: Int) -> None:
        for ours, theirs, width in self.each_part(area, arrays, index):
            self.code.copy(ours, theirs, 4 * width)

    def store_state(self, area: Int, arrays: dict[str, Int], index: Int) -> None:
        for ours, theirs, width in self.each_part(area, arrays, index):
            self.code.copy(theirs, ours, 4 * width)

    def copy_state(self, to: Int, source: Int) -> None:
        self.code.copy(to, source, 4 * self.layout.memory.size("state"))

    def reset(self, row: Row) -> None:
        state = self.area("state", row.local)
        self.when_set(
            self.masks.resets, row, lambda: self.load_state(state, self.operands.reset_to, row.number)
        )

    def sequence_index(self, row: Row) -> Int:
        return row.number * self.plan.row_stride + row.time * self.plan.time_stride

    def checkpoint_index(self, row: Row, step: Int) -> Int:
        """The row of the kept states that holds the state before this step."""
        plan = self.plan
        return row.number * ((plan.steps + plan.interval - 1) // plan.interval) + step // plan.interval

    def gather_input(self, row: Row, entry: Int, size: Integer) -> None:
        x = self.operands.xs + self.sequence_index(row) * size
        self.code.copy(self.scratch.inputs + entry * self.plan.in_pitch, x, size)

    def write_stage(
        self, stage: Stage, row: Row, areas: dict[Hashable, Int], residuals: Any, outputs: Any
    ) -> None:
        """A stage's code for one row. `areas` has those that belong to the kernel."""
        layout: Layout = self.layout

        def address(area: Hashable) -> Int:
            kind, name = area if isinstance(area, tuple) else (area, None)
            if kind == "residuals":
                return residuals + (row.number * self.plan.steps + row.time) * (4 * layout.residual_size)
            if kind == "outputs":
                return outputs[name] + self.sequence_index(row) * (4 * layout.widths[name])
            if kind == "recurrent_keep":
                return self.masks.recurrent_keep + self._in_masks(row) * layout.widths["h"]
            if kind == "zoneout_keep":
                return self.masks.zoneout_keep[name] + self._in_masks(row) * layout.widths[name]
            if kind == CONSTANTS:
                return self.code.table(FLOAT, layout.expressions.constants)
            if kind == "vectors":
                return self.operands.vectors[name]
            return self.operands.bias if kind == "bias" else areas[kind]

        stage.emit(self.code, address)

    def run_step(
        self, step: Int, count: Int, entry: Int, states: Int, residuals: Int | None, outputs: Any
    ) -> None:
        """Runs the layout's work on the `count` selected rows, whose "window" areas start at `entry`."""
        code, pitch = self.code, self.layout.memory.pitch

        def rows_at(place: Place) -> tuple[Int, int]:
            first = self.area(str(place.area), entry if place.area == "window" else 0)
            return first + 4 * place.offset, pitch(place.area)

        def run_stage(first: Int, stop: Int) -> None:
            with code.loop(first, stop) as index:
                row = self.row(code.word(self.scratch.real + 8 * index), step)
                areas: Any = {"step": self.area("step", index), "window": self.area("window", entry + index)}
                areas["state"] = states + row.local * pitch("state")
                self.write_stage(work, row, areas, residuals, outputs)

        with code.when(count):
            for work in self.layout.work:
                if isinstance(work, Product):
                    left, out = matmul.Left(*rows_at(work.source)), matmul.Result(*rows_at(work.result))
                    self.multiply(work.name, count, left, out, flip=step & 1)
                elif work.cost:
                    threads.share(code, self.job, count, count * work.cost // WORTH_A_HELPER, run_stage)

    def _in_masks(self, row: Row) -> Int:
        return row.time * self.plan.rows + row.number
