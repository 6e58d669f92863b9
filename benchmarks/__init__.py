"""Measures rnnkit, alone and against other libraries. Run `python -m benchmarks --help`.

`comparison`, `options`, `models` and `reinforcement` hold the suites of that command. `cases` draws their
shapes, and `report` makes the tables. `hardware`, which runs `paths`, and `reproducibility` are commands of
their own. They build on `workloads`, which defines what is timed, `other_libraries` and `onnx_runtimes`,
which do the same work in each peer, `peak`, which measures the processor, and `timing`.
"""
