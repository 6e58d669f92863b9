"""The forward kernel. It projects the real steps of a window at once, then steps through the window."""

from typing import Any

from rnnkit.backends.native.codegen import matmul
from rnnkit.backends.native.codegen.builder import Int, Variable
from rnnkit.backends.native.codegen.rows import Kernel, Row


class ForwardKernel(Kernel):
    """Takes `(operands, masks)`. Gives the results, and None or what the backward pass needs."""

    backward = False

    def run_group(self, arguments: Any, results: Any) -> None:
        code, plan = self.code, self.plan
        (final, outputs), kept = self.of_member(results)
        self._outputs = self.layout.signature.recurrence.output_parts(outputs)
        residuals, checkpoints = kept or (None, {})
        with self.each_block():
            with self.each_row() as row:
                self.load_state(self.area("state", row.local), self.operands.state, row.number)
            next_checkpoint = Variable(code, 0)
            with code.loop(0, plan.steps, plan.window) as start:
                stop, entry = code.minimum(start + plan.window, plan.steps), Variable(code, 0)
                self._project(start, stop)
                with code.loop(start, stop) as step:
                    if kept:
                        with code.when(step == next_checkpoint.value):
                            self._keep_states(checkpoints, step)
                            next_checkpoint.value = step + plan.interval
                    count = self._select(step)
                    self.run_step(step, count, entry.value, self.scratch.state, residuals, self._outputs)
                    entry.value += count
            with self.each_row() as row:
                self.store_state(self.area("state", row.local), final, row.number)

    def _project(self, start: Int, stop: Int) -> None:
        code, entries = self.code, Variable(self.code, 0)

        def gather() -> None:
            self.gather_input(row, entries.value, 4 * self.terms_and_columns("kernel")[0])
            entries.value += 1

        with code.loop(start, stop) as step, self.each_row(step) as row:
            self.real_or_padding(row, gather)
        inputs = matmul.Left(self.scratch.inputs, self.plan.in_pitch)
        out = matmul.Result(self.scratch.window, self.layout.memory.pitch("window"))
        self.multiply("kernel", entries.value, inputs, out)

    def _keep_states(self, checkpoints: dict[str, Int], step: Int) -> None:
        with self.each_row() as row:
            self.store_state(self.area("state", row.local), checkpoints, self.checkpoint_index(row, step))

    def _select(self, step: Int) -> Int:
        """Applies the resets, writes the outputs of padding, and gives the number of rows left to run."""
        count = Variable(self.code, 0)
        with self.each_row(step) as row:
            self.reset(row)
            state = self.area("state", row.local)
            self.real_or_padding(
                row,
                lambda: self.copy_state(self.select_real(row, count), state),
                lambda: self._skip(row, state),
            )
        return count.value

    def _skip(self, row: Row, state: Int) -> None:
        if self.layout.signature.recurrence.return_states:
            self.store_state(state, self._outputs, self.sequence_index(row))
        else:
            size = 4 * self.layout.widths["h"]
            self.code.clear(self._outputs["h"] + self.sequence_index(row) * size, size)
