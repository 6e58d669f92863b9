"""Tests of `rnnkit.nnx`."""
