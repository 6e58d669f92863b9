"""Tests of the benchmarks, at toy sizes. None asserts a time."""
