"""Compiling for other processors, and the disk cache."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest

import fa_numba
from fa_numba.dsl.processor import Processor, processor
from fa_numba.runtime.cpu import kernels
from fa_numba.runtime.program import KernelSpec

ON_ANOTHER_PROCESSOR = """
import ml_dtypes, numpy as np
from fa_numba.dsl.processor import processor
from tests.cases import Case, forward_only
from tests.cpu import test_kernels as t
print(processor().register_bytes)
t.CPU.check(**Case(70, 130, d=43, d_v=21, causal=True, features="softcap bias dropout block_mask").inputs())
t.CPU.check(**forward_only(Case(2, 1100, heads=4, kv_heads=1, d=43, d_v=21, dtype="float32").inputs()))
t.CPU.check(**forward_only(Case(1, 1100, heads=2, kv_heads=2, d=40, d_v=24, dtype="float32").inputs()))
for dtype in (np.float16, ml_dtypes.bfloat16):
    t.test_every_16_bit_number_is_read_and_rounded_exactly(dtype)
"""


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs an x86 processor")
@pytest.mark.parametrize(
    ("name", "features", "register_bytes"),
    [
        ("generic", "", 16),  # SSE2: no fused multiply-add, and no instructions for float16
        pytest.param("sandybridge", "+avx", 32, marks=pytest.mark.exhaustive),
        pytest.param("haswell", "+avx,+avx2,+fma,+f16c", 32, marks=pytest.mark.exhaustive),
    ],
)
def test_lesser_processors(pytestconfig, name, features, register_bytes):
    environment = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "NUMBA_NUM_THREADS": "1"}
    command = [sys.executable, "-c", ON_ANOTHER_PROCESSOR]
    assert int(subprocess.check_output(command, cwd=pytestconfig.rootpath, env=environment)) == register_bytes


def forward_kernel():
    fa_numba.attention(*np.ones((3, 20, 8), np.float32))
    return next(key for key in kernels._addresses if key[0].builder.endswith(".forward:build"))


@pytest.mark.parametrize(
    ("other", "elf_machine"),
    [
        (Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), 183),
        pytest.param(
            Processor("x86_64-unknown-linux-gnu", "znver4", "+avx512f,+f16c"), 62, marks=pytest.mark.exhaustive
        ),
    ],
    ids=["NEON", "AVX-512"],
)
def test_compiles_for_other_instruction_sets(other, elf_machine):
    symbol, code = kernels.compiled(*forward_kernel(), other)
    assert symbol.encode() in code and int.from_bytes(code[18:20], "little") == elf_machine


def test_disk_cache_is_keyed_by_the_processor(monkeypatch):
    def refuse(spec, outline, target):
        raise LookupError(target.name)

    kernel = forward_kernel()
    monkeypatch.setattr(kernels, "compiled", refuse)
    monkeypatch.setattr(kernels, "_addresses", {})
    assert kernels.address_of(*kernel)
    for other in (processor()._replace(name="another"), processor()._replace(features="+another")):
        monkeypatch.setattr(kernels, "processor", lambda other=other: other)
        monkeypatch.setattr(kernels, "_addresses", {})
        with pytest.raises(LookupError, match=other.name):
            kernels.address_of(*kernel)


def test_a_failed_compile_says_why():
    with pytest.raises(RuntimeError, match=r"(?s)compiling fa_numba.problem:absent for the CPU failed.*no attribute"):
        kernels.compiled(KernelSpec("fa_numba.problem:absent"), ("none",), processor())
