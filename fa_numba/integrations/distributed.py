"""Ring attention: one sequence spread over the ranks of a `torch.distributed` group.

Queries stay on their rank. Keys and values go round the ring, and each transfer overlaps the previous block's work.
The sequence is cut into two chunks for each rank, and rank r holds the r-th from the start and the r-th from the end.
Under a causal mask every rank then has the same work in every step.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fa_numba.frontend.options import SETTINGS, unknown_option
from fa_numba.integrations.torch import passes
from fa_numba.integrations.torch.autograd import check_first_order
from fa_numba.integrations.torch.functions import OPTIONS, follow_autocast, split_options
from fa_numba.integrations.torch.passes import Settings, Tensors

__all__ = ["ring_attention", "shard", "unshard"]

_OPTIONS = frozenset(("causal", "scale", "softcap", "sinks", "layout", "return_lse", "deterministic", "backend"))
_ALL = slice(None)


def ring_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, group: Any = None, **options: Any) -> Any:
    """Attends over the whole sequence, given this rank's shards of q, k and v. Returns its shard, with autograd.

    Every rank of `group` must call it with the same shapes and options, and every rank must run the backward pass.
    With `causal=True` the shards must be those that `shard` cuts. The options are `causal`, `scale`, `softcap`,
    `sinks`, `layout` ("bshd" or "bhsd"), `return_lse`, `deterministic` and `backend`.
    """
    if torch.compiler.is_compiling():  # as a decorator, this would import the compiler into every rank
        return torch.compiler.disable(ring_attention)(q, k, v, group=group, **options)
    ring = _Ring(group)
    options = {name: value for name, value in options.items() if value is not None}
    ring.agree({"q": q, "k": k, "v": v, **options})  # so that any later error is raised on every rank
    _check_options(options)
    tensors, settings = split_options({"q": q, "k": k, "v": v}, options)
    follow_autocast(tensors)
    _check_shards(tensors, settings)
    if heads_first := settings.pop("layout", "bshd") == "bhsd":
        tensors |= {name: tensors[name].transpose(1, 2) for name in "qkv"}
    return_lse = settings.pop("return_lse", False)
    out, lse = _RingAttention.apply(ring, settings, *(tensors.get(name) for name in ("q", "k", "v", "sinks")))
    out = out.transpose(1, 2) if heads_first else out
    return (out, lse) if return_lse else out


def shard(tensor: torch.Tensor, dim: int = 1, *, group: Any = None) -> torch.Tensor:
    """Returns this rank's tokens of a tensor that holds the whole sequence along `dim`."""
    ring = _Ring(group)
    if tensor.shape[dim] % (2 * ring.size):
        raise ValueError(
            f"axis {dim} has {tensor.shape[dim]} tokens; {ring.size} ranks need a multiple of {2 * ring.size}. "
            "Causal attention is unchanged by padding at the end"
        )
    chunks = tensor.tensor_split(2 * ring.size, dim)
    return torch.cat([chunks[ring.rank], chunks[-1 - ring.rank]], dim)


def unshard(tensor: torch.Tensor, dim: int = 1, *, group: Any = None) -> torch.Tensor:
    """Gathers the ranks' shards into the whole sequence, on every rank. No gradient passes through it."""
    ring = _Ring(group)
    ring.agree({"tensor": tensor, "dim": dim})
    if tensor.shape[dim] % 2:
        raise ValueError(f"axis {dim} has {tensor.shape[dim]} tokens, but a shard is two chunks of equal length")
    own = ring.sendable(tensor.detach())
    shards = [torch.empty_like(own) for _ in range(ring.size)]
    dist.all_gather(shards, own, group=group)
    early, late = zip(*(each.tensor_split(2, dim) for each in shards), strict=True)
    return torch.cat([*early, *reversed(late)], dim).to(tensor.device)


