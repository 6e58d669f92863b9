"""Builds the kernels as LLVM IR. Only this folder imports llvmlite, and it is loaded at first use.

| Module | Its job |
|---|---|
| `builder`, `compiler` | Writing IR from Python; turning it into machine code for this processor |
| `ffi`, `threads` | The library that all kernels share: XLA's API and its pool |
| `matrices`, `tiles`, `matmul` | The rest of that library: the matrix product |
| `narrow` | Reading and writing 16-bit numbers |
| `tracing` | The step program, and which of its matmuls wait for the state |
| `expressions`, `complex`, `elementwise`, `stages` | From that program to vector loops over one row |
| `layout` | The order of a step's loops and matmuls, and where their arrays lie |
| `kernel`, `windows`, `forward`, `backward` | The tasks, and the loops over rows and time |
| `dropout` | The two small kernels that draw a mask and apply it |
"""
