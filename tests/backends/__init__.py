"""Tests of `rnnkit.backends`."""
