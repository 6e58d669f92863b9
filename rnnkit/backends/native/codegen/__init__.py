"""Builds the kernels as LLVM IR. Only this folder imports llvmlite, and it is loaded at first use.

| Module | Its job |
|---|---|
| `builder`, `compiler` | Writing IR from Python; turning it into machine code for this processor |
| `threads`, `matmul` | The library that all kernels share: XLA's entry point and pool; the matrix product |
| `expressions`, `elementwise`, `stages` | From a step program to vector loops over one row |
| `rows`, `forward`, `backward` | The loops over rows and time around those |
"""
