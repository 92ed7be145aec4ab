"""Our attention and its peers on the same data, and the plain attention that checks them."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import cupy
import numpy as np
import torch
import torch._functorch.config
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import fa_numba
from analysis.bench import workloads
from analysis.bench.cases import Record
from analysis.bench.workloads import BLOCK, DEFAULT_BACKWARD, FLEX, OURS, PLAIN, PLAIN_KEYS, Workload
from fa_numba.cli import plain

_SEED = 1
_PLAIN_SCORES = 2**29
_BACKENDS = {
    workloads.CUDNN: SDPBackend.CUDNN_ATTENTION,
    workloads.FLASH2: SDPBackend.FLASH_ATTENTION,
    workloads.EFFICIENT: SDPBackend.EFFICIENT_ATTENTION,
}
RESULTS = ("out", "dq", "dk", "dv")
Data = dict[str, torch.Tensor]


class Contender(NamedTuple):
    """Ours and PyTorch's return arrays of (batch, token, head, feature): the output, or dq, dk and dv."""

    forward: Callable[[], Any]
    backward: Callable[[], Any]


def random_data(work: Workload) -> Data:
    shapes = work.shapes() | ({"bias": (1, work.heads, work.n, work.n)} if work.bias else {})
    data = {name: torch.randn(shape, device="cuda", dtype=getattr(torch, work.dtype)) for name, shape in shapes.items()}
    data["k"] += work.key_offset
    return data


def sdpa(peer: str, *inputs: torch.Tensor, **options: Any) -> torch.Tensor:
    """PyTorch's attention with one back end pinned, on arrays of (batch, token, head, feature)."""
    q, k, v = (tensor.transpose(1, 2) for tensor in inputs)
    with sdpa_kernel(_BACKENDS[peer]):
        return scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options).transpose(1, 2)


def contender(name: str, work: Workload, data: Data) -> Contender:
    if name in (OURS, DEFAULT_BACKWARD, PLAIN_KEYS):
        data = data | {"k": data["k"] - work.key_offset} if name == PLAIN_KEYS else data
        return _ours(work, data, work.deterministic and name == OURS)
    if name == FLEX:
        torch.compiler.reset()
        return flex(data, *_rules(work))
    if name == PLAIN:
        return _plain(work, data)
    inputs = [data[key].detach().requires_grad_() for key in "qkv"]
    bias = data["bias"].detach().requires_grad_(work.bias_grad) if work.bias else None
    if work.lengths or work.window:
        attend = _flash2(work)
    else:
        attend = partial(sdpa, name, attn_mask=bias, dropout_p=work.dropout_p, is_causal=work.causal)
    out, wanted = attend(*inputs), inputs + ([bias] if bias is not None and work.bias_grad else [])
    return Contender(lambda: attend(*inputs), lambda: torch.autograd.grad(out, wanted, data["dout"], retain_graph=True))


def checked_contenders(work: Workload, record: Record, make: Any = contender) -> dict[str, Contender]:
    """Ours, whose results are checked, and the peers that can run."""
    data = random_data(work)
    runners = {OURS: make(OURS, work, data)}
    _check(work, data, runners[OURS], record)
    for name in work.peers:
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # PyTorch warns before it refuses
                (peer := make(name, work, data)).backward()
            runners[name] = peer
        except Exception as error:  # a peer refuses in many ways, and the record says how
            record.refuse(name, error)
    return runners


def rehearse(work: Workload, record: Record, make: Any = contender) -> None:
    """Of the peers, only FlexAttention keeps what it compiles."""
    for name in (OURS, FLEX) if FLEX in work.peers else (OURS,):
        make(name, work, random_data(work)).backward()


def _ours(work: Workload, data: Data, deterministic: bool) -> Contender:
    arrays = {name: cupy.from_dlpack(tensor) for name, tensor in data.items()}
    options: dict[str, Any] = {"causal": work.causal, "backend": work.backend, "softcap": work.softcap}
    if work.window:
        options["window"] = (work.window - 1, 0)
    if work.alibi:
        options["alibi_slopes"] = cupy.asarray(work.slopes())
    if work.bias:
        options["bias"] = arrays["bias"]
    if work.dropout_p:
        options |= {"dropout_p": work.dropout_p, "seed": _SEED}
    if work.density:
        options["block_mask"] = fa_numba.BlockMask(cupy.asarray(work.blocks()), BLOCK)
    if work.lengths:
        arrays = {name: array[0] for name, array in arrays.items()}
        options["cu_seqlens_q"] = options["cu_seqlens_k"] = cupy.asarray(_offsets(work))
    return ours(arrays, options, deterministic=deterministic, bias_grad=work.bias_grad)


def ours(arrays: dict[str, Any], options: dict[str, Any], **backward_options: Any) -> Contender:
    """On CuPy arrays."""
    dout, q, k, v = (arrays[name] for name in ("dout", "q", "k", "v"))
    out, lse = fa_numba.attention(q, k, v, return_lse=True, **options)
    return Contender(
        lambda: fa_numba.attention(q, k, v, return_lse=True, **options)[0],
        lambda: fa_numba.attention_backward(dout, q, k, v, out, lse, **options, **backward_options),
    )


