"""Turns measurements into Markdown tables and a chart."""

import collections
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Measurement(NamedTuple):
    work: str
    baseline: str
    case: str
    value: float
    """A ratio, unless it has a unit."""
    seconds: float | None = None
    """The time that rnnkit took."""
    unit: str = ""

    def __str__(self) -> str:
        ours = f" ({1e3 * self.seconds:.3g} ms)" if self.seconds else ""
        return f"{self.work}{ours}; {self.baseline}: {_show(self.value, self.unit)}"


def summary(measurements: Iterable[Measurement], costs: bool = False) -> Iterator[list[str]]:
    """A row for each work and baseline. The worst value is the least, or for `costs` the greatest."""
    yield ["Work", "Baseline" if costs else "Peer", "Cases", "Mean", "Worst", "Worst case: T, B, in, H"]
    for (work, baseline), group in _grouped(measurements).items():
        worst = (max if costs else min)(group, key=lambda m: m.value)
        mean = (statistics.fmean if worst.unit else statistics.geometric_mean)([m.value for m in group])
        figures = (_show(value, worst.unit) for value in (mean, worst.value))
        yield [work, baseline, str(len(group)), *figures, worst.case]


def grid(measurements: Iterable[Measurement]) -> Iterator[list[str]]:
    """A row for each work and case, and a column for each baseline."""
    cells = {(m.work, m.case, m.baseline): _show(m.value, m.unit) for m in measurements}
    columns = list(dict.fromkeys(key[2] for key in cells))
    yield ["Work", "Case", *columns]
    for row in dict.fromkeys(key[:2] for key in cells):
        yield [*row, *(cells.get((*row, column), "") for column in columns)]


def markdown(rows: Iterable[list[str]]) -> str:
    header, *body = rows
    first, *rest = (f"| {' | '.join(row)} |" for row in (header, *body))
    return "\n".join([first, "|---" * len(header) + "|", *rest])


def chart(measurements: Iterable[Measurement], path: Path) -> None:
    """Draws a dot for each case, and a bar at each geometric mean."""
    from matplotlib.figure import Figure

    groups = {key: group for key, group in _grouped(measurements).items() if "peak" not in key[1]}
    figure = Figure((9, 1 + 0.33 * len(groups)), layout="constrained")
    axes, rng = figure.add_subplot(), np.random.default_rng(0)
    axes.set_xscale("log", base=2)
    for row, group in enumerate(groups.values()):
        ratios = np.array([m.value for m in group])
        colours = np.where(ratios < 1, "tab:orange", "tab:blue")
        axes.scatter(ratios, row + rng.uniform(-0.2, 0.2, len(ratios)), 14, colours, alpha=0.7, linewidths=0)
        axes.vlines(statistics.geometric_mean(ratios), row - 0.4, row + 0.4, "black")
    axes.axvline(1, color="grey", linewidth=0.8)
    labels = [f"{work} | {peer}".replace("`", "") for work, peer in groups]
    axes.set_yticks(range(len(groups)), labels)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.set(ylim=(len(groups) - 0.4, -0.6), xlabel="The peer's cost over rnnkit's. Orange: rnnkit loses.")
    figure.savefig(path, dpi=100)


def _show(value: float, unit: str) -> str:
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}".strip()


def _grouped(measurements: Iterable[Measurement]) -> dict[tuple[str, str], list[Measurement]]:
    """Groups by work and baseline, and keeps each baseline's groups together."""
    groups = collections.defaultdict(list)
    for measurement in measurements:
        groups[measurement.work, measurement.baseline].append(measurement)
    peers = [peer for _, peer in groups]
    return dict(sorted(groups.items(), key=lambda item: peers.index(item[0][1])))
