"""Finds the parts of CUDA that a GPU call needs, and says what to install when one is missing."""

from __future__ import annotations

import importlib
import re
import subprocess
import sys
from functools import cache
from types import ModuleType

INSTALL = "In a clone of fa-numba, run `pip install '.[cu13]'`, or `'.[cu12]'` if the driver is older than 580."
if sys.platform == "darwin":
    INSTALL = "macOS has no CUDA; pass NumPy arrays to use the CPU."
REINSTALL = "In a new environment and a clone of fa-numba, run `pip install '.[{extra}]'`."
_OLDEST_IN_CUDA_12 = (5, 0)


class MissingCudaError(RuntimeError):
    """A GPU call cannot run on this machine until `remedy` is followed."""

    def __init__(self, problem: str, remedy: str = INSTALL):
        super().__init__(problem, remedy)
        self.problem, self.remedy = problem, remedy

    def __str__(self) -> str:
        return f"{self.problem} {self.remedy}"


def import_cupy() -> ModuleType:
    return _imported("cupy", "CuPy, which holds the arrays on the GPU")


def _pathfinder() -> ModuleType:
    return _imported("cuda.pathfinder", "cuda-pathfinder, which finds the CUDA compiler")


def _imported(module: str, description: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingCudaError(f"{description}, cannot be imported.") from error


def find_ptxas() -> str:
    path = _pathfinder().find_nvidia_binary_utility("ptxas")
    if path is None:
        raise MissingCudaError("ptxas, which assembles the kernels, was not found.")
    return str(path)


def check_compiles_for(capability: tuple[int, int]) -> None:
    """Raises if the installed compiler has no target for a GPU. CUDA 13 dropped those under 7.5."""
    targets = _targets_of(find_ptxas())
    if capability in targets:
        return
    problem = "The installed CUDA compiler makes no code for compute capability {}.{}.".format(*capability)
    if capability < _OLDEST_IN_CUDA_12:
        raise MissingCudaError(problem, "Neither CUDA 12 nor 13 supports this GPU; pass NumPy arrays to use the CPU.")
    if capability < min(targets):
        raise MissingCudaError(problem, REINSTALL.format(extra="cu12"))
    raise MissingCudaError(problem, f"It needs the newest compiler. {REINSTALL.format(extra='cu13')}")


@cache
def _targets_of(ptxas: str) -> set[tuple[int, int]]:
    usage = subprocess.run([ptxas, "--help"], capture_output=True, text=True).stdout
    return {divmod(int(number), 10) for number in re.findall(r"'sm_(\d+)'", usage)}


def find_nvvm() -> str:
    try:
        return str(_pathfinder().load_nvidia_dynamic_lib("nvvm").abs_path)
    except RuntimeError as error:
        raise MissingCudaError("NVVM, which compiles the kernels, was not found.") from error
