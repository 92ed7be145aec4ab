"""`fa-numba doctor`: what a GPU call needs, whether this machine has it, and how to get it."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections.abc import Callable
from importlib import metadata

import numpy as np
import typer

from fa_numba.backends.helpers import plan as helpers
from fa_numba.runtime import cache_files, kernel_cache
from fa_numba.runtime.executable import Executable
from fa_numba.runtime.program import Program
from fa_numba.runtime.tensor import Tensor
from fa_numba.runtime.toolkit import INSTALL, REINSTALL, MissingCudaError, find_nvvm, find_ptxas, import_cupy


def doctor() -> None:
    """Check the GPU, the driver, the compiler and the kernel cache. The exit status is 1 if any has a problem."""
    has_gpu, has_cupy, has_compiler = _report("GPU", _gpus), _report("CuPy", _cupy), _report("compiler", _compiler)
    ready = has_gpu and has_cupy and has_compiler and _report("driver", _driver) and _report("kernel", _kernel)
    has_cache = _report("cache", _cache)
    typer.echo("GPU calls are ready." if ready else "GPU calls will fail. NumPy arrays work, on the CPU.")
    if not (ready and has_cache):
        raise typer.Exit(1)


def _report(subject: str, check: Callable[[], str]) -> bool:
    """Runs a check, and prints its finding or its problem and remedy. Returns whether it passed."""
    try:
        finding = check()
    except MissingCudaError as error:
        problem, remedy = error.problem, error.remedy
    except (RuntimeError, OSError, ImportError, subprocess.SubprocessError) as error:
        problem, remedy = str(error), f"The CUDA packages are missing, or do not match each other. {INSTALL}"
    else:
        typer.echo(f"ok       {subject:9}{finding}")
        return True
    typer.echo(f"problem  {subject:9}{problem}\n{'':18}{remedy}")
    return False


def _gpus() -> str:
    from fa_numba.runtime.driver import card_of, gpu_count

    cards = map(card_of, range(gpu_count()))
    return "; ".join(f"{card.name} (sm_{card.capability[0]}{card.capability[1]})" for card in cards)


def _cupy() -> str:
    return import_cupy().__version__


def _compiler() -> str:
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("numba", "numba-cuda"))
    return "{}, ptxas {}.{}, NVVM at {}".format(versions, *_ptxas_version(), find_nvvm())


def _ptxas_version() -> tuple[int, ...]:
    banner = subprocess.run([find_ptxas(), "--version"], capture_output=True, text=True, check=True).stdout
    return tuple(map(int, re.findall(r"release (\d+)\.(\d+)", banner)[0]))


def _driver() -> str:
    from fa_numba.runtime.driver import cuda_version

    (major, minor), needed = cuda_version(), _ptxas_version()[0]
    if major < needed:
        problem = f"It runs CUDA {major}.{minor}, but the compiler makes code for CUDA {needed}."
        raise MissingCudaError(problem, f"Update the driver, or use CUDA 12. {REINSTALL.format(extra='cu12')}")
    return f"CUDA {major}.{minor}"


def _kernel() -> str:
    from fa_numba.runtime.cupy_device import cupy_device

    device, dtype = cupy_device(0), np.dtype(np.float32)
    helpers.fill(program := Program(device.card), Tensor.compact("ones", dtype, (64,)), 1)
    ones, address = device.empty((64,), dtype)
    Executable(program, device, ["ones"])((address,))
    if not (device.download(ones) == 1).all():
        raise RuntimeError("A small kernel gave a wrong result.")
    return f"a small one ran on {device}"


def _cache() -> str:
    folder = cache_files.folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        problem = f"{folder} cannot be written ({error.strerror}), so every process compiles its kernels anew."
        raise MissingCudaError(problem, "Set FA_NUMBA_CACHE_DIR to a folder that you can write.") from error
    sizes = [path.stat().st_size for path in folder.glob(f"*{kernel_cache.SUFFIX}")]
    return f"{len(sizes)} kernels, {sum(sizes) / 1e6:.1f} MB, in {folder}"
