"""`install`: makes flash-attn's modules importable, as ours."""

from __future__ import annotations

import importlib
import importlib.metadata
import sys
from collections.abc import Iterator
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

_VERSION_2, _VERSION_3 = "2.8.3", "3.0.0"  # whose interfaces we follow
# Each of their modules, and those of ours whose contents it has.
_MODULES = {
    "flash_attn": ("functions",),
    "flash_attn.bert_padding": ("padding",),
    "flash_attn.cute": ("version_4",),
    "flash_attn.flash_attn_interface": ("passes", "functions"),
    "flash_attn.layers": (),
    "flash_attn.layers.rotary": ("rotary_layers",),
    "flash_attn_3": (),
    "flash_attn_3.flash_attn_interface": ("version_3",),
    "flash_attn_interface": ("version_3",),
}


def install() -> None:
    """Makes `import flash_attn` and `import flash_attn_interface` give ours, in this process.

    Call it before importing a library that looks for flash-attn, since most look only once.
    """
    for name in _MODULES:
        if (module := sys.modules.get(name)) is not None and getattr(module, "__loader__", None) is not _Finder:
            raise RuntimeError(f"{name} is already imported, as {module!r}; call install() before anything imports it")
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def _submodule(package: str, name: str) -> ModuleType:
    """Their packages import their modules. Ours do so on first use, since those need PyTorch."""
    if f"{package}.{name}" not in _MODULES:
        raise AttributeError(f"fa_numba's {package} has no attribute {name!r}")
    return importlib.import_module(f"{package}.{name}")


class _Distribution(importlib.metadata.Distribution):
    """What libraries read to learn that a package is installed, and in which version."""

    def __init__(self, name: str, version: str, packages: str):
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: Provided by fa-numba\n"
        self._files = {"METADATA": metadata, "top_level.txt": packages}

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent / path


class _Finder:
    """Finds and loads the modules and their distributions, for `sys.meta_path`."""

    @classmethod
    def find_spec(cls, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, cls, is_package=True) if name in _MODULES else None  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        """Leaves that to Python."""

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        for source in _MODULES[module.__name__]:
            contents = vars(importlib.import_module(f"{__package__}.{source}"))
            vars(module).update({name: value for name, value in contents.items() if not name.startswith("__")})
        vars(module)["__version__"] = _VERSION_2 if module.__name__.split(".")[0] == "flash_attn" else _VERSION_3
        vars(module)["__getattr__"] = partial(_submodule, module.__name__)

    @staticmethod
    def find_distributions(context: Any = None) -> Iterator[_Distribution]:
        wanted = (getattr(context, "name", None) or "").lower().replace("-", "_")
        if wanted in ("", "flash_attn"):
            yield _Distribution("flash_attn", _VERSION_2, "flash_attn")
        if wanted in ("", "flash_attn_3"):
            yield _Distribution("flash_attn_3", _VERSION_3, "flash_attn_3\nflash_attn_interface")
