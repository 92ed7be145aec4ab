"""Runs the PTX that ships on the CPU, in NumPy, and reports what would be a fault on a GPU."""

from tools.ptx_interpreter.device import HOPPER, InterpretedArray, InterpretedDevice
from tools.ptx_interpreter.fault import Fault

__all__ = ["HOPPER", "Fault", "InterpretedArray", "InterpretedDevice"]
