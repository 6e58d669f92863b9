"""The backward kernel. For each window, from last to first, it replays the states from the kept activations,
steps back through the window, and then forms the window's weight and input gradients at once.
"""

import math
from typing import Any

from rnnkit.backends.native.codegen import matmul, matrices
from rnnkit.backends.native.codegen.builder import FLOAT, Int, Variable
from rnnkit.backends.native.codegen.expressions import Place
from rnnkit.backends.native.codegen.windows import Slot, WindowKernel


class BackwardKernel(WindowKernel):
    """Takes `(operands, masks, kept, d_results)`.

    Gives the cotangents of the operands, with None for those that are not wanted, and the weights' by name.
    The first group writes those. Each other has partial sums of its own, the third result.
    """

    backward = True

    def run_group(self, arguments: Any, results: Any) -> None:
        code, plan, layout = self.code, self.plan, self.layout
        (residuals, checkpoints), (d_final, d_outputs) = self.of_member(arguments[2:])
        (d_initial, d_reset_to, d_xs, d_raw), d_weights = self.of_member(results[:2])
        other = self.member * (plan.groups - 1) + self.group - 1
        d_weights = {
            name: code.select(self.group, results[2][name][other], own) for name, own in d_weights.items()
        }
        self.begin(residuals, "d_outputs", d_outputs)
        d_sequences = {
            ("d_raw", n): (at, layout.signature.raw[n]) for n, at in enumerate(d_raw) if at is not None
        }
        self.sequences |= d_sequences
        zeroed = [*d_sequences.values(), *([] if d_xs is None else [(d_xs, plan.in_features)])]
        zeroed = [(array, 4 * width) for array, width in zeroed]
        begun, windows = Variable(code, 0), (plan.steps + plan.window - 1) // plan.window
        with self.each_row_block():
            self.load_states(Slot.D_STATE, d_final)
            if self.masks.resets is not None or self.masks.cuts is not None:
                with self.each_row() as row:
                    code.clear(self.slot(row, Slot.ZEROS), 4 * layout.memory.size("state"))
                self.store_states(Slot.ZEROS, d_reset_to or {})
            with code.loop(0, windows) as done:
                start = (windows - 1 - done) * plan.window
                stop = code.minimum(start + plan.window, plan.steps)
                self.load_states(Slot.STATE, checkpoints, start)
                entries = self.list_entries(start, stop, zeroed)
                self._link_cotangents(start, stop, entries)
                with code.when(entries):
                    self.run_in_order([layout.replay], start, stop, entries)
                    self.run_at_once(layout.before, 0, entries)
                    self.run_in_order(layout.during, start, stop, entries, descending=True)
                    self.run_at_once(layout.after, 0, entries)
                if d_reset_to:
                    self._link_cotangents(start, stop, entries, d_reset_to)
                self.end_in(Slot.D_STATE)
                # The first window writes the gradients even if it is all padding. Later ones add to them.
                with code.when((entries > 0) | (begun.value == 0)):
                    self._add_weight_gradients(d_weights, entries, begun.value)
                    begun.value = 1
                if d_xs is not None:
                    self._write_input_gradients(d_xs, entries)
            self.store_states(Slot.D_STATE, d_initial)

    def finish(self, results: Any, member: Int, part: Int) -> None:
        others = self.plan.groups - 1
        for name, total in results[1].items():
            size = math.prod(self.shape(name))
            first, stop = part * size // self.plan.parts, (part + 1) * size // self.plan.parts
            sums = total[member] + 4 * first
            with self.code.loop(member * others, (member + 1) * others) as other:
                self.code.add_floats(sums, sums, results[2][name][other] + 4 * first, stop - first)

    def _link_cotangents(self, start: Int, stop: Int, entries: Int, d_reset_to: Any = None) -> None:
        """Completes the records. Once the window has run, a second walk adds up what reaches `reset_to`."""
        code, entry = self.code, Variable(self.code, entries)

        def real() -> None:
            entry.value -= 1
            self.link(row, entry.value, ("d_next", "d_previous"), Slot.D_STATE, self.layout.lasting_cotangent)

        def cut() -> None:
            self.set_latest(row, self.slot(row, Slot.ZEROS))

        def reset() -> None:
            for d_part, total, width in self.each_part(self.latest(row), d_reset_to or {}, row.number):
                code.add_floats(total, total, d_part, width)
            cut()

        self.start_from(Slot.D_STATE)
        with code.loop(start, stop) as step, self.each_row(stop - 1 - (step - start), descending=True) as row:
            self.real_or_padding(row, real, lambda: None)
            self.when_set(self.masks.resets, row, reset)
            self.when_set(self.masks.cuts, row, cut)

    def _add_weight_gradients(self, totals: dict[str, Int], entries: Int, begun: Int) -> None:
        """Each is a transposed left side times cotangents. For a vector, that left side is a row of ones."""
        code, layout, pitch = self.code, self.layout, self.layout.memory.pitch("window")
        products = [
            (name, matrices.Left(self._in_window(rows), 4, pitch), d) for name, rows, d in layout.uses
        ]
        ones = matrices.Left(code.table(FLOAT, [1.0]), 0, 0)
        products += [(name, ones, place) for name, place in layout.d_vectors.items()]
        if self.operands.kernel is not None and "kernel" in totals:
            self.gather_inputs(entries, pairs=False)
            products.append(
                ("kernel", matrices.Left(self.scratch.inputs, 4, self.plan.in_pitch), layout.d_projection)
            )
        for index, (name, left, place) in enumerate(products):
            if name in totals:
                *rows, columns = self.shape(name)
                add = 1 if name in [earlier for earlier, _, _ in products[:index]] else begun
                sizes = rows[0] if rows else 1, columns // layout.blocks(name)[0], entries
                with self.each_block(name) as block:
                    right = matrices.in_place(code, self._in_window(place) + block.column, pitch)
                    out = matrices.Result(totals[name] + block.column, 4 * columns, add)
                    matmul.multiply(
                        code, self.job, sizes, left._replace(address=left.address + block.row), right, out
                    )

    def _write_input_gradients(self, d_xs: Int, entries: Int) -> None:
        """They take the place of the window's inputs, and are copied out from there."""
        left = matrices.Left(
            self._in_window(self.layout.d_projection_factor), self.layout.memory.pitch("window")
        )
        self.multiply("kernel", entries, left, matrices.Result(self.scratch.inputs, self.plan.in_pitch))
        self.each_input(entries, d_xs, 4, lambda d_x, to: self.code.copy(to, d_x, 4 * self.plan.in_features))

    def _in_window(self, place: Place) -> Int:
        return self.scratch.window + 4 * place.offset
