"""Plans `copy_tokens`."""

from __future__ import annotations

import numpy as np

from fa_numba.algorithm.params import SCALE_BLOCK
from fa_numba.backends.helpers.configs import CopyConfig, TokenCopy
from fa_numba.backends.helpers.plan import fill
from fa_numba.backends.planning.kernel_params import even_schedule, paged, placeholder, problem_shape_of, tile_count
from fa_numba.backends.planning.main_kernel import Division, kernel_spec
from fa_numba.backends.planning.mma_traits import is_narrow_float32
from fa_numba.hardware.constants import in_atoms
from fa_numba.problem import Backward, Forward, Problem
from fa_numba.runtime.program import Program
from fa_numba.runtime.tensor import Tensor

_FLAG = "lost digits"  # among a program's tables


def new_digits_flag(program: Program) -> Tensor:
    """The flag that `copy_tokens` sets if `hardware.pairs` lose the digits of an array."""
    program.tables[_FLAG] = flag = program.scratch((1,), np.int32)
    fill(program, flag, 0)
    return flag


def copy_tokens(
    program: Program, problem: Problem, one: Forward | Backward, division: Division, *, pads_scales: bool
) -> dict[str, TokenCopy]:
    """Copies k and v, and in float32 q and dout too. Each sequence of a cache gets a batch entry."""
    shape, has_pairs = problem_shape_of(problem, division), problem.dtype == np.float32
    arrays = {"k": problem.k, "v": problem.v} | ({"q": problem.q} if has_pairs else {})
    arrays |= {"dout": one.dout} if isinstance(one, Backward) else {}
    copies, configs = {}, []
    for name, array in arrays.items():
        of_keys, heads, width = name in ("k", "v"), array.shape[1], in_atoms(array.shape[3])
        seqs, is_cache = shape.keys if of_keys else shape.queries, of_keys and problem.cache is not None
        batches = problem.sequences if is_cache else array.shape[0]
        blocks = tile_count(seqs, problem.sequences, SCALE_BLOCK)
        scales = has_pairs * (blocks * SCALE_BLOCK if pads_scales else seqs.tokens)
        copies[name] = TokenCopy(
            even_schedule(batches, heads, blocks),
            paged(problem, array) if of_keys else array,
            program.scratch((batches, heads, seqs.tokens, width), problem.dtype),
            program.scratch((batches, heads, scales), np.float32),
            program.scratch((batches * is_cache,), np.int32),
        )
        is_narrow = name in ("q", "k") and is_narrow_float32(problem)
        configs.append(CopyConfig(name, array.dtype.name, problem.dtype.name, width, pads_scales, is_narrow))
        reason = "it is split into pairs of float16" if has_pairs else "the kernel cannot read this cache where it is"
        program.copies.append(f"{name}: {reason}")
    flag = program.tables[_FLAG] if has_pairs else placeholder(np.int32, 1)
    spec = kernel_spec("helpers.copy_tokens:build", tuple(configs), program.card.capability)
    program.launch(spec, sum(copy.schedule.work_tiles for copy in copies.values()), shape, (*copies.values(),), flag)
    return copies
