"""Compile, cache and launch kernels. Importing this package loads neither Numba nor CUDA."""
