"""The language that the kernels are written in. Only this package touches LLVM or Numba's extension interface."""