def _plain(work: Workload, data: Data) -> Contender:
    """A few heads at a time, so that the scores fit in memory. CuPy's matmul takes float16, but not bfloat16."""
    dtype = getattr(torch, work.dtype.removeprefix("b"))
    heads_first = {
        name: cupy.from_dlpack(x.to(dtype).transpose(1, 2).flatten(0, 1).contiguous()) for name, x in data.items()
    }
    count = max(1, work.batch * work.heads * work.n**2 // _PLAIN_SCORES)
    parts = [*zip(*(cupy.array_split(heads_first[name], count) for name in ("dout", "q", "k", "v")), strict=True)]

    def forward() -> list[Any]:
        return [plain.forward(cupy, *part[1:], causal=work.causal) for part in parts]

    saved = forward()
    return Contender(forward, lambda: [plain.backward(*part, *kept) for part, kept in zip(parts, saved, strict=True)])


def _flash2(work: Workload) -> Callable[..., torch.Tensor]:
    """The operator behind `varlen_attn`, which also takes a window."""
    flash = torch.ops.aten._flash_attention_forward
    if work.lengths:
        offsets, longest = torch.as_tensor(_offsets(work), device="cuda"), max(work.lengths)
        packing = (offsets, offsets, longest, longest)
        return lambda *inputs: flash(*(x.squeeze(0) for x in inputs), *packing, 0.0, work.causal, False)[0].unsqueeze(0)
    window = {"window_size_left": (work.window or 0) - 1, "window_size_right": 0}
    return lambda *inputs: flash(*inputs, None, None, work.n, work.n, 0.0, True, False, **window)[0]


def flex(
    data: Data, mask_mod: Any = None, score_mod: Any = None, batch: int | None = None, run: Any = None
) -> Contender:
    """Calls `run`, or else PyTorch's compiled `flex_attention`. With `batch`, each sequence has a block mask."""
    torch._functorch.config.donated_buffer = False  # the backward pass is run many times
    inputs, n = [data[name].detach().requires_grad_() for name in "qkv"], data["q"].shape[1]
    blocks = mask_mod and create_block_mask(mask_mod, batch, None, n, n, BLOCK_SIZE=BLOCK)
    heads_first, dout = [tensor.transpose(1, 2) for tensor in inputs], data["dout"].transpose(1, 2)
    attend: Callable[..., Any] = run or torch.compile(flex_attention, dynamic=False)
    forward = partial(attend, *heads_first, score_mod, blocks)
    backward = partial(torch.autograd.grad, forward(), inputs, dout, retain_graph=True)
    return Contender(lambda: forward().transpose(1, 2), backward)


def _rules(work: Workload) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Which scores are visible and how each is changed, as FlexAttention takes them."""
    slopes = torch.as_tensor(work.slopes(), device="cuda")
    blocks = torch.as_tensor(work.blocks(), device="cuda") if work.density else None
    causal, window, softcap, alibi = work.causal, work.window, work.softcap, work.alibi

    def visible(batch: Any, head: Any, i: Any, j: Any) -> Any:
        if blocks is not None:
            return blocks[i // BLOCK, j // BLOCK]
        return (j <= i) & (i - j < window) if window else j <= i if causal else j >= 0

    def modified(score: Any, batch: Any, head: Any, i: Any, j: Any) -> Any:
        score = softcap * torch.tanh(score / softcap) if softcap else score
        return score - slopes[head] * (i - j) if alibi else score

    return visible, modified


def _offsets(work: Workload) -> np.ndarray:
    return np.cumsum((0, *(work.lengths or ())), dtype=np.int32)


def _check(work: Workload, data: Data, runner: Contender, record: Record) -> None:
    """Compares out, dq, dk and dv with plain, wider attention, on one key head of one sequence."""
    real = torch.float32 if data["q"].itemsize == 2 else torch.float64
    group, tokens = work.heads // (work.kv_heads or work.heads), slice(work.lengths[0] if work.lengths else None)

    def part(array: Any, name: str) -> torch.Tensor:
        tensor = array.detach() if isinstance(array, torch.Tensor) else torch.from_dlpack(array)
        return tensor.reshape(data[name].shape)[0, tokens, : 1 if name in "kv" else group].to(real).transpose(0, 1)

    q, k, v = (part(data[name], name).requires_grad_() for name in "qkv")
    i, j = torch.arange(q.shape[1], device="cuda")[:, None], torch.arange(k.shape[1], device="cuda")
    visible, modified = _rules(work)
    scores = modified(q @ k.mT / work.d**0.5, 0, 0, i, j) + (data["bias"][0, :group] if work.bias else 0)
    p = scores.masked_fill(~visible(0, 0, i, j), -torch.inf).softmax(-1)
    if work.dropout_p:
        kept = fa_numba.dropout_mask((1, *p.shape), work.dropout_p, cupy.asarray([_SEED], np.uint64))
        p = p * torch.from_dlpack(kept)[0] / (1 - work.dropout_p)
    out = p @ v
    exact = (out.detach(), *torch.autograd.grad(out, (q, k, v), part(data["dout"], "dout")))
    results = map(part, (runner.forward(), *runner.backward()), ("dout", "q", "k", "v"))
    for name, result, right in zip(RESULTS, results, exact, strict=True):
        record.agree(name, result, right)
