"""Which Hopper kernels a problem takes, and with what arguments."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fa_numba.algorithm.params import Statistics
from fa_numba.backends.helpers import plan as helpers
from fa_numba.backends.helpers.configs import Listing, TokenCopy
from fa_numba.backends.helpers.copy_plan import copy_tokens
from fa_numba.backends.helpers.merge_plan import plan_merge_splits, prefill_partials
from fa_numba.backends.helpers.sparse_plan import tile_rules
from fa_numba.backends.hopper import configs
from fa_numba.backends.hopper.params import DQ_ROWS, FUSED_KEYS, FusedConfig, Pages, Params, TmaArray
from fa_numba.backends.hopper.tensor_maps import is_ragged, staged_bias_array, tma_array
from fa_numba.backends.planning import duals
from fa_numba.backends.planning.head_dims import MAX_HEAD_DIM, head_dims_of
from fa_numba.backends.planning.kernel_params import (
    lse_or_placeholder,
    paged,
    placeholder,
    problem_shape_of,
    schedule_of,
    tile_count,
)
from fa_numba.backends.planning.main_kernel import Division, Kernels, MainKernel, Request, kernel_spec
from fa_numba.backends.planning.mma_traits import why_not_float8
from fa_numba.hardware.constants import HOPPER, WARPGROUP_ROWS, in_atoms
from fa_numba.problem import Backward, Forward, Hvp, Jvp, Problem, Tangents
from fa_numba.runtime.constants import constant
from fa_numba.runtime.device import Card
from fa_numba.runtime.program import Program
from fa_numba.runtime.tensor import ALIGNMENT, Tensor


def unsupported_reason(problem: Problem, card: Card, request: Request) -> str | None:
    if card.capability != HOPPER:
        return "it needs compute capability 9.0, and the {} has {}.{}".format(card.name, *card.capability)
    if problem.dtype == np.float64:
        return "it takes float16, bfloat16 and float32, not float64"
    if reason := duals.why_no_tangents(problem, request) or why_not_float8(problem):
        return reason
    if configs.has_pairs(problem) and request.avoids_pairs:
        return "it multiplies float32 only as pairs of float16"
    if (size := max(problem.d, problem.d_v)) > (widest := 2 * MAX_HEAD_DIM // problem.dtype.itemsize):
        return f"it takes {problem.dtype.name} head sizes up to {widest}, not {size}"
    return None


def configure(problem: Problem, card: Card, request: Request) -> Kernels:
    if request.backward:
        kernels = configs.backward_kernels(problem, card, request)
    else:
        kernels = (configs.forward_kernel(problem, card, request),)
    return tuple(kernel._replace(has_pairs=configs.has_pairs(problem)) for kernel in kernels)


def plan_forward(program: Program, problem: Problem, forward: Forward, kernels: Kernels) -> None:
    _Pass(program, problem, forward).forward(kernels)


def plan_backward(program: Program, problem: Problem, backward: Backward, kernels: Kernels) -> None:
    first, is_fused = kernels[0], isinstance(kernels[0].config, FusedConfig)
    statistics, dq_states = helpers.row_statistics(
        program, problem, backward, first.queries, 1 if is_fused else None, first.division
    )
    _Pass(program, problem, backward).backward(kernels, {"statistics": statistics}, dq_states)
    helpers.subtract_key_mean(program, problem, backward, statistics.offsets, statistics.query_block, first.division)


def plan_jvp(program: Program, problem: Problem, jvp: Jvp, kernels: Kernels) -> None:
    forward, rows = duals.forward_results(program, problem, jvp)
    tangents = _with_zeros(program, problem, jvp.tangents) | {"out": jvp.results.out}
    _Pass(program, problem, forward, tangents).forward(kernels, tangents=rows)


def plan_hvp(program: Program, problem: Problem, hvp: Hvp, kernels: Kernels) -> None:
    division = kernels[0].division
    statistics, tangents = helpers.dual_row_statistics(program, problem, hvp, kernels[0].queries, division)
    on_duals = _Pass(program, problem, hvp.backward, _with_zeros(program, problem, hvp.tangents))
    on_duals.backward(kernels, {"statistics": statistics, "tangents": tangents})
    helpers.subtract_key_mean(program, problem, hvp.backward, statistics.offsets, statistics.query_block, division)


def _with_zeros(program: Program, problem: Problem, tangents: Tangents) -> dict[str, Any]:
    """The tangents by name. A missing one of q, k or v is a few zeros, since TMA reads more past an array's end."""
    zeros = program.scratch((1, 1, 1, ALIGNMENT // problem.dtype.itemsize), problem.dtype)
    with program.only_if(not (tangents.q and tangents.k and tangents.v)):
        helpers.fill(program, zeros, 0)
    return {name: getattr(tangents, name) or zeros for name in "qkv"} | {"bias": tangents.bias}


@dataclass
class _Pass:
    """Adds the launches of one pass to a program."""

    program: Program
    problem: Problem
    results: Any  # a `Forward` or a `Backward`
    tangents: dict[str, Any] = field(default_factory=dict)  # on dual numbers, by the names of their arrays
    copies: dict[str, TokenCopy] = field(default_factory=dict)  # likewise

    def _copy_operands(self, division: Division) -> None:
        """The kernels then read a cache from its copy, which has no pages or slots."""
        if configs.reads_copies(problem := self.problem):
            self.copies = copy_tokens(self.program, problem, self.results, division, pads_scales=True)
        if problem.cache and self.copies:
            k, v = (self.copies[name].tokens.slice(3, 0, size) for name, size in (("k", problem.d), ("v", problem.d_v)))
            indices: Any = dict.fromkeys(("page_table", "batch_idx", "leftpad", "positions"))
            cache = replace(problem.cache, seqlens=self.copies["k"].lengths, appended=0, **indices)
            self.problem = replace(problem, k=k, v=v, cache=cache)

    def forward(self, kernels: Kernels, **operands: Any) -> None:
        self._copy_operands(kernels[0].division)
        program, problem, (kernel,) = self.program, self.problem, kernels
        keys, splits = configs.box_rows(problem, kernel.keys), kernel.division.splits
        operands |= self._tma_arrays(q=WARPGROUP_ROWS, k=keys, v=keys, out=WARPGROUP_ROWS)
        if problem.page_table is not None:
            operands["pages"] = Pages(paged(problem, problem.k), constant(keys))
        partials = prefill_partials(program, problem, splits, configs.compiled_dims(problem).d_v)
        operands |= {"lse": lse_or_placeholder(problem, self.results), "partials": partials, "parts": splits}
        self._launch(kernel, operands)
        if splits > 1:
            plan_merge_splits(program, problem, kernel.division, partials, self.results)

    def backward(self, kernels: Kernels, statistics: dict[str, Statistics], dq_states: Tensor | None = None) -> None:
        """Only the fused kernel has `dq_states`."""
        program, first = self.program, kernels[0]
        self._copy_operands(first.division)
        queries, parts = first.queries, first.division.head_splits * first.division.splits
        wholes = {name: getattr(self.results, name) for name in ("dk", "dv")}
        partials = {name: helpers.gradient_parts(program, name, whole, parts) for name, whole in wholes.items()}
        keys = FUSED_KEYS if dq_states else WARPGROUP_ROWS  # in one TMA load
        operands = self._tma_arrays(q=queries, dout=queries, k=keys, v=keys, dk=WARPGROUP_ROWS, dv=WARPGROUP_ROWS)
        operands |= statistics | {"parts": parts, "dk_partials": partials["dk"], "dv_partials": partials["dv"]}
        if dq_states:
            self._fused(first, operands | {"dq_states": dq_states})
        else:
            for kernel in kernels[:-1]:
                self._launch(kernel, operands)
            self._dq(kernels[-1], statistics)
        with program.only_if(parts > 1):
            for name, partial in partials.items():
                helpers.add_heads(program, partial, wholes[name])

    def _fused(self, kernel: MainKernel, operands: dict[str, Any]) -> None:
        """The kernel that makes dK and dV and sums dQ, and then the one that rounds those sums."""
        program, problem = self.program, self.problem
        d, queries, statistics = head_dims_of(problem).d, kernel.queries, operands["statistics"]
        batches, heads, rows = statistics.lse.shape
        if problem.cu_seqlens_q is not None:  # the last block is read whole
            rows = tile_count(problem_shape_of(problem).queries, problem.sequences, DQ_ROWS) * DQ_ROWS + queries
        dq_accum = program.scratch((batches, heads, rows, in_atoms(d)), np.float32)
        self._launch(kernel, operands | {"dq_accum": dq_accum, "dbias": self.results.dbias})
        shape, schedule = helpers.query_blocks(program, problem, queries, kernel.division)
        dq = self._tma_arrays(dq=queries)["dq"]
        arguments = shape, schedule, statistics, dq_accum, operands["dq_states"], problem.scale, dq
        spec = kernel_spec("hopper.backward:build_dq", problem.dtype.name, d, queries)
        program.launch(spec, helpers.blocks_for(schedule, program.card), *arguments)

    def _dq(self, kernel: MainKernel, operands: dict[str, Any]) -> None:
        """The second of two passes."""
        rows, keys, splits = WARPGROUP_ROWS, kernel.keys, kernel.division.splits
        partials = helpers.gradient_parts(self.program, "dq", self.results.dq, splits)
        operands = operands | self._tma_arrays(q=rows, dout=rows, k=keys, v=keys, dq=rows)
        self._launch(kernel, operands | {"partials": partials, "parts": splits, "dbias": self.results.dbias})
        with self.program.only_if(splits > 1):
            helpers.add_heads(self.program, partials, self.results.dq)

    def _launch(self, kernel: MainKernel, operands: dict[str, Any]) -> None:
        """Adds a persistent kernel. `operands` are the fields of `Params` from q on.

        The kernel that would sum the bias's gradient also sums those of `mod_args`.
        """
        program, problem = self.program, self.problem
        by_keys, multiprocessors, division = "dk" in operands, program.card.multiprocessors, kernel.division
        rows, columns = (kernel.keys, kernel.queries) if by_keys else (kernel.queries, kernel.keys)
        listing = Listing(rows // kernel.lists, columns, int(by_keys), halves=kernel.lists - 1)
        mods, softmax_scale, sparse_tiles = tile_rules(program, problem, listing, division)
        mods = duals.with_bias_tangent(mods, problem, self.tangents.get("bias"))
        operands = operands | {"bias": staged_bias_array(problem, kernel.queries)}
        schedule = schedule_of(problem, program.card, rows, division, by_keys=by_keys)
        if in_order := isinstance(kernel.config, FusedConfig) and kernel.config.in_order:
            schedule = configs.ordered(schedule, problem, program.card, kernel)
        schedule = helpers.with_table(program, problem, schedule, rows, division, by_keys=by_keys)
        has_counter = in_order or schedule.work_tiles > multiprocessors
        counter = program.scratch((1,), np.int64) if has_counter else placeholder(np.int64, 1)
        scores = mods, softmax_scale, problem.scale
        params = Params(problem_shape_of(problem, division), *scores, schedule, counter, sparse_tiles, **operands)
        spec = kernel_spec(kernel.name, configs.traits_of(problem, bool(self.tangents)), kernel.config)
        with helpers.mod_gradients(program, self.results if "dbias" in operands else None, params.mods) as mods:
            program.launch(spec, min(multiprocessors, schedule.work_tiles), params._replace(mods=mods))

    def _tma_arrays(self, **tile_rows: int) -> dict[str, Any]:
        """Describes each named array to TMA, for tiles of this many tokens."""
        return {name: self._tma_array(name, rows) for name, rows in tile_rows.items()}

    def _tma_array(self, name: str, rows: int) -> TmaArray:
        array, ragged = (vars(self.problem) | vars(self.results))[name], is_ragged(self.problem, name)
        if copy := self.copies.get(name):
            scales = (copy.scales,) * configs.has_pairs(self.problem)
            return tma_array(copy.tokens, rows, ragged=ragged)._replace(scales=scales)
        described = tma_array(array, rows, ragged=ragged)
        if tangent := self.tangents.get(name):
            is_whole = tangent.shape == array.shape  # unlike the few zeros of `_with_zeros`
            return described._replace(tangent=(tma_array(tangent, rows, ragged=ragged and is_whole),))
        return described
