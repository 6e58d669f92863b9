"""Times several functions in turns. Each runs in every round, so a noisy moment slows them all."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping

Run = Callable[[], object]
"""A function that returns only when its work is done."""

_WARM_SECONDS, _SAMPLE_SECONDS = 0.01, 0.02
_LONG_SECONDS = 0.05  # Beside a call that takes this long, cold caches and sleeping threads do not show.
_FEWEST_ROUNDS = 3


def race(contestants: Mapping[str, Run | list[Run]], rounds: int) -> dict[str, list[float]]:
    """Returns the seconds per call in each round. Slow work gets fewer rounds, but at least three.

    A list holds several ways to do the same work. Its result is that of the fastest way, and a way that is
    clearly slower drops out.
    """
    ways = {name: runs if isinstance(runs, list) else [runs] for name, runs in contestants.items()}
    times = {name: {run: list[float]() for run in runs} for name, runs in ways.items()}
    for runs in ways.values():
        for run in runs:
            run()
    names, deadline = list(ways), time.perf_counter() + rounds * len(ways) * 1.5 * _LONG_SECONDS
    for index in range(rounds):
        if index >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        first = index % len(names)
        for name in names[first:] + names[:first]:
            for run, samples in times[name].items():
                samples.append(_sample(run))
            limit = (1.2 if index else 2) * min(map(min, times[name].values()))
            times[name] = {run: samples for run, samples in times[name].items() if min(samples) <= limit}
    return {name: min(times[name].values(), key=statistics.median) for name in names}


def ratio(numerators: list[float], denominators: list[float]) -> float:
    """The median over rounds of the ratio within a round."""
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def wait_until_idle() -> None:
    """Waits, for a second at most, until the threads of the last library have stopped spinning."""
    pause = 0.01  # The system may count other threads' time no more often than this.
    for _ in range(100):
        start = time.process_time()
        time.sleep(pause)
        if time.process_time() - start < pause / 4:
            return


def _sample(run: Run) -> float:
    """The median time of a call, once this function's threads are awake and its data is in the caches."""
    wait_until_idle()
    first, *_ = _calls(run, _WARM_SECONDS)
    return first if first > _LONG_SECONDS else statistics.median(_calls(run, _SAMPLE_SECONDS))


def _calls(run: Run, seconds: float) -> list[float]:
    """Calls a function until so many seconds have passed, and returns the time of each call."""
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < seconds:
        run()
        marks.append(time.perf_counter())
    return [end - start for start, end in itertools.pairwise(marks)]
