"""A digest of everything, besides its settings and argument types, that decides what a kernel compiles to."""

from __future__ import annotations

import hashlib
import sys
from functools import cache
from importlib import metadata, util
from pathlib import Path

from fa_numba.runtime.toolkit import find_ptxas

_PACKAGE = Path(__file__).parents[1]
_SHARED_SOURCE = (
    "algorithm/**/*.py",
    "hardware/**/*.py",
    "runtime/arguments.py",
    "runtime/compiler.py",
    "runtime/numba_compat.py",
    "runtime/program.py",
    "runtime/tensor.py",
)
_DISTRIBUTIONS = ("numba", "numba-cuda", "llvmlite", "nvidia-nvvm", "nvidia-cuda-nvcc", "nvidia-cuda-nvcc-cu12")


def fingerprint(builder: str) -> str:
    """Covers the tools, the source that all kernels share, the builder's folder, and its back end's above it."""
    return _first_seen(_folder_of(builder))


def is_unchanged(builder: str) -> bool:
    """False once the source has been edited under this process, which may then hold either version of it."""
    return fingerprint(builder) == _digest(_folder_of(builder), _shared_digest())


@cache
def _first_seen(folder: Path) -> str:
    return _digest(folder, _shared_first_seen())


@cache
def _shared_first_seen() -> str:
    return _shared_digest()


def _shared_digest() -> str:
    return _hash_files([path for pattern in _SHARED_SOURCE for path in _PACKAGE.glob(pattern)])


def _digest(folder: Path, shared: str) -> str:
    folders = [folder, folder.parent] if folder.parent.parent == _PACKAGE / "backends" else [folder]
    return f"{_tools()} {shared} {_hash_files([path for each in folders for path in each.glob('*.py')])}"


def _hash_files(paths: list[Path]) -> str:
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sorted(paths))).hexdigest()


@cache
def _folder_of(builder: str) -> Path:
    """Found without importing the module, which would import Numba."""
    name = builder.partition(":")[0]
    if name in sys.modules:
        return Path(str(sys.modules[name].__file__)).parent
    if (spec := util.find_spec(name)) is None:
        raise ModuleNotFoundError(f"no module holds the kernel {builder}")
    return Path(str(spec.origin)).parent


@cache
def _tools() -> str:
    """The size of ptxas tells apart system toolkits, which have no version here, and costs less than running it."""
    versions = [found.version for name in _DISTRIBUTIONS for found in metadata.distributions(name=name)]
    return repr((sys.version_info[:2], versions, Path(find_ptxas()).stat().st_size))
