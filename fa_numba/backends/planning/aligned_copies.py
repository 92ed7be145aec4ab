"""Aligned copies of the arrays that a tensor-core kernel cannot move in whole 16-byte chunks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from fa_numba.backends.helpers import plan as helpers
from fa_numba.backends.planning.kernel_params import placeholder
from fa_numba.backends.portable import plan as portable
from fa_numba.problem import Backward, Forward, Problem
from fa_numba.runtime.program import Program
from fa_numba.runtime.tensor import ALIGNMENT, Tensor


@dataclass
class AlignedCopies:
    """Plans the copies of one pass. In each method, `keys` says whether a tensor's tokens are keys or queries."""

    program: Program
    problem: Problem
    can_reach: Callable[[Tensor, bool], bool]  # takes a tensor and `keys`
    pending: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # results that still have to be copied out

    def readable(self, name: str, tensor: Tensor, *, keys: bool) -> Tensor:
        """The tensor, or a copy that the kernels can read."""
        if self._suits(tensor, name, keys):
            return tensor
        aligned = self._new_copy(tensor)
        if aligned.shape != tensor.shape:
            helpers.fill(self.program, aligned, 0)
        helpers.copy(self.program, tensor, aligned.slice(3, 0, tensor.shape[3]))
        return aligned

    def writable(self, name: str, tensor: Tensor, *, keys: bool) -> Tensor:
        """The tensor, or a copy that the kernels can write and `finish` copies back."""
        target = tensor
        if not self._suits(tensor, name, keys):
            target = self._new_copy(tensor)
            self.pending.append((target.slice(3, 0, tensor.shape[3]), tensor))
        return target

    def lse(self, forward: Forward) -> Tensor:
        """Where a kernel writes the LSE. If nobody wants it, it is empty, so that one kernel serves both calls."""
        return forward.lse or placeholder(self.problem.sum_dtype, 3)

    def of_backward(self, backward: Backward) -> dict[str, Tensor]:
        """The backward pass's inputs and gradients, by name."""
        problem = self.problem
        inputs = {"q": problem.q, "k": problem.k, "v": problem.v, "out": backward.out, "dout": backward.dout}
        gradients = {"dq": backward.dq, "dk": backward.dk, "dv": backward.dv}
        arrays = {name: self.readable(name, tensor, keys=name in ("k", "v")) for name, tensor in inputs.items()}
        return arrays | {name: self.writable(name, tensor, keys=name != "dq") for name, tensor in gradients.items()}

    def bias_sums(self, backward: Backward) -> Tensor | None:
        """Zeroed sums for a kernel to add dS to, with the axes of the scores."""
        program, problem, dbias = self.program, self.problem, backward.dbias
        if dbias is None:
            return None
        scores = (problem.sequences, problem.heads, problem.n_q, problem.n_k)
        if backward.deterministic and dbias.shape != scores:  # several blocks would add to one element
            portable.bias_gradient(program, problem, backward)
            return None
        sums = dbias
        if dbias.dtype != problem.sum_dtype:
            sums = program.scratch(dbias.shape, problem.sum_dtype)
            self.pending.append((sums, dbias))
        helpers.fill(program, sums, 0)
        return sums.broadcast_to(scores)

    def finish(self) -> None:
        """Copies the results to where the caller wants them."""
        for aligned, tensor in self.pending:
            helpers.copy(self.program, aligned, tensor)

    def _suits(self, tensor: Tensor, name: str, keys: bool) -> bool:
        if tensor.shape[3] % _chunk(tensor):
            self.program.copies.append(f"{name}: its head size is not a multiple of {_chunk(tensor)}")
        elif not self.can_reach(tensor, keys):
            self.program.copies.append(f"{name}: the kernels cannot follow its strides or alignment")
        else:
            return True
        return False

    def _new_copy(self, tensor: Tensor) -> Tensor:
        batches, heads, tokens, features = tensor.shape
        padded = -(-features // _chunk(tensor)) * _chunk(tensor)
        return self.program.scratch((batches, tokens, heads, padded), tensor.dtype).transpose(0, 2, 1, 3)


def _chunk(tensor: Tensor) -> int:
    return ALIGNMENT // tensor.dtype.itemsize