def _check_options(options: Settings) -> None:
    for name, value in options.items():
        if name in OPTIONS - _OPTIONS and not (name == "dropout_p" and value == 0):
            raise ValueError(f"{name} cannot be honoured across shards; ring_attention takes {sorted(_OPTIONS)}")
        if name not in OPTIONS:
            raise unknown_option("ring_attention", [name], _OPTIONS)
        if name in SETTINGS:
            SETTINGS[name](name, value)


def _check_shards(tensors: Tensors, settings: Settings) -> None:
    layout, shapes = settings.get("layout", "bshd"), [tuple(tensors[name].shape) for name in "qkv"]
    if len(layout) != 4 or any(len(shape) != 4 for shape in shapes):
        raise ValueError(f"q, k and v are {shapes}, read as {layout!r}; a ring takes four axes, 'bshd' or 'bhsd'")
    n_q, n_k = (shape[layout.index("s")] for shape in shapes[:2])
    if settings.get("causal") and (n_q != n_k or n_q % 2):
        raise ValueError(
            f"each rank has {n_q} queries and {n_k} keys; causal=True needs the same even number, as shard() cuts them"
        )


class _Transfer(NamedTuple):
    requests: list[Any]
    outgoing: Sequence[torch.Tensor]  # kept alive until they are sent
    incoming: Sequence[torch.Tensor]
    device: torch.device

    def wait(self) -> list[torch.Tensor]:
        for request in self.requests:
            request.wait()
        return [tensor.to(self.device) for tensor in self.incoming]


