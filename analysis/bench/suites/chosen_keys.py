"""Attention over chosen keys, in the shapes of sparse models, and beside the same choice as a dense mask.

The blocks of keys are cut into as many equal ranges as a list has entries, and each entry is drawn from its own range,
so no list repeats one. In random lists every query draws anew. In overlapping lists an entry is drawn every tenth
query, at its own phase, so neighbours share nine tenths of their blocks. No call is causal, so every entry counts.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from analysis.bench.cases import Case, Record
from analysis.bench.checks import RESULTS
from analysis.bench.workloads import OURS
from fa_numba.integrations.torch import attention

TOKENS, LONG, _REHEARSED = 32_768, 131_072, 4096
DEVICE, _DENSE, _CHECKED_QUERIES = "cuda", "a dense mask", 8
_LIFETIMES = {"random": 1, "overlapping": 10}  # of an entry, in queries


class Model(NamedTuple):
    heads: int
    kv_heads: int
    d: int
    entries: int
    block: int
    latent: int | None = None  # the features of k that are v


MODELS = {
    "latent, 128 heads": Model(128, 1, 576, 2048, 1, latent=512),
    "latent, 64 heads": Model(64, 1, 576, 2048, 1, latent=512),
    "64 heads on one record of 512": Model(64, 1, 512, 1152, 1, latent=512),
    "24 heads on 2, blocks of 4": Model(24, 2, 256, 512, 4),
    "16 heads on 2, blocks of 4": Model(16, 2, 256, 512, 4),
    "64 heads on 4, blocks of 128": Model(64, 4, 128, 16, 128),
}


def lists_of(model: Model, tokens: int, lifetime: int) -> torch.Tensor:
    """(key head, query, entry), in no order."""
    draw = partial(torch.randint, device=DEVICE, dtype=torch.int32)
    span, ranges = tokens // model.block // model.entries, torch.randperm(model.entries, device=DEVICE)
    drawn = draw(span, (model.kv_heads, tokens // lifetime + 2, model.entries))
    turns = (torch.arange(tokens, device=DEVICE)[:, None] + draw(lifetime, (model.entries,))) // lifetime
    return drawn.gather(1, turns.expand(model.kv_heads, -1, -1)) + span * ranges.int()


def _inputs(model: Model, tokens: int) -> list[torch.Tensor]:
    """q, k, v and dout."""
    torch.manual_seed(0)
    d_v = model.latent or model.d
    shapes = (model.heads, model.d), (model.kv_heads, model.d), (model.kv_heads, d_v), (model.heads, d_v)
    q, k, v, dout = (torch.randn(1, tokens, *shape, device=DEVICE, dtype=torch.bfloat16) for shape in shapes)
    return [*(each.detach().requires_grad_() for each in (q, k, k[..., :d_v] if model.latent else v)), dout]


def _passes(inputs: list[torch.Tensor], **options: Any) -> tuple[dict[str, Callable[[], Any]], list[torch.Tensor]]:
    """What runs each pass, and the results."""
    q, k, v, dout = inputs
    out = attention(q, k, v, **options)
    backward = partial(torch.autograd.grad, out, (q, k, v), dout, retain_graph=True)
    forward = partial(attention, q.detach(), k.detach(), v.detach(), **options)
    return {"Forward": forward, "Backward": backward}, [out.detach(), *backward()]


def _throughput(model: Model, lifetime: int, tokens: int, record: Record) -> None:
    inputs, lists = _inputs(model, tokens), lists_of(model, tokens, lifetime)
    runs, results = _passes(inputs, key_indices=lists, key_block=model.block)

    own = 0, slice(-_CHECKED_QUERIES, None), slice(model.heads // model.kv_heads)  # of the first key head
    keys = (lists[0, own[1], :, None] * model.block + torch.arange(model.block, device=DEVICE)).flatten(1)
    q, (k, v) = inputs[0][own].float(), (each[0, :, 0][keys].float() for each in inputs[1:3])
    out = (q @ k.mT / model.d**0.5).softmax(-1) @ v
    exact = out.detach(), *torch.autograd.grad(out, q, inputs[3][own].float())
    for what, result, right in zip(RESULTS, results, exact, strict=False):
        record.agree(what, result[own], right)

    scores, d, d_v = tokens * model.heads * model.entries * model.block, model.d, model.latent or model.d
    for (direction, run), products in zip(runs.items(), (d + d_v, 3 * d + 2 * d_v), strict=True):
        record.add(f"{direction}, TFLOP/s", record.time({OURS: run}), work=2e-9 * scores * products)


def _beside_a_mask(model: Model, lifetime: int, tokens: int, record: Record) -> None:
    """One key head and its group, since the mask takes 17 GB and would have to be repeated for each query head."""
    model = model._replace(heads=model.heads // model.kv_heads, kv_heads=1)
    inputs, lists = _inputs(model, tokens), lists_of(model, tokens, lifetime)
    blocks = torch.zeros(tokens, tokens // model.block, dtype=torch.bool, device=DEVICE)
    mask = blocks.scatter_(1, lists[0].long(), True)[..., None].expand(-1, -1, model.block).flatten(1)
    ours, results = _passes(inputs, key_indices=lists, key_block=model.block)
    dense, expected = _passes(inputs, mask=mask)
    for what, result, right in zip(RESULTS, results, expected, strict=True):
        record.agree(what, result.float(), right.float())
    for direction, run in ours.items():
        times = record.time({OURS: run, _DENSE: dense[direction]})
        record.add(f"{direction} beside a dense mask, ms", times, [_DENSE])


SUITES = {
    "chosen-keys": [
        Case(
            f"{name}, {kind} lists, {tokens:,} tokens",
            partial(measure, model, lifetime, tokens),
            partial(measure, model, lifetime, _REHEARSED),
        )
        for measure, tokens in ((_throughput, TOKENS), (_beside_a_mask, LONG))
        for name, model in MODELS.items()
        for kind, lifetime in _LIFETIMES.items()
        if measure is _throughput or (not model.latent and kind == "random")
    ]
}
