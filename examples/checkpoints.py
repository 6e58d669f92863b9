"""Orbax checkpoints of one training run, which no other run can resume or overwrite."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import inputs
import orbax.checkpoint as ocp


class Checkpoints:
    """The newest two checkpoints in a directory.

    Orbax writes under a temporary name, renames, and only then drops the oldest. So wherever a run is killed,
    the newest checkpoint is whole.

    Args:
        directory: It is made if need be. All processes of a run must see the same one.
        run: Everything that decides the run's result, as JSON values, under names that its user knows.
    """

    def __init__(self, directory: Path, run: dict[str, Any]) -> None:
        self.directory, self.run = directory, run
        options = ocp.CheckpointManagerOptions(
            max_to_keep=2, step_prefix="step", enable_async_checkpointing=False
        )
        try:
            directory.mkdir(parents=True, exist_ok=True)  # Orbax would accept a file, until the first save.
            self.manager = ocp.CheckpointManager(directory.resolve(), options=options)
        except (OSError, ValueError) as error:
            inputs.fail(f"cannot keep checkpoints in {directory}: {error}")

    def resume(self, start: Callable[[], Any]) -> tuple[int, Any]:
        """The steps done, and the state after them. `start` makes that of step 0, on the devices to use."""
        step = self.manager.latest_step()
        if step is None:
            return 0, start()
        # A run that names no cell has an LSTM.
        saved = {"--cell": "lstm"} | self._restore(step, run=ocp.args.JsonRestore())["run"]
        if changes := [
            f"{name} was {saved.get(name)} and is now {value}"
            for name, value in self.run.items()
            if saved.get(name) != value
        ]:
            inputs.fail(
                f"{self.directory} holds another run: {', '.join(changes)}. "
                "Repeat that run's text and options, or choose another --checkpoint-dir"
            )
        return step, self._restore(step, state=ocp.args.StandardRestore(start()))["state"]

    def save(self, step: int, state: Any) -> None:
        items = ocp.args.Composite(run=ocp.args.JsonSave(self.run), state=ocp.args.StandardSave(state))
        try:
            self.manager.save(step, args=items, force=True)
        except (OSError, ValueError) as error:
            inputs.fail(f"cannot save step {step} in {self.directory}: {error}")

    def _restore(self, step: int, **items: Any) -> Any:
        try:
            return self.manager.restore(step, args=ocp.args.Composite(**items))
        except Exception as error:  # Orbax reports damage under many types, plain Exception among them.
            path = self.directory / f"step_{step}"
            inputs.fail(f"cannot resume from {path}; move it elsewhere to go on without it: {error!s:.200}")
