"""The ranks of a process group as a ring, and what they send each other."""

from __future__ import annotations

import weakref
from collections.abc import Generator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist


class Transfer(NamedTuple):
    requests: list[Any]
    outgoing: Sequence[torch.Tensor]  # kept alive until they are sent
    incoming: Sequence[torch.Tensor]
    device: torch.device

    def wait(self) -> list[torch.Tensor]:
        for request in self.requests:
            request.wait()
        return [tensor.to(self.device) for tensor in self.incoming]


class Ring:
    """In step `s`, a rank holds the keys and values of the rank `s` places before it."""

    def __init__(self, group: Any):
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("there is no process group; start with torchrun and call init_process_group() first")
        group = dist.group.WORLD if group is None else group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError(f"rank {dist.get_rank()} is not a member of group")
        # A result's graph holds the ring. If that kept a destroyed group's threads, they could abort Python's exit.
        self._group = weakref.ref(group)

    @property
    def group(self) -> Any:
        if (group := self._group()) is None:
            raise RuntimeError("the process group was destroyed before the backward pass")
        return group

    def agree(self, arguments: Mapping[str, Any], message: Any = None) -> tuple[Any, ...]:
        """Raises on every rank unless all have matching arguments. A mismatch would hang or corrupt a transfer.

        Returns every rank's `message`.
        """
        first = next(iter(arguments.values()))
        own = {name: _described(value, first) for name, value in arguments.items()}
        own["autocast"] = str([torch.get_autocast_dtype(on) for on in ("cpu", "cuda") if torch.is_autocast_enabled(on)])
        gathered: list[Any] = [None] * self.size
        dist.all_gather_object(gathered, (own, message), group=self.group)
        everyone, messages = zip(*gathered, strict=True)
        for name in dict.fromkeys(name for described in everyone for name in described):
            values = [described.get(name, "left out") for described in everyone]
            for rank, value in enumerate(values):
                if value != values[0]:
                    raise ValueError(f"the ranks disagree: {name} is {values[0]} on rank 0, but {value} on rank {rank}")
        return messages

    def sendable(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a contiguous tensor that the back end can send. Gloo sends only from the host."""
        return (tensor.cpu() if dist.get_backend(self.group) == "gloo" else tensor).contiguous()

    def pass_on(self, tensors: Sequence[torch.Tensor], distance: int, first_tag: int = 0) -> Transfer:
        """Starts sending these tensors `distance` ranks on, and receiving the same shapes from as far back."""
        if distance == self.size:
            return Transfer([], (), tensors, tensors[0].device)
        after, before = (dist.get_global_rank(self.group, (self.rank + way * distance) % self.size) for way in (1, -1))
        outgoing = [self.sendable(tensor) for tensor in tensors]
        incoming = [torch.empty_like(tensor) for tensor in outgoing]
        operations = [
            dist.P2POp(operation, tensor, peer, self.group, tag)
            for operation, buffers, peer in ((dist.isend, outgoing, after), (dist.irecv, incoming, before))
            for tag, tensor in enumerate(buffers, first_tag)
        ]
        return Transfer(dist.batch_isend_irecv(operations), outgoing, incoming, tensors[0].device)

    def circulate(
        self, k: torch.Tensor, v: torch.Tensor, steps: Sequence[int]
    ) -> Generator[tuple[int, torch.Tensor, torch.Tensor], None, None]:
        """Yields these steps, from 0 on, with their keys and values. The next transfer overlaps the caller's work."""
        for step, following in pairwise(steps):
            transfer = self.pass_on((k, v), following - step)
            try:
                yield step, k, v
            finally:  # after an error too, so that the group stays usable
                k, v = transfer.wait()
        yield steps[-1], k, v


def _described(value: Any, first: Any) -> str:
    """What must be equal on every rank. A function's `repr` holds its address, which is not."""
    if isinstance(value, Mapping):
        return str({name: _described(value[name], first) for name in sorted(value, key=str)})
    if not isinstance(value, torch.Tensor):
        return "a function" if callable(value) else value if isinstance(value, str) else repr(value)
    apart = isinstance(first, torch.Tensor) and value.device != first.device
    tracked = torch.is_grad_enabled() and value.requires_grad
    return f"{tuple(value.shape)} {value.dtype} on {'another ' * apart}{value.device.type}{' with gradient' * tracked}"
