"""The backward kernel. For each window, from last to first, it replays the states from the kept activations,
steps back through the window, and then forms the window's weight and input gradients at once.
"""

import math
from typing import Any

from rnnkit.backends.native.codegen import matmul
from rnnkit.backends.native.codegen.builder import FLOAT, Int, Variable
from rnnkit.backends.native.codegen.expressions import Place
from rnnkit.backends.native.codegen.rows import Kernel, Row


class BackwardKernel(Kernel):
    """Takes `(operands, masks, kept, d_results)`.

    Gives the cotangents of the state, of `reset_to`, of `xs` unless that is None, and of the weights that are
    wanted, by name. The first group writes those. Each other has partial sums of its own, the fifth result.
    """

    backward = True

    def run_group(self, arguments: Any, results: Any) -> None:
        code, plan = self.code, self.plan
        (self._residuals, self._checkpoints), (d_final, d_outputs) = self.of_member(arguments[2:])
        self._d_outputs = self.layout.signature.recurrence.output_parts(d_outputs)
        d_initial, self._d_reset_to, d_xs, d_weights = self.of_member(results[:4])
        other = self.member * (plan.groups - 1) + self.group - 1
        d_weights = {
            name: code.select(self.group, results[4][name][other], own) for name, own in d_weights.items()
        }
        begun, windows = Variable(code, 0), (plan.steps + plan.window - 1) // plan.window
        with self.each_block():
            with self.each_row() as row:
                self.load_state(self._d_state(row), d_final, row.number)
                for _, total, width in self.each_part(self._d_state(row), self._d_reset_to or {}, row.number):
                    code.clear(total, 4 * width)
            with code.loop(0, windows) as done:
                start = (windows - 1 - done) * plan.window
                stop = code.minimum(start + plan.window, plan.steps)
                entries = self._replay(start, stop, gather="kernel" in d_weights)
                entry = Variable(code, entries)
                with code.loop(start, stop) as forwards:
                    step = stop - 1 - (forwards - start)
                    count = self._select(step)
                    entry.value -= count
                    self.run_step(step, count, entry.value, self.scratch.d_state, self._residuals, None)
                    self._stop_at_resets_and_cuts(step)
                # The first window writes the gradients even if it is all padding. Later ones add to them.
                with code.when((entries > 0) | (begun.value == 0)):
                    self._add_weight_gradients(d_weights, entries, begun.value)
                    begun.value = 1
                if d_xs is not None:
                    self._write_input_gradients(d_xs, start, stop, entries)
            with self.each_row() as row:
                self.store_state(self._d_state(row), d_initial, row.number)

    def finish(self, results: Any, member: Int, part: Int) -> None:
        others = self.plan.groups - 1
        for name, total in results[3].items():
            size = math.prod(self.shape(name))
            first, stop = part * size // self.plan.parts, (part + 1) * size // self.plan.parts
            sums = total[member] + 4 * first
            with self.code.loop(member * others, (member + 1) * others) as other:
                self.code.add_floats(sums, sums, results[4][name][other] + 4 * first, stop - first)

    def _d_state(self, row: Row) -> Int:
        return self.scratch.d_state + row.local * self.layout.memory.pitch("state")

    def _replay(self, start: Int, stop: Int, gather: bool) -> Int:
        """Fills a "window" area for each real step, and gives their number."""
        entries = Variable(self.code, 0)

        def advance() -> None:
            areas: Any = {"state": self.area("state", row.local)}
            areas["window"] = self.area("window", entries.value)
            self.copy_state(areas["window"], areas["state"])
            self.write_stage(self.layout.replay, row, areas, self._residuals, None)
            if gather:
                self.gather_input(row, entries.value, 4 * self.plan.in_features)
            entries.value += 1

        with self.each_row() as row:
            index = self.checkpoint_index(row, start)
            self.load_state(self.area("state", row.local), self._checkpoints, index)
        with self.code.loop(start, stop) as step, self.each_row(step) as row:
            self.reset(row)
            self.real_or_padding(row, advance)
        return entries.value

    def _select(self, step: Int) -> Int:
        """Adds the outputs' cotangents to the state's, and gives the number of rows to run."""
        code, count = self.code, Variable(self.code, 0)

        def add_outputs(area: Int) -> None:
            for total, d_output, width in self.each_part(area, self._d_outputs, self.sequence_index(row)):
                code.add_floats(total, total, d_output, width)

        def real() -> None:
            add_outputs(self._d_state(row))
            self.copy_state(self.select_real(row, count), self._d_state(row))

        def padding() -> None:
            if self.layout.signature.recurrence.return_states:
                add_outputs(self._d_state(row))

        with self.each_row(step) as row:
            self.real_or_padding(row, real, padding)
        return count.value

    def _stop_at_resets_and_cuts(self, step: Int) -> None:
        def cut() -> None:
            self.code.clear(self._d_state(row), 4 * self.layout.memory.size("state"))

        def reset() -> None:
            for d_part, total, width in self.each_part(self._d_state(row), self._d_reset_to, row.number):
                self.code.add_floats(total, total, d_part, width)
            cut()

        if self.masks.resets is not None or self.masks.cuts is not None:
            with self.each_row(step) as row:
                self.when_set(self.masks.resets, row, reset)
                self.when_set(self.masks.cuts, row, cut)

    def _add_weight_gradients(self, totals: dict[str, Int], entries: Int, begun: Int) -> None:
        """Each is a transposed left side times cotangents. For a vector, that left side is a row of ones."""
        code, layout, pitch = self.code, self.layout, self.layout.memory.pitch("window")
        ones = matmul.Left(code.table(FLOAT, [1.0]), 0, 0)
        products = [("kernel", matmul.Left(self.scratch.inputs, 4, self.plan.in_pitch), layout.d_projection)]
        products += [(name, matmul.Left(self._in_window(rows), 4, pitch), d) for name, rows, d in layout.uses]
        products += [(name, ones, place) for name, place in layout.d_vectors.items()]
        for index, (name, left, place) in enumerate(products):
            if name in totals:
                *rows, columns = self.shape(name)
                add = 1 if name in [earlier for earlier, _, _ in products[:index]] else begun
                right = matmul.in_place(code, self._in_window(place), pitch)
                out = matmul.Result(totals[name], 4 * columns, add)
                matmul.multiply(code, self.job, (rows[0] if rows else 1, columns, entries), left, right, out)

    def _write_input_gradients(self, d_xs: Int, start: Int, stop: Int, entries: Int) -> None:
        """They take the place of the window's inputs, and are copied out from there."""
        code, plan, entry = self.code, self.plan, Variable(self.code, 0)
        rows, size = self._in_window(self.layout.d_projection_factor), 4 * plan.in_features
        left = matmul.Left(rows, self.layout.memory.pitch("window"))
        self.multiply("kernel", entries, left, matmul.Result(self.scratch.inputs, plan.in_pitch))

        def copy() -> None:
            code.copy(d_x, self.scratch.inputs + entry.value * plan.in_pitch, size)
            entry.value += 1

        with code.loop(start, stop) as step, self.each_row(step) as row:
            d_x = d_xs + self.sequence_index(row) * size
            self.real_or_padding(row, copy, lambda: code.clear(d_x, size))

    def _in_window(self, place: Place) -> Int:
        return self.scratch.window + 4 * place.offset
