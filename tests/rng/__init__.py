"""Tests of `rnnkit.rng`."""
