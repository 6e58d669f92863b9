"""Tests of `rnnkit.core`."""
