"""What the back ends share while they plan. Nothing here imports Numba."""
