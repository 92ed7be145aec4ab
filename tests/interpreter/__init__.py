"""Runs the PTX that ships on the CPU, in NumPy, and reports what would be a fault on a GPU."""

from tests.interpreter.device import HOPPER, InterpretedArray, InterpretedDevice
from tests.interpreter.fault import Fault

__all__ = ["HOPPER", "Fault", "InterpretedArray", "InterpretedDevice"]
