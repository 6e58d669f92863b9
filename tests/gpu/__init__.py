"""Checks that need a GPU (`check_device.py`), or the CUDA compilers of the `cross-compile` extra.

pytest collects the `compile_*.py` files only by name:

    python run.py test --extras test,cross-compile tests/gpu/compile_cudnn.py
"""
