"""A kernel's arrays and tasks, and its products with the weights."""

import abc
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from rnnkit.backends.native.codegen import matmul, matrices, threads
from rnnkit.backends.native.codegen.builder import Code, Int, Integer
from rnnkit.backends.native.plan import Plan


class Scratch(NamedTuple):
    """Working memory from XLA, one of each for every worker, or for every group if those are fewer."""

    state: Any
    step: Any
    window: Any
    fixed: Any
    inputs: Any
    """A window's real steps of `xs`, one after the other."""
    entries: Any
    """A record of each real step of a row in the window."""
    starts: Any
    """The first entry of each step of the window."""
    latest: Any
    """For each row, the address of its latest state."""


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


class Block(NamedTuple):
    """One block of a block-diagonal matrix, or all of any other. Its offsets are in bytes."""

    number: Integer
    row: Integer
    column: Integer
    repeats_rows: Integer
    """Whether an earlier block has the same rows."""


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
        sources = {"kernel": operands.kernel} | operands.matrices

        def pack(name: str, to: Int, member: Int, part: Integer, parts: Integer) -> None:
            with code.when(self._is_packed(name)), self.each_block(name) as block:
                copy, stored = self._forms(name, block, to, sources[name][member])
                matmul.pack(code, copy.address, stored, self.terms_and_columns(name), part, parts)

        with code.when(number < plan.packs):
            member, part = number // plan.parts, number % plan.parts
            for name, copy in packed.items():
                # The first member packs a matrix that all share.
                with code.when(code.select(sources[name].stride, plan.packs_in_turn == 0, member == 0)):
                    pack(name, copy[member], member, part, plan.parts)
            code.leave()
        with code.when(number >= plan.runs):
            self.finish(results, (number - plan.runs) // plan.parts, (number - plan.runs) % plan.parts)
            code.leave()
        self.member, self.group = (number - plan.packs) // plan.groups, (number - plan.packs) % plan.groups
        self.operands, self.masks = self.of_member((operands, masks))
        owner = code.select(plan.runs - plan.packs < plan.workers, number - plan.packs, worker)
        self.scratch = jax.tree.map(lambda buffer: buffer[owner], scratch)
        self._matrices = {}
        for name, copy in packed.items():
            in_turn = plan.packs_in_turn & (sources[name].stride != 0)
            self._matrices[name] = copy[code.select(in_turn, owner, self.member)], sources[name][self.member]
            with code.when(in_turn):
                pack(name, copy[owner], self.member, 0, 1)
        self.run_group(arguments, results)

    def of_member(self, buffers: Any) -> Any:
        return jax.tree.map(lambda buffer: buffer[self.member], buffers)

    def shape(self, name: str) -> tuple[Any, ...]:
        """The shape of a weight."""
        return self.layout.shape(name, self.plan.in_features)

    def terms_and_columns(self, name: str) -> tuple[Any, ...]:
        return self.layout.terms_and_columns(name, self.plan.in_features)

    @contextlib.contextmanager
    def each_block(self, name: str) -> Iterator[Block]:
        count, heads = self.layout.blocks(name)
        if count == 1:
            yield Block(0, 0, 0, 0)
            return
        rows, columns = self.shape(name)
        with self.code.loop(0, count) as number:
            yield Block(number, number % heads * (4 * rows), number * (4 * columns // count), number >= heads)

    def multiply(
        self, name: str, rows: Int, left: matrices.Left, out: matrices.Result, flip: Integer = 0
    ) -> None:
        """Multiplies by a matrix, or in the backward pass by its transpose."""
        code, (terms, columns) = self.code, self.terms_and_columns(name)
        with self.each_block(name) as block:
            both = zip(*self._forms(name, block, *self._matrices[name]), strict=True)
            right = matrices.Right(*(code.select(self._is_packed(name), *pair) for pair in both))
            read, written = (block.column, block.row) if self.backward else (block.row, block.column)
            left = left._replace(address=left.address + read)
            out = matrices.Result(out.address + written, out.row, block.repeats_rows if self.backward else 0)
            matmul.multiply(
                code, self.job, (rows, columns, terms), left, right, out, flip, code.target.weights
            )

    def _is_packed(self, name: str) -> Int:
        return self.plan.packs_matrices if name in self.layout.recurrent else self.plan.packs_kernel

    def _forms(
        self, name: str, block: Block, copy: Int, source: Int
    ) -> tuple[matrices.Right, matrices.Right]:
        """A block in the packed copy, and where it is stored."""
        code, (terms, columns) = self.code, self.terms_and_columns(name)
        (rows, stored_columns), size = self.shape(name), code.target.weights.size
        stored = matrices.in_place(
            code, source + block.column * size // 4, size * stored_columns, self.backward, size
        )
        second = (stored_columns if self.backward else rows) // 2 * stored.term
        copy += block.number * 4 * matrices.packed_size(code.target, terms, columns)
        return matrices.packed(code, copy, terms), stored._replace(second=second)
