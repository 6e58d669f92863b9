"""Measures rnnkit, alone and against other libraries. Run `python -m benchmarks --help`.

`comparison`, `options` and `randomness` are the suites of that command, and each makes a table. `hardware`,
which runs `paths`, and `reproducibility` are commands of their own. They all build on `workloads`, which
defines what is timed, `other_libraries`, which does the same work in each peer, and `timing`.
"""
