"""Compile, cache and run CPU kernels. Only the compiler, which has a process of its own, imports Numba."""
