"""Names the back ends' kernels."""

from __future__ import annotations

from fa_numba.runtime.program import KernelSpec


def kernel_spec(builder: str, *settings: object) -> KernelSpec:
    """The kernel that `builder(*settings)` returns. A builder is named within `backends`: "hopper.forward:build"."""
    return KernelSpec(f"fa_numba.backends.{builder}", settings)
