"""Tests of `rnnkit.layers`."""
