"""The test suite. Its folders follow those of the package."""
