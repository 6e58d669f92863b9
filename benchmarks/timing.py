"""Times several functions in turns. Each runs in every round, so a noisy moment slows them all."""

import statistics
import time
from collections.abc import Callable, Mapping

_SAMPLE_SECONDS = 0.03
_SETTLE_SECONDS = 0.02  # The threads of the previous function stop spinning in this time.


def race(functions: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Returns the seconds per call in each round. A function must return only when its work is done."""
    calls = {}
    for name, run in functions.items():
        run()
        calls[name] = max(1, round(_SAMPLE_SECONDS / _seconds_per_call(run, 1)))
    names, times = list(functions), {name: list[float]() for name in functions}
    for index in range(rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(_SETTLE_SECONDS)
            times[name].append(_seconds_per_call(functions[name], calls[name]))
    return times


def ratio(numerators: list[float], denominators: list[float]) -> float:
    """The median over rounds of the ratio within a round."""
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def show(value: float | None) -> str:
    return "" if value is None else f"{value:.{1 if value >= 10 else 2}f}"


def _seconds_per_call(run: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls
