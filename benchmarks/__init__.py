"""Races rnnkit against its peers. Run `python -m benchmarks --help`."""
