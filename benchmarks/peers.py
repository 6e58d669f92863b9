"""rnnkit against Flax and PyTorch: dense float32 layers, forward and training."""

import statistics
from collections.abc import Callable, Iterator

from benchmarks import timing
from benchmarks.contestants import LAYERS, Shape, with_flax, with_rnnkit, with_torch

FLAX_UNROLLS = 1, 4


def table(shapes: list[Shape], rounds: int) -> Iterator[list[str]]:
    """The header, a row for each case, and the summaries. Ratios above 1 are wins, but for memory."""
    yield [
        *("Cell", "T, B, in, H"),
        *("Training, ms", "Flax / ours", "PyTorch / ours", "Our memory / Flax's"),
        *("Forward, ms", "Flax / ours", "PyTorch / ours"),
    ]
    rows = []
    for cell in LAYERS:
        for shape in shapes:
            rows.append(_measure(cell, shape, True, rounds) + _measure(cell, shape, False, rounds)[:3])
            yield [cell, str(shape), *map(timing.show, rows[-1])]
    columns = list(zip(*rows, strict=True))
    mean = statistics.geometric_mean
    for label, speed, memory in (("Geometric mean", mean, mean), ("Worst", min, max)):
        summaries: list[Callable[..., float] | None] = [None, speed, speed, memory, None, speed, speed]
        values = (f(c) if f and None not in c else None for f, c in zip(summaries, columns, strict=True))
        yield [f"**{label}**", "", *map(timing.show, values)]


def _measure(cell: str, shape: Shape, train: bool, rounds: int) -> list[float | None]:
    ours = with_rnnkit(LAYERS[cell](shape.width), shape, train)
    flax = {f"flax {unroll}": with_flax(cell, shape, train, unroll) for unroll in FLAX_UNROLLS}
    torch = with_torch(cell, shape, train)
    times = timing.race({"ours": ours, **flax, **({"torch": torch} if torch else {})}, rounds)
    return [
        1e3 * statistics.median(times["ours"]),
        min(timing.ratio(times[name], times["ours"]) for name in flax),
        timing.ratio(times["torch"], times["ours"]) if torch else None,
        ours.temporary_bytes / min(variant.temporary_bytes for variant in flax.values()),
    ]
