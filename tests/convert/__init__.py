"""Tests of `rnnkit.convert`."""
