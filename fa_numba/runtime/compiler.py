"""Python to PTX with Numba, and PTX to machine code with ptxas. Neither step needs a GPU.

Numba's own launcher links through nvJitLink, whose relocatable code ignores `setmaxnreg`; hence ptxas.
"""

from __future__ import annotations

import pkgutil
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numba.cuda import types
from numba.cuda.extending import register_jitable
from numba.cuda.np.numpy_support import from_dtype

from fa_numba.runtime.arguments import DESCRIPTOR_BYTES, as_scalar, leaves
from fa_numba.runtime.device import Binary
from fa_numba.runtime.numba_compat import compiling_for, lower
from fa_numba.runtime.program import Conditional, Kernel, KernelSpec
from fa_numba.runtime.tensor import Tensor, TensorMap
from fa_numba.runtime.toolkit import find_ptxas

_BITS = {np.dtype(ml_dtypes.bfloat16): types.uint16, np.dtype(ml_dtypes.float8_e4m3fn): types.int8}


def compile_kernel(
    spec: KernelSpec, arguments: tuple[Any, ...], capability: tuple[int, int], on_lowered: Callable[[], None]
) -> Binary:
    """Compiles for the arguments' types. After `on_lowered`, NVVM and ptxas hold neither Numba's lock nor the GIL."""
    target = (*capability, "a") if capability == (9, 0) else capability  # wgmma is in sm_90a alone
    with compiling_for(capability):
        kernel: Kernel = pkgutil.resolve_name(spec.builder)(*spec.settings)
        function = kernel.function.py_func  # type: ignore[attr-defined]
        if arguments and isinstance(arguments[0], Conditional):  # without PDL, so that the flag is final when read
            function, kernel = _conditional(function), kernel._replace(uses_pdl=False)
        bounds = (kernel.threads, kernel.resident_blocks)
        run_nvvm = lower(function, tuple(map(_numba_type, arguments)), target, bounds)
    on_lowered()
    name = function.__name__
    ptx = _finish_entry(run_nvvm(), name, sum(isinstance(leaf, TensorMap) for leaf in leaves(arguments)))
    cubin, log = _assemble(ptx, "sm_" + "".join(map(str, target)))
    return Binary(name, ptx, cubin, kernel.threads, kernel.shared_bytes, log, kernel.uses_pdl)


def _conditional(function: Callable[..., None]) -> Callable[[Conditional], None]:
    inlined = register_jitable(forceinline=True)(function)

    def if_set(call: Any) -> None:
        if call.flag[0]:
            inlined(*call.arguments)

    if_set.__name__ = f"{function.__name__}_if_set"
    return if_set


def _numba_type(argument: Any) -> Any:
    match argument:
        case None:
            return types.none
        case tuple():
            return types.BaseTuple.from_types([*map(_numba_type, argument)], type(argument))
        case Tensor():
            return types.Array(_BITS.get(argument.dtype) or from_dtype(argument.dtype), argument.ndim, "A")
    return from_dtype(as_scalar(argument).dtype)


def _finish_entry(ptx: str, name: str, tensor_maps: int) -> str:
    """Gives the entry a readable name, and its tensor maps: Numba has no `__grid_constant__` parameter."""
    (mangled,) = re.findall(r"\.entry (\w+)", ptx)
    maps = f",\n\t.param .align 64 .b8 tensor_maps[{DESCRIPTOR_BYTES * tensor_maps}]" if tensor_maps else ""
    return re.sub(r"(\.entry \w+\([^)]*?)\s*\)", rf"\1{maps}\n)", ptx.replace(mangled, name))


def _assemble(ptx: str, architecture: str) -> tuple[bytes, str]:
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        command = [find_ptxas(), f"-arch={architecture}", "-v", str(source), "-o", str(cubin)]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"ptxas failed:\n{result.stderr}")
        return cubin.read_bytes(), result.stderr
