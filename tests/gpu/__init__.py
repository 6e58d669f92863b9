"""Checks that need a GPU, or the CUDA compilers. pytest collects them only by name."""
