"""Tests of `rnnkit.testing`."""
