"""Oracles, helpers and programs that tests share. It holds no tests."""
