"""Tests of the examples and the benchmarks, at toy sizes."""
