"""Tests of `rnnkit.convert`. Each file is named for its framework, which also serves as its oracle."""
