"""A digest of the source code and the tools that decide what a kernel compiles to.

It covers the builder's module, the compiler, and all that they import from fa_numba or from the builder's own package.
Comments, docstrings and layout do not count. A frozen program may have no source, and then keeps no kernel on disk.
"""

from __future__ import annotations

import ast
import hashlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata, util
from pathlib import Path
from typing import Any, NamedTuple

from fa_numba.runtime import cache_files
from fa_numba.runtime.toolkit import find_ptxas

GPU_COMPILER = "fa_numba.runtime.compiler"
_DISTRIBUTIONS = ("numba", "numba-cuda", "llvmlite", "nvidia-nvvm", "nvidia-cuda-nvcc", "nvidia-cuda-nvcc-cu12")


class _Source(NamedTuple):
    text: bytes
    digest: str
    imports: list[str]  # "module", or "module:member", whose member may be a module too


def fingerprint(builder: str) -> str:
    """The digest for a GPU kernel's builder, "package.module:function"."""
    return repr((_tools(), source_fingerprint(builder, GPU_COMPILER)))


def source_fingerprint(builder: str, compiler: str) -> str:
    """The packages' versions, and each module's digest as this process first saw it. `compiler` is a module."""
    digests = sorted((module, source.digest) for module, source in _sources(builder, compiler).items())
    return repr((_versions(), digests))


def is_unchanged(builder: str, compiler: str) -> bool:
    """Whether the source is there, and as this process first saw it. If not, the digest may be of other code."""
    sources = _sources(builder, compiler)
    has_source = {builder.partition(":")[0], compiler} <= sources.keys()
    return has_source and all(_file_of(module)[1] == source.text for module, source in sources.items())


@cache
def _sources(builder: str, compiler: str) -> dict[str, _Source]:
    """The sources of the builder, the compiler and their imports. They are parsed, as importing would load Numba."""
    first = builder.partition(":")[0]
    packages, found, pending = {"fa_numba", first.partition(".")[0]}, dict[str, _Source](), [first, compiler]
    while pending:
        module, _, member = pending.pop().partition(":")
        if module.partition(".")[0] in packages:
            module = f"{module}.{member}" if member and _read(f"{module}.{member}") else module
            if module not in found and (source := _read(module)):
                found[module] = source
                pending += source.imports
    return found


@cache
def _read(module: str) -> _Source | None:
    path, text = _file_of(module)
    if path is None:
        return None
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    # Parsing would be most of a first call's time when its kernels are on disk, so the outcome is kept there too.
    entry = cache_files.path_of(f"{_parser()} {package} {hashlib.sha256(text).hexdigest()}", ".source")
    if (found := cache_files.read(entry)) is None:
        cache_files.write(entry, found := (_parse(text, package), b""))
    return _Source(text, *found[0])


@cache
def _parser() -> str:
    return f"{sys.version} {hashlib.sha256(_file_of(__name__)[1]).hexdigest()}"


def _parse(text: bytes, package: str) -> tuple[str, list[str]]:
    """The last two fields of `_Source`."""
    tree, imports = ast.parse(text), list[str]()
    for statement in _strip_docstrings(tree):
        if isinstance(statement, ast.Import):
            imports += (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            parent = util.resolve_name("." * statement.level + (statement.module or ""), package)
            imports += (f"{parent}:{alias.name}" for alias in statement.names)
    return hashlib.sha256(ast.dump(tree, annotate_fields=False).encode()).hexdigest(), imports


def _strip_docstrings(node: Any) -> Iterator[ast.stmt]:
    """Removes a tree's docstrings, and yields all its other statements."""
    if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node, False) is not None:
        del node.body[0]
    for block in ("body", "orelse", "finalbody", "handlers", "cases"):
        for child in getattr(node, block, ()):
            yield child
            yield from _strip_docstrings(child)


def _file_of(module: str) -> tuple[Path | None, bytes]:
    """The path and the text of a module's source, if it has one. The package's loader can read a zip file too."""
    top, *rest = module.split(".")
    if (spec := util.find_spec(top)) is None:
        raise ModuleNotFoundError(f"no module named {top!r}")
    stems = [Path(folder, *rest) for folder in spec.submodule_search_locations or ()]
    paths = [path for stem in stems for path in (stem / "__init__.py", stem.with_suffix(".py"))]
    for path in paths if stems or rest else [Path(str(spec.origin)).with_suffix(".py")]:
        with suppress(OSError):
            return path, getattr(spec.loader, "get_data", lambda name: Path(name).read_bytes())(str(path))
    return None, b""


@cache
def _versions() -> tuple[Any, ...]:
    versions = (found.version for name in _DISTRIBUTIONS for found in metadata.distributions(name=name))
    return *sys.version_info[:2], *versions


@cache
def _tools() -> int:
    """A system toolkit has no package version, so the size of ptxas stands in for one."""
    return Path(find_ptxas()).stat().st_size
