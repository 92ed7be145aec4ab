"""What tensor-core kernels are written in: register tiles, shared tiles, matmuls, copies and pipelines.

Nearly all inline PTX is here. `constants` and `smem_layout` import no Numba, so planning may use them.
"""
