"""The portable kernels fit the smallest GPU that CUDA still supports, and keep their sums in registers."""

import re

import numpy as np
import pytest

from fa_numba.backends.planning.main_kernel import Request
from fa_numba.backends.portable import plan as portable
from fa_numba.problem import Backward, Forward, Problem
from fa_numba.runtime.device import Card
from fa_numba.runtime.kernel_cache import binary_for
from fa_numba.runtime.program import Program
from fa_numba.runtime.tensor import Tensor

T4 = Card("T4", (7, 5), 40, 65536)
SPILL_ALLOWANCE = 256  # bytes of stack


@pytest.mark.parametrize(
    ("dtype", "d"),
    [
        ("float64", 128),
        *(pytest.param(dtype, d, marks=pytest.mark.exhaustive) for dtype in ("f4", "f8") for d in (64, 256, 512)),
    ],
)
def test_kernels_fit_a_t4(dtype, d):
    x = Tensor.compact("x", np.dtype(dtype), (1, 1, 64, d))
    problem, lse, program = Problem(x, x, x, 1.0), Tensor.compact("lse", x.dtype, x.shape[:3]), Program(T4)
    portable.plan_forward(program, problem, Forward(x, lse), portable.configure(problem, T4, Request()))
    backward = Backward(x, x, lse, None, x, x, x, None, None, True)
    portable.plan_backward(program, problem, backward, portable.configure(problem, T4, Request(backward=True)))
    binaries = [binary_for(each.spec, each.arguments, T4.capability) for each in program.launches]
    tiled = [binary for binary in binaries if binary.name.startswith("portable")]
    assert len(tiled) == 3
    for binary in tiled:
        assert ".local" not in binary.ptx
        assert "ld.shared.v" in binary.ptx
        assert int(re.search(r"(\d+) bytes smem", binary.log)[1]) <= 48 * 1024
        assert int(re.search(r"(\d+) bytes stack", binary.log)[1]) < SPILL_ALLOWANCE
