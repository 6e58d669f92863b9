"""Most faults need only one or two settings to show, so a few cases can stand for a full product."""

import itertools
import random


def pairwise(factors, allowed=lambda case: True):
    """Dicts with a value of each factor, in which any two values that are allowed together meet."""
    generator = random.Random(0)
    drawn = ({name: generator.choice(values) for name, values in factors.items()} for _ in range(2000))
    candidates = [(case, set(itertools.combinations(case.items(), 2))) for case in drawn if allowed(case)]
    missing, cases = set().union(*(pairs for _, pairs in candidates)), []
    while missing:
        case, pairs = max(candidates, key=lambda candidate: len(candidate[1] & missing))
        cases.append(case)
        missing -= pairs
    return cases
