"""Randomness that is addressed, not drawn in sequence."""
