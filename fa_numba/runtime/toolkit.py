"""Finds the parts of CUDA that a GPU call needs, and says what to install when one is missing."""

from __future__ import annotations

import importlib
from types import ModuleType

from cuda import pathfinder

INSTALL = "Run `pip install 'fa-numba[cu13]'`, or `pip install 'fa-numba[cu12]'` if the driver is older than 580."


class MissingCudaError(RuntimeError):
    """A GPU call cannot run on this machine until `remedy` is followed."""

    def __init__(self, problem: str, remedy: str = INSTALL):
        super().__init__(problem, remedy)
        self.problem, self.remedy = problem, remedy

    def __str__(self) -> str:
        return f"{self.problem} {self.remedy}"


def import_cupy() -> ModuleType:
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        raise MissingCudaError("CuPy, which holds the arrays on the GPU, cannot be imported.") from error


def find_ptxas() -> str:
    path = pathfinder.find_nvidia_binary_utility("ptxas")
    if path is None:
        raise MissingCudaError("ptxas, which assembles the kernels, was not found.")
    return str(path)


def find_nvvm() -> str:
    try:
        return str(pathfinder.load_nvidia_dynamic_lib("nvvm").abs_path)
    except RuntimeError as error:
        raise MissingCudaError("NVVM, which compiles the kernels, was not found.") from error
