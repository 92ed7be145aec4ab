"""Plans a whole pass around the chosen kernels: the copies that they need, and the results that they leave out."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from fa_numba.backends.choose import Choice
from fa_numba.backends.helpers import plan as helpers
from fa_numba.backends.helpers.copy_plan import new_digits_flag
from fa_numba.backends.hopper.configs import reads_copies
from fa_numba.backends.hopper.tensor_maps import can_describe, is_ragged
from fa_numba.backends.mma.configs import traits_of
from fa_numba.backends.planning.head_dims import value_slices
from fa_numba.backends.planning.kernel_params import can_stage_bias, ceil_div
from fa_numba.backends.portable import plan as portable
from fa_numba.backends.short import plan as short
from fa_numba.problem import Backward, Forward, Hvp, Jvp, Problem
from fa_numba.runtime.program import Program
from fa_numba.runtime.tensor import ALIGNMENT, Tensor

_WITH_TENSOR_CORES = ("hopper", "mma")
Pass = Forward | Backward | Jvp | Hvp


def plan_pass(program: Any, problem: Problem, one: Pass, choice: Choice) -> None:
    flag = choice.fallback and new_digits_flag(program)
    _plan_kernels(program, problem, one, choice)
    if choice.fallback:  # it writes every result again
        with program.only_if_set(flag):
            _plan_kernels(program, problem, one, choice.fallback)
    # The decoding kernel checks the keys' indices itself, so that most steps need no further launch.
    decodes = choice.rule.kernel == "few_queries" and isinstance(one, Forward)
    if choice.rule.backend != "cpu" and (not decodes or problem.cu_seqlens_q or problem.seqlens_q):
        helpers.check_sequences(program, problem, one.backward if isinstance(one, Hvp) else one)


def _plan_kernels(program: Any, problem: Problem, one: Pass, choice: Choice) -> None:
    planner = f"plan_{type(one).__name__.lower()}"
    if choice.rule.backend in _WITH_TENSOR_CORES:
        copies = _Copies(program, problem, (choice.rest or choice).rule.kernel)
        stores_dbias = choice.rule.family is short and short.stores_dbias(problem)
        inputs, results = copies.of_problem(), copies.of_pass(one, stores_dbias=stores_dbias)
        if rest := choice.rest:  # first, since it may write to every sequence's rows
            own = replace(results, dsinks=None) if isinstance(results, Backward) else results
            getattr(rest.rule.family, planner)(program, inputs, own, rest.kernels)
        getattr(choice.rule.family, planner)(program, inputs, results, choice.kernels)
        copies.finish()
    else:
        getattr(choice.rule.family, planner)(program, problem, one, choice.kernels)


@dataclass
class _Copies:
    """Copies of the arrays that a tensor-core kernel cannot move in whole 16-byte chunks. Zeros pad their features."""

    program: Program
    problem: Problem
    family: str
    pending: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # results that still have to be copied out

    def of_problem(self) -> Problem:
        q, k, v = (self.readable(name, getattr(self.problem, name)) for name in "qkv")
        return replace(self.problem, q=q, k=k, v=v, bias=self._staged_bias())

    def of_forward(self, forward: Forward, name: str = "out") -> Forward:
        return replace(forward, out=self.writable(name, forward.out))

    def of_backward(self, backward: Backward, *, stores_dbias: bool = False) -> Backward:
        arrays: dict[str, Any] = {name: self.readable(name, getattr(backward, name)) for name in ("out", "dout")}
        arrays |= {name: self.writable(name, getattr(backward, name)) for name in ("dq", "dk", "dv")}
        return replace(backward, dbias=backward.dbias if stores_dbias else self.bias_sums(backward), **arrays)

    def of_pass(self, one: Pass, *, stores_dbias: bool) -> Pass:
        if isinstance(one, Forward):
            return self.of_forward(one)
        if isinstance(one, Backward):
            return self.of_backward(one, stores_dbias=stores_dbias)
        given = {name: tangent for name in "qkv" if (tangent := getattr(one.tangents, name))}
        tangents = one.tangents._replace(**{name: self.readable(f"{name}_tangent", x) for name, x in given.items()})
        if isinstance(one, Jvp):
            forward = one.forward and self.of_forward(one.forward)
            return Jvp(forward, tangents, self.of_forward(one.results, "out_tangent"))
        out_tangent = self.readable("out_tangent", one.out_tangent)
        return Hvp(self.of_backward(one.backward), tangents, out_tangent, one.lse_tangent)

    def _staged_bias(self) -> Tensor | None:
        """The bias, or a copy that the kernels can stage."""
        problem, bias = self.problem, self.problem.bias
        if self.family == "hopper":
            needs_copy = bias and can_stage_bias(problem) and not can_describe(bias)
        else:
            is_staged = any(traits_of(each, self.program.card).staged_bias for each in value_slices(problem))
            needs_copy = bias and self.family == "mma" and is_staged and not bias.has_aligned_rows
        if not (bias and needs_copy):
            return bias
        stored = bias.unbroadcast()
        self.program.copies.append("bias: the kernels cannot follow its strides or alignment")
        chunk, keys = ALIGNMENT // bias.dtype.itemsize, bias.shape[3]
        aligned = self.program.scratch((*stored.shape[:3], ceil_div(keys, chunk) * chunk), bias.dtype).slice(3, 0, keys)
        helpers.copy(self.program, stored, aligned)
        return aligned.broadcast_to(bias.shape)

    def readable(self, name: str, tensor: Tensor) -> Tensor:
        """The tensor, or a copy that the kernels can read."""
        if (aligned := self._room_for(name, tensor)) is None:
            return tensor
        if aligned.shape != tensor.shape:
            helpers.fill(self.program, aligned, 0)
        helpers.copy(self.program, tensor, aligned.slice(3, 0, tensor.shape[3]))
        return aligned

    def writable(self, name: str, tensor: Tensor) -> Tensor:
        """The tensor, or a copy that the kernels can write and `finish` copies back."""
        if (aligned := self._room_for(name, tensor)) is None:
            return tensor
        self.pending.append((aligned.slice(3, 0, tensor.shape[3]), tensor))
        return aligned

    def bias_sums(self, backward: Backward) -> Tensor | None:
        """Zeroed sums for a kernel to add dS to, with the axes of the scores."""
        program, problem, dbias = self.program, self.problem, backward.dbias
        if dbias is None:
            return None
        if backward.deterministic and dbias.shape != problem.scores_shape:  # several blocks would add to one element
            portable.bias_gradient(program, problem, backward)
            return None
        sums = dbias
        if dbias.dtype != problem.sum_dtype:
            sums = program.scratch(dbias.shape, problem.sum_dtype)
            self.pending.append((sums, dbias))
        helpers.fill(program, sums, 0)
        return sums.broadcast_to(problem.scores_shape)

    def finish(self) -> None:
        """Copies the results to where the caller wants them."""
        for aligned, tensor in self.pending:
            helpers.copy(self.program, aligned, tensor)

    def _room_for(self, name: str, tensor: Tensor) -> Tensor | None:
        """None if the kernels can reach the tensor where it is."""
        (batches, heads, tokens, features), chunk = tensor.shape, ALIGNMENT // tensor.dtype.itemsize
        if features % chunk:
            reason = f"its head size is not a multiple of {chunk}"
        elif (
            can_describe(tensor, ragged=is_ragged(self.problem, name))
            if self.family == "hopper" and not (name in ("k", "v") and reads_copies(self.problem))
            else tensor.has_aligned_rows
        ):
            return None
        else:
            reason = "the kernels cannot follow its strides or alignment"
        self.program.copies.append(f"{name}: {reason}")
        padded = ceil_div(features, chunk) * chunk
        return self.program.scratch((batches, tokens, heads, padded), tensor.dtype).transpose(0, 2, 1, 3)
