"""Tests of `rnnkit.linen`."""
