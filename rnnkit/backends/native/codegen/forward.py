"""The forward kernel. For each window it does at once all that needs no state, such as the projection of the
inputs. Then it steps through the window, and lastly does at once all that only the outputs need.
"""

from typing import Any

from rnnkit.backends.interface import OUTPUT
from rnnkit.backends.native.codegen import matrices
from rnnkit.backends.native.codegen.builder import Int
from rnnkit.backends.native.codegen.windows import Slot, WindowKernel


class ForwardKernel(WindowKernel):
    """Takes `(operands, masks)`. Gives the results, and None or what the backward pass needs."""

    backward = False

    def run_group(self, arguments: Any, results: Any) -> None:
        code, plan, layout = self.code, self.plan, self.layout
        (final, outputs), kept = self.of_member(results)
        residuals, checkpoints = kept or (None, {})
        self.begin(residuals, "outputs", outputs)
        ys, width = self.sequences[area := ("outputs", OUTPUT)]
        with self.each_row_block():
            self.load_states(Slot.STATE, self.operands.state)
            with code.loop(0, plan.steps, plan.window) as start:
                stop = code.minimum(start + plan.window, plan.steps)
                self.store_states(Slot.STATE, checkpoints, start)
                entries = self.list_entries(start, stop, [(ys, layout.memory.format(area).size * width)])
                with code.when(entries):
                    if self.operands.kernel is not None:
                        self._project(entries)
                    self.run_at_once(layout.before, 0, entries)
                    self.run_in_order(layout.during, start, stop, entries)
                    self.run_at_once(layout.after, 0, entries)
                self.end_in(Slot.STATE)
            self.store_states(Slot.STATE, final)

    def _project(self, entries: Int) -> None:
        self.gather_inputs(entries, self.layout.paired)
        out = matrices.Result(
            self.scratch.window + 4 * self.layout.projection.offset, self.layout.memory.pitch("window")
        )
        self.multiply("kernel", entries, matrices.Left(self.scratch.inputs, self.plan.in_pitch), out)
