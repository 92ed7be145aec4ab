"""Many packed sequences take workspace in proportion to their tokens."""

from types import SimpleNamespace

import numpy as np
import pytest

from fa_numba.backends.helpers import sparse_plan
from fa_numba.backends.mma import configs
from fa_numba.frontend import planners
from fa_numba.frontend.absent_gpu import AbsentGpu
from fa_numba.frontend.binding import arguments_of, bind
from fa_numba.frontend.checks import problem_of
from fa_numba.frontend.results import with_saved_results
from fa_numba.runtime.program import Program
from tests.cases import D128, Case, cases, int32


def by_head(b, h, p, j):
    return (p - j) % 64 <= 8 * h


def workspace_over_q(gpu, sequences, length, d, **options):
    """For the forward and the backward pass."""
    x, gpu = SimpleNamespace(shape=(sequences * length, 8, d), dtype="bfloat16"), AbsentGpu(gpu)
    offsets = np.arange(sequences + 1) * length
    call = bind(dict(q=x, k=x, v=x), dict(cu_seqlens_q=offsets, cu_seqlens_k=offsets, **options), gpu.adopt)
    arguments, programs = arguments_of(call.kind, call.numbers, gpu), (Program(gpu.card), Program(gpu.card))
    planners.forward(programs[0], gpu.card, arguments)
    planners.backward(programs[1], gpu.card, with_saved_results(arguments, *problem_of(arguments)))
    return [program.workspace_bytes / (2 * np.prod(x.shape)) for program in programs]


@pytest.mark.quick
@pytest.mark.parametrize("sequences", [10_000, 100_000])
@pytest.mark.parametrize("gpu", ["H100", "A100"])
def test_workspace_is_linear(gpu, sequences):
    forward, backward = workspace_over_q(gpu, sequences, 128, 64, mask_mod=by_head)
    assert forward < 0.2 and backward < 5
    assert max(workspace_over_q(gpu, sequences, 4, 128)) < 7


@pytest.mark.only_on("interpreted", "gpu")
def test_a_sequence_with_more_live_tiles_than_its_lists_hold(target, monkeypatch):
    monkeypatch.setattr(sparse_plan, "PACKED_LIST", 2)
    monkeypatch.setattr(sparse_plan, "_LONGEST_OVER_MEAN", 0)
    inputs = Case(235, 235, 3, heads=1, features="packed").inputs()
    offsets = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), int32(0, 5, 700, 705))
    target.check(**inputs | offsets, mask_mod=lambda b, h, p, j: (j < 100) | (abs(p - j) < 90) | (p < 20))


@pytest.mark.only_on("interpreted", "gpu")
@cases(*(Case(4, 5, 9, heads=1, causal=True, features="packed", **size) for size in ({}, D128)))
def test_tiny_sequences(target, case, monkeypatch):
    monkeypatch.setattr(configs, "_FEW_TOKENS", 0)
    target.check(**case.inputs())
    if target.kind == "interpreted":
        assert "mma_dq" not in [launch.name for launch in target.device.launches]
