"""One rank of test_distributed.py.

It runs every scenario, and saves what each returned or raised. Starting processes is most of the tests' time.
"""

import os
from datetime import timedelta
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist

from fa_numba.integrations import distributed
from fa_numba.integrations.distributed import ring_attention, shard, unshard
from fa_numba.integrations.torch import passes
from tests.cases import D128, Case
from tests.integrations.places import put, randn

CAUSAL = Case(144, 144, batch=2, heads=4, kv_heads=2, causal=True)
CASES = {"causal": CAUSAL, "more keys than queries": CAUSAL.but(n_k=160, causal=False, layout="bhsd", **D128)}
OPTIONS = CAUSAL.but(features="softcap sinks dlse deterministic", scale=0.2)  # whose kernels would take long to compile
ON_THE_CPU = {"options": OPTIONS, "float64": OPTIONS.but(dtype="float64", d_v=24)}
SHAPE = (1, 8, 2, 64)
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}

# What the last rank alone changes in its call, and then what every rank does.
DISAGREEMENTS = {
    "q is": lambda call: {"q": call["q"][:, :6]},
    "k is": lambda call: {"k": call["k"].double()},
    "v is": lambda call: {"v": None},
    "with gradient": lambda call: {"k": call["k"].clone().requires_grad_()},
    "causal is": lambda call: {"causal": True},
    "window is": lambda call: {"window": (3, 0)},
}
MISTAKES = {
    "window cannot be honoured": lambda call: {"window": (3, 0)},
    "dropout_p cannot be honoured": lambda call: {"dropout_p": 0.1},
    "bias cannot be honoured": lambda call: {"bias": torch.zeros(8, 8)},
    "did you mean 'causal'": lambda call: {"casual": True},
    "the same even number": lambda call: {"q": call["q"][:, :6], "causal": True},
    "a ring takes four axes": lambda call: {"q": call["q"][0]},
    "the same head size": lambda call: {"q": call["q"][..., :32]},  # found by the core, with a transfer under way
}


def results_of(case, place, group=None):
    arguments = {name: put(value, place) for name, value in case.inputs().items() if name != "align"}
    axes = dict.fromkeys(("q", "k", "v", "dout"), case.layout.index("s")) | {"dlse": 2}
    arguments |= {name: shard(arguments[name], axis, group=group) for name, axis in axes.items() if name in arguments}
    seeds = [arguments.pop(name) for name in ("dout", "dlse") if name in arguments]
    leaves = {name: arguments[name].requires_grad_() for name in ("q", "k", "v", "sinks") if name in arguments}
    out, lse = ring_attention(**arguments, return_lse=True, group=group)
    torch.autograd.backward([out, lse][: len(seeds)], seeds)
    results = {"out": unshard(out, axes["q"], group=group), "lse": unshard(lse, 2, group=group)}
    results |= {f"d{name}": unshard(leaves[name].grad, axes[name], group=group) for name in "qkv"}
    if "sinks" in leaves:
        dist.all_reduce(leaves["sinks"].grad, group=group)
        results["dsinks"] = leaves["sinks"].grad
    return {name: result.cpu() for name, result in results.items()}


def in_a_subgroup(place):
    """Of the last two ranks, whose numbers in it are not their numbers in the world."""
    members = list(range(dist.get_world_size()))[-2:]
    group = dist.new_group(members, timeout=timedelta(seconds=60))
    return results_of(CAUSAL, place, group) if dist.get_rank() in members else None


def with_change(change, place, *, everywhere):
    call = dict(zip("qkv", randn(place, *[SHAPE] * 3), strict=True))
    is_last = dist.get_rank() == dist.get_world_size() - 1
    return ring_attention(**call | (change(call) if everywhere or is_last else {}))


def trace(place):
    """In order: "start" and "wait" for each transfer, and for each block, the number of its visible scores."""
    events = []

    def noting(owner, name, event):
        real = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *given: events.append(event(*given)) or real(*given))

    def scores(tensors, settings):
        return tensors["q"].shape[1] * tensors["k"].shape[1] // (2 if settings["causal"] else 1)

    with (
        noting(dist, "batch_isend_irecv", lambda _: "start"),
        noting(distributed._Transfer, "wait", lambda _: "wait"),
        noting(passes, "forward", scores),
        noting(passes, "backward", scores),
    ):
        out = ring_attention(*randn(place, *[SHAPE] * 3, grad=True), causal=True)
        events.append("backward")
        out.backward(torch.ones_like(out))
    return events


def main(rank, ranks, backend, place, folder):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    dist.init_process_group(backend, (folder / "store").as_uri(), timedelta(seconds=90), ranks, rank)
    scenarios = {name: partial(with_change, change, place, everywhere=True) for name, change in MISTAKES.items()}
    scenarios |= {name: partial(with_change, change, place, everywhere=False) for name, change in DISAGREEMENTS.items()}
    scenarios["uneven"] = partial(shard, torch.zeros(1, 7))
    # These come after the errors, and so show that the group outlives them.
    cases = CASES | (ON_THE_CPU if place == "cpu" else {})
    scenarios |= {name: partial(results_of, case, place) for name, case in cases.items()}
    scenarios |= {"trace": partial(trace, place), "subgroup": partial(in_a_subgroup, place)}
    outcomes = {}
    for name, scenario in scenarios.items():
        try:
            outcomes[name] = scenario()
        except (TypeError, ValueError) as error:
            outcomes[name] = f"{type(error).__name__}: {error}"
    torch.save(outcomes, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
