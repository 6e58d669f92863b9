"""Turns the measurements of the "peers" suite into one table and one chart."""

import collections
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import timing


class Measurement(NamedTuple):
    work: str
    peer: str
    case: str
    ratio: float
    """The peer's cost over ours: above 1 is a win."""
    seconds: float | None = None

    def __str__(self) -> str:
        ours = f" ({1e3 * self.seconds:.3g} ms)" if self.seconds else ""
        return f"{self.case}: {self.work}{ours}; {self.peer} {self.ratio:.2f}"


def table(measurements: Iterable[Measurement]) -> Iterator[list[str]]:
    yield ["Work", "Peer", "Cases", "Mean", "Worst", "Losses", "Worst case: T, B, in, H"]
    for (work, peer), group in _grouped(measurements).items():
        ratios, worst = [m.ratio for m in group], min(group, key=lambda m: m.ratio)
        figures = map(timing.show, (statistics.geometric_mean(ratios), worst.ratio))
        losses = "" if "share" in work else str(sum(ratio < 1 for ratio in ratios))
        yield [work, peer, str(len(group)), *figures, losses, worst.case]


def chart(measurements: Iterable[Measurement], path: Path) -> None:
    """Draws a dot for each case, and a bar at each geometric mean."""
    from matplotlib.figure import Figure

    groups = {key: group for key, group in _grouped(measurements).items() if "share" not in key[0]}
    figure = Figure((9, 1 + 0.33 * len(groups)), layout="constrained")
    axes, rng = figure.add_subplot(), np.random.default_rng(0)
    axes.set_xscale("log", base=2)
    for row, group in enumerate(groups.values()):
        ratios = np.array([m.ratio for m in group])
        colours = np.where(ratios < 1, "tab:orange", "tab:blue")
        axes.scatter(ratios, row + rng.uniform(-0.2, 0.2, len(ratios)), 14, colours, alpha=0.7, linewidths=0)
        axes.vlines(statistics.geometric_mean(ratios), row - 0.4, row + 0.4, "black")
    axes.axvline(1, color="grey", linewidth=0.8)
    labels = [f"{work} | {peer.partition(',')[0]}".replace("`", "") for work, peer in groups]
    axes.set_yticks(range(len(groups)), labels)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.set(ylim=(len(groups) - 0.4, -0.6), xlabel="The peer's cost over rnnkit's. Orange: rnnkit loses.")
    figure.savefig(path, dpi=100)


def _grouped(measurements: Iterable[Measurement]) -> dict[tuple[str, str], list[Measurement]]:
    """Groups by work and peer, and keeps each peer's groups together."""
    groups = collections.defaultdict(list)
    for measurement in measurements:
        groups[measurement.work, measurement.peer].append(measurement)
    peers = [peer for _, peer in groups]
    return dict(sorted(groups.items(), key=lambda item: peers.index(item[0][1])))
