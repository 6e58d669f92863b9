"""Says which cases a suite runs: its layers, and the shapes that are drawn for them."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

import rnnkit
from benchmarks.report import Measurement
from benchmarks.workloads import Form, Shape

BUDGET = 2e9
"""The most work that a drawn case may have. Flax trains on that much in about a second on two cores."""


class Case(NamedTuple):
    layer: str
    """The name of a cell, which may follow a word for its form, as in "ragged GRU" or "stacked LSTM"."""
    shape: Shape
    rounds: int
    peers: frozenset[str]

    def __str__(self) -> str:
        return f"{self.layer} {self.shape}"

    @property
    def cell(self) -> str:
        return self.layer.split()[-1]

    @property
    def form(self) -> Form:
        if self.layer.startswith("ragged"):
            return Form(bidirectional=True, lengths=self.shape.lengths())
        return Form(layers=2 if self.layer.startswith("stacked") else 1)

    def rnn(self, **options: Any) -> rnnkit.RNN:
        form = {"num_layers": self.form.layers, "bidirectional": self.form.bidirectional}
        return getattr(rnnkit, self.cell)(self.shape.width, **form | options)


@dataclasses.dataclass(frozen=True)
class Suite:
    """A measurement, and the cases that it is made on. Each pair is the range of a size."""

    measure: Callable[[Case], Iterable[Measurement]]
    count: int = 8
    layers: tuple[str, ...] = "LSTM", "GRU"
    steps: tuple[int, int] = 10, 2000
    batch: tuple[int, int] = 1, 128
    inputs: tuple[int, int] = 16, 1024
    width: tuple[int, int] = 16, 1024
    cost: float = 1
    """How many times the work of one layer a case does. The budget is divided by this."""
    shapes: tuple[Shape, ...] = ()
    """If there are any, they take the place of a draw."""

    def draw(self, count: int, seed: int, budget: float = BUDGET) -> Iterator[Shape]:
        """Each size is log-uniform in its range. T is then shortened to fit the budget, if it can be.

        The draw is a Latin hypercube: each of `count` equal parts of a range gets one shape, so that even a
        small draw has narrow and wide layers, and few and many rows.
        """
        rng = np.random.default_rng(seed)
        parts = np.stack([rng.permutation(count) for _ in Shape._fields], axis=1)
        low, high = np.log([self.steps, self.batch, self.inputs, self.width]).T
        logs = low + (high - low) * (parts + rng.random(parts.shape)) / count
        for steps, batch, inputs, width in np.exp(logs).round().astype(int).tolist():
            # The 16 stands for passing over the weights, and the 64 for passing over the activations.
            step_work = self.cost * (batch + 16) * (inputs + width) * (width + 64)
            yield Shape(int(np.clip(budget / step_work, self.steps[0], steps)), batch, inputs, width)

    def fixed(self, shape: Shape) -> Shape:
        """A named shape, with any size that this suite holds constant, such as B = 1."""
        ranges = zip(shape, (self.steps, self.batch, self.inputs, self.width), strict=True)
        return Shape(*(low if low == high else size for size, (low, high) in ranges))
