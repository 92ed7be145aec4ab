"""Plans `copy_tokens`."""

from __future__ import annotations

import numpy as np

from fa_numba.algorithm.params import SCALE_BLOCK
from fa_numba.backends.helpers.configs import TokenCopy
from fa_numba.backends.helpers.plan import fill
from fa_numba.backends.planning.kernel_params import even_schedule, paged, placeholder, problem_shape_of, tile_count
from fa_numba.backends.planning.main_kernel import WHOLE, Division, kernel_spec
from fa_numba.hardware.constants import in_atoms
from fa_numba.problem import Backward, Problem
from fa_numba.runtime.program import Program
from fa_numba.runtime.tensor import Tensor


def digits_flag(program: Program) -> Tensor:
    """The flag that is set if `hardware.pairs` lose the digits of any array that the program splits."""
    if digits_flag not in program.tables:
        program.tables[digits_flag] = program.scratch((1,), np.int32)
        fill(program, program.tables[digits_flag], 0)
    return program.tables[digits_flag]


def operands_of(problem: Problem, one: object) -> dict[str, Tensor]:
    """The arrays that a pass multiplies."""
    return {"q": problem.q, "k": problem.k, "v": problem.v} | ({"dout": one.dout} if isinstance(one, Backward) else {})


def copy_tokens(
    program: Program, problem: Problem, name: str, array: Tensor, division: Division = WHOLE, *, stores: bool = True
) -> TokenCopy:
    """Copies one of `operands_of`. Each sequence of a cache gets a batch entry. Unless it `stores`, it only checks."""
    shape, of_keys, has_pairs = problem_shape_of(problem, division), name in ("k", "v"), problem.dtype == np.float32
    seqs, is_cache = shape.keys if of_keys else shape.queries, of_keys and problem.cache is not None
    batches, heads, width = problem.sequences if is_cache else array.shape[0], array.shape[1], in_atoms(array.shape[3])
    blocks, unused = tile_count(seqs, problem.sequences, SCALE_BLOCK), placeholder(np.int32, 1)
    copy = TokenCopy(placeholder(problem.dtype, 4), placeholder(np.float32, 3), unused)
    if stores:
        copy = TokenCopy(
            program.scratch((batches, heads, seqs.tokens, width), problem.dtype),
            program.scratch((batches, heads, blocks * SCALE_BLOCK * has_pairs), np.float32),
            program.scratch((batches * is_cache,), np.int32),
        )
        reason = "it is split into pairs of float16" if has_pairs else "TMA cannot load it where it is"
        program.copies.append(f"{name}: {reason}")
    schedule, source = even_schedule(batches, heads, blocks), paged(problem, array) if of_keys else array
    settings = array.dtype.name, problem.dtype.name, width, of_keys, program.card.capability
    arguments = shape, schedule, source, copy, digits_flag(program) if has_pairs else unused
    program.launch(kernel_spec("helpers.copy_tokens:build", *settings), schedule.work_tiles, *arguments)
    return copy