class _Ring:
    def __init__(self, group: Any):
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("there is no process group; start with torchrun and call init_process_group() first")
        self.group: Any = dist.group.WORLD if group is None else group
        self.rank, self.size = dist.get_rank(self.group), dist.get_world_size(self.group)
        if self.rank < 0:
            raise ValueError(f"rank {dist.get_rank()} is not a member of group")

    def agree(self, arguments: dict[str, Any]) -> None:
        """Raises on every rank unless all have matching arguments. A mismatch would hang or corrupt a transfer."""
        first = next(iter(arguments.values()))
        own = {name: _described(value, first) for name, value in arguments.items()}
        own["autocast"] = str([torch.get_autocast_dtype(on) for on in ("cpu", "cuda") if torch.is_autocast_enabled(on)])
        everyone: list[Any] = [None] * self.size
        dist.all_gather_object(everyone, own, group=self.group)
        for name in sorted(set().union(*everyone)):
            values = [described.get(name, "left out") for described in everyone]
            for rank, value in enumerate(values):
                if value != values[0]:
                    raise ValueError(f"the ranks disagree: {name} is {values[0]} on rank 0, but {value} on rank {rank}")

    def sendable(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a contiguous tensor that the back end can send. Gloo sends only from the host."""
        return (tensor.cpu() if dist.get_backend(self.group) == "gloo" else tensor).contiguous()

    def pass_on(self, tensors: Sequence[torch.Tensor], first_tag: int = 0) -> _Transfer:
        """Starts sending these tensors to the next rank, and receiving the same shapes from the previous one."""
        if self.size == 1:
            return _Transfer([], (), tensors, tensors[0].device)
        after, before = (dist.get_global_rank(self.group, (self.rank + step) % self.size) for step in (1, -1))
        outgoing = [self.sendable(tensor) for tensor in tensors]
        incoming = [torch.empty_like(tensor) for tensor in outgoing]
        operations = [
            dist.P2POp(operation, tensor, peer, self.group, tag)
            for operation, buffers, peer in ((dist.isend, outgoing, after), (dist.irecv, incoming, before))
            for tag, tensor in enumerate(buffers, first_tag)
        ]
        return _Transfer(dist.batch_isend_irecv(operations), outgoing, incoming, tensors[0].device)

    def circulate(self, k: torch.Tensor, v: torch.Tensor) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        """Yields each rank's number, keys and values, our own first. The next transfer overlaps the caller's work."""
        for step in range(self.size - 1):
            transfer = self.pass_on((k, v))
            try:
                yield (self.rank - step) % self.size, k, v
            finally:  # after an error too, so that the group stays usable
                k, v = transfer.wait()
        yield (self.rank + 1) % self.size, k, v


def _described(value: Any, first: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    apart = isinstance(first, torch.Tensor) and value.device != first.device
    tracked = torch.is_grad_enabled() and value.requires_grad
    return f"{tuple(value.shape)} {value.dtype} on {'another ' * apart}{value.device.type}{' with gradient' * tracked}"


class _Block(NamedTuple):
    """The scores that one step computes: some of this rank's queries against some of the received keys."""

    queries: slice
    keys: slice
    tensors: Tensors
    settings: Settings


def _blocks(ring: _Ring, tensors: Tensors, settings: Settings) -> Generator[_Block, None, None]:
    q, half = tensors["q"], tensors["q"].shape[1] // 2
    for owner, k, v in ring.circulate(tensors["k"], tensors["v"]):
        if owner == ring.rank:  # the diagonal, and the one part that takes the sinks
            yield _Block(_ALL, _ALL, tensors, settings)
            continue
        queries = keys = _ALL
        if settings.get("causal"):
            # An earlier rank's first chunk precedes both of ours, and its second follows both. A later rank's two
            # chunks lie between ours.
            queries, keys = (_ALL, slice(half)) if owner < ring.rank else (slice(half, None), _ALL)
        visible = {"q": q[:, queries], "k": k[:, keys], "v": v[:, keys]}
        yield _Block(queries, keys, visible, {**settings, "causal": False})


class _RingAttention(torch.autograd.Function):
    """Both passes. They sum in the LSE's dtype, so that rounding does not grow with the number of ranks."""

    @staticmethod
    def forward(context: Any, ring: _Ring, settings: Settings, q: Any, k: Any, v: Any, sinks: Any) -> Any:
        blocks = _blocks(ring, _named(q, k, v, sinks), {**settings, "return_lse": True})
        with closing(blocks):
            out, lse = passes.forward(*next(blocks)[2:]).values()
            out = out.to(lse.dtype)
            for rows, _, *call in blocks:
                part, part_lse = passes.forward(*call).values()
                parts = [out[:, rows], part.to(lse.dtype)], [lse[..., rows], part_lse]
                out[:, rows], lse[..., rows] = passes.merge(*parts)
        out = out.to(q.dtype)
        context.save_for_backward(q, k, v, sinks, out, lse)
        context.set_materialize_grads(False)
        context.ring, context.settings = ring, settings
        return out, lse

    @staticmethod
    def backward(context: Any, dout: Any, dlse: Any) -> Any:  # type: ignore[override]
        """Sums the blocks' gradients, each of which is computed with the whole sequence's output and LSE."""
        check_first_order()
        ring, (q, k, v, sinks, out, lse) = context.ring, context.saved_tensors
        dout = torch.zeros_like(out) if dout is None else dout
        dq, dk, dv = (tensor.new_zeros(tensor.shape, dtype=lse.dtype) for tensor in (q, k, v))
        dsinks = sums = None
        for rows, keys, tensors, settings in _blocks(ring, _named(q, k, v, sinks), context.settings):
            results = {"dout": dout[:, rows], "out": out[:, rows], "lse": lse[..., rows]}
            if dlse is not None:
                results["dlse"] = dlse[..., rows]
            terms = passes.backward(tensors | results, settings)
            dsinks = terms.get("dsinks", dsinks)
            dq[:, rows] += terms["dq"]
            # dK and dV follow their keys one step behind, and so reach their owner after a full turn.
            if sums is not None:
                dk, dv = sums.wait()
            dk[:, keys] += terms["dk"]
            dv[:, keys] += terms["dv"]
            sums = ring.pass_on((dk, dv), first_tag=2)
        assert sums is not None
        return None, None, *(gradient.to(q.dtype) for gradient in (dq, *sums.wait())), dsinks


def _named(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None) -> Tensors:
    return {"q": q, "k": k, "v": v} | ({} if sinks is None else {"sinks": sinks})
