"""Tests of the examples, at toy sizes."""
