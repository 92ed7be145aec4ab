"""`fa-numba doctor`: what a GPU call needs, whether this machine has it, and whether the kernels are right on it."""

from __future__ import annotations

import platform
import re
import subprocess
import tempfile
from collections.abc import Callable
from importlib import metadata

import typer

from fa_numba import __version__
from fa_numba.cli.trials import run_trials
from fa_numba.runtime import cache_files, kernel_cache
from fa_numba.runtime.device import Device
from fa_numba.runtime.toolkit import (
    INSTALL,
    REINSTALL,
    MissingCudaError,
    check_compiles_for,
    find_nvvm,
    find_ptxas,
    import_cupy,
)


def doctor() -> None:
    """Check the GPU, the driver, the compiler, the cache and the kernels. The exit status is 1 if any has a problem."""
    typer.echo(f"fa-numba {__version__}, Python {platform.python_version()}, {platform.platform()}")
    has_gpu, has_cupy, has_compiler = _report("GPU", _gpus), _report("CuPy", _cupy), _report("compiler", _compiler)
    ready = has_gpu and has_cupy and has_compiler and _report("driver", _driver) and _report("trials", _target)
    has_cache = _report("cache", _cache)
    if not ready:
        typer.echo("GPU calls will fail. NumPy arrays work, on the CPU.")
    if not (ready and report_trials(_first_gpu()) and has_cache):
        raise typer.Exit(1)


def report_trials(device: Device) -> bool:
    """Prints a line for each trial as it ends, so that a hang shows where it was. Returns whether all passed."""
    typer.echo(f"\n{'':9}{'forward + backward':27}{'batch x queries x keys':52}largest error / largest value")
    failures = 0
    for trial, kernels, finding, has_passed in run_trials(device):
        typer.echo(f"{'ok' if has_passed else 'problem':9}{kernels:26} {trial!s:51} {finding}")
        failures += not has_passed
    advice = "Do not rely on this GPU's results. Please report it as a bug, with all of this output."
    typer.echo(f"\n{failures} of the trials failed. {advice}" if failures else "\nGPU calls are ready.")
    return not failures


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
    return f"{import_cupy().__version__}, NumPy {metadata.version('numpy')}"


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


def _target() -> str:
    card = _first_gpu().card
    check_compiles_for(card.capability)
    return f"on GPU 0, with {card.multiprocessors} multiprocessors and {card.shared_bytes // 1024} KiB of shared memory"


def _first_gpu() -> Device:
    from fa_numba.runtime.cupy_device import cupy_device

    return cupy_device(0)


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
