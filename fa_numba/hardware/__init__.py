"""The nouns that tensor-core kernels are written in: register tiles, shared tiles, matmuls and rings.

All inline PTX lives here. Only `values` and `staging` touch LLVM or Numba's extension interface.
"""
