"""Tests of `rnnkit.cells`."""
