"""What each PTX instruction does. Importing a module adds its instructions to the table."""

from tools.ptx_interpreter.instructions import arithmetic, barriers, conversions, copies, matmuls, transfers, warps

__all__ = ["arithmetic", "barriers", "conversions", "copies", "matmuls", "transfers", "warps"]
