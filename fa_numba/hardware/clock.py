"""The GPU's clocks, as a source of entropy."""

from __future__ import annotations

from fa_numba.dsl.structs import intrinsic
from fa_numba.dsl.values import I32, Value, ptx


@intrinsic
def clocks() -> tuple[Value, Value]:
    """The low words of the GPU's nanosecond timer, which is coarse, and of this multiprocessor's cycle counter."""
    (nanoseconds,), (cycles,) = (ptx(f"mov.u32 $0, %{name};", outputs=[I32]) for name in ("globaltimer_lo", "clock"))
    return nanoseconds, cycles
