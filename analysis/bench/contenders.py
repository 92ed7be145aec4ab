"""Our attention through each interface, and its peers, on the same data."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch._functorch.config
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import fa_numba
from analysis.bench import workloads
from analysis.bench.cases import Record
from analysis.bench.checks import check
from analysis.bench.inputs import MOD_ARGS, Data, arguments, as_array, index_grid, random_data, rules, unbroadcast_shape
from analysis.bench.workloads import DEFAULT_BACKWARD, FLASH2, FLEX, OURS, PLAIN, PLAIN_KEYS, Workload
from fa_numba.cli import plain
from fa_numba.integrations import torch as on_tensors

_PLAIN_SCORES, _MOST_MASK_ELEMENTS = 2**29, 2**29
_BACKENDS: dict[str, Any] = {
    workloads.CUDNN: SDPBackend.CUDNN_ATTENTION,
    workloads.FLASH2: SDPBackend.FLASH_ATTENTION,
    workloads.EFFICIENT: SDPBackend.EFFICIENT_ATTENTION,
    workloads.MATH: SDPBackend.MATH,
    workloads.PYTORCH: [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH],
}
torch._functorch.config.donated_buffer = False  # a compiled backward pass is run many times


class Contender(NamedTuple):
    """The passes return the output, and dq, dk and dv. Only ours, with `heads_first`, has heads before tokens."""

    forward: Callable[[], Any]
    backward: Callable[[], Any] = tuple  # a call on a cache has none


def contender(name: str, work: Workload, data: Data) -> Contender:
    if name in (OURS, DEFAULT_BACKWARD, PLAIN_KEYS):
        data = data | {"k": data["k"] - work.key_offset} if name == PLAIN_KEYS else data
        return _ours(work, data, work.deterministic and name == OURS)
    if name == FLEX:
        torch.compiler.reset()
        return _flex(work, data)
    return _plain(work, data) if name == PLAIN else _pytorchs(name, work, data)


def checked_contenders(
    work: Workload, record: Record, make: Any = contender, data: Data | None = None
) -> dict[str, Contender]:
    """Ours, whose results are checked, and the peers that can run."""
    data = data or random_data(work)
    runners = {OURS: (own := make(OURS, work, data))}
    check(work, data, (own.forward(), *own.backward()), record)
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
    """Each interface's contender has run its forward pass."""
    if work.interface == workloads.OUR_FLEX:
        return _flex(work, data, on_tensors.flex_attention)
    tensors, settings = arguments(work, data)
    learned = [name for name in ("bias", "table") if work.bias_grad and name in tensors]
    wanted = [] if work.cache else [*"qkv", *learned, *["sinks"] * work.sinks]
    block_size = work.blocks.size if work.blocks else 0

    def options_of(arrays: dict[str, Any]) -> dict[str, Any]:
        options = {name: x for name, x in arrays.items() if name not in (*"qkv", "dout", "blocks", *MOD_ARGS)}
        if mod_args := {name: arrays[name] for name in MOD_ARGS if name in arrays}:
            options["mod_args"] = mod_args
        if "blocks" in arrays:
            options["block_mask"] = fa_numba.BlockMask(arrays["blocks"], block_size)
        return options | settings

    if work.interface == workloads.ARRAYS:
        options = options_of(arrays := {name: as_array(tensor) for name, tensor in tensors.items()})
        if work.cache:
            return _forward_only(partial(fa_numba.attention_with_kvcache, *(arrays[x] for x in "qkv"), **options))
        gradients = {"bias_grad": "bias" in learned, "mod_grads": ["table"] if "table" in learned else None}
        return ours(arrays, options, deterministic=deterministic, **gradients)
    if deterministic:
        settings["deterministic"] = True
    if work.interface == workloads.JAX:
        import jax

        from fa_numba.integrations.jax import attention

        def attend(inputs: Sequence[Any], others: dict[str, Any]) -> Any:
            return attention(*inputs[:3], **options_of(others | dict(zip(wanted, inputs, strict=True))))

        arrays = {name: jax.numpy.from_dlpack(tensor.contiguous()) for name, tensor in tensors.items()}
        return jax_passes(attend, [arrays.pop(name) for name in wanted], arrays, arrays.pop("dout"))
    tensors |= {name: tensors[name].detach().requires_grad_() for name in wanted}
    function: Any = on_tensors.attention_with_kvcache if work.cache else on_tensors.attention
    if work.interface == workloads.COMPILED:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, dynamic=False)
    forward = partial(function, *(tensors[name] for name in "qkv"), **options_of(tensors))
    return _with_autograd(forward, [tensors[name] for name in wanted], tensors["dout"])


def ours(arrays: dict[str, Any], options: dict[str, Any], **backward_options: Any) -> Contender:
    """On CuPy or NumPy arrays."""
    dout, q, k, v = (arrays[name] for name in ("dout", "q", "k", "v"))
    out, lse = fa_numba.attention(q, k, v, return_lse=True, **options)
    return Contender(
        lambda: fa_numba.attention(q, k, v, return_lse=True, **options)[0],
        lambda: fa_numba.attention_backward(dout, q, k, v, out, lse, **options, **backward_options),
    )


def jax_passes(attend: Callable[..., Any], inputs: Sequence[Any], others: dict[str, Any], dout: Any) -> Contender:
    """Each pass of `attend(inputs, others)` as a program of its own. The forward one also computes the LSE."""
    import jax

    forward = jax.jit(lambda inputs, others: jax.vjp(lambda own: attend(own, others), inputs)[0])
    backward = jax.jit(lambda pullback, dout: pullback(dout)[0])
    _, pullback = jax.vjp(lambda own: jax.jit(attend)(own, others), inputs)
    passes = Contender(lambda: forward(inputs, others), lambda: backward(pullback, dout))
    jax.block_until_ready([run() for run in passes])
    return passes


def _forward_only(forward: Callable[[], Any]) -> Contender:
    forward()
    return Contender(forward)


def _with_autograd(forward: Callable[[], Any], wanted: Sequence[torch.Tensor], dout: torch.Tensor) -> Contender:
    if not wanted:
        return _forward_only(forward)
    return Contender(forward, partial(torch.autograd.grad, forward(), wanted, dout, retain_graph=True))


def sdpa(peer: str, *inputs: torch.Tensor, **options: Any) -> torch.Tensor:
    """PyTorch's attention with one back end pinned, on arrays of (batch, token, head, feature)."""
    q, k, v = (tensor.transpose(1, 2) for tensor in inputs)
    with sdpa_kernel(_BACKENDS[peer]):
        return scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options).transpose(1, 2)


def _pytorchs(peer: str, work: Workload, data: Data) -> Contender:
    """One of PyTorch's back ends. Options that it lacks become its mask, which is made before the clock starts."""
    if work.softcap or work.sinks or work.cache not in (None, workloads.Cache()):
        raise ValueError("it has no soft cap, sinks, pages or FP8")
    q, k, v = (data[name].detach().requires_grad_(not work.cache) for name in "qkv")
    wanted = [] if work.cache else [q, k, v]
    needs_mask = any((work.bias, work.mask, work.blocks, work.mask_mod, work.relative_bias, work.alibi, work.used))
    beyond_causal = work.lengths or work.window or (work.causal and work.n != work.keys)
    attend = partial(sdpa, peer, dropout_p=work.dropout_p)
    if peer == FLASH2 and needs_mask:
        raise ValueError("it takes no mask")
    if peer == FLASH2 and beyond_causal:
        forward = partial(_flash2, work, data.get("offsets"), max(work.lengths or [0]), q, k, v)
    elif needs_mask or beyond_causal:
        mask = _additive_mask(work, data).requires_grad_(work.bias_grad)
        forward, wanted = partial(attend, q, k, v, attn_mask=mask), wanted + [mask] * work.bias_grad
    else:
        forward = partial(attend, q, k, v, is_causal=work.causal)
    return _with_autograd(forward, wanted, data["dout"])


def _additive_mask(work: Workload, data: Data) -> torch.Tensor:
    visible, modified = rules(work, data)

    def addend(*indices: Any) -> torch.Tensor:
        return torch.where(visible(*indices), modified(data["q"].new_zeros(()), *indices), -torch.inf)

    if math.prod(shape := unbroadcast_shape(addend, work)) > _MOST_MASK_ELEMENTS:
        raise MemoryError(f"its mask would have the shape {shape}")
    return addend(*index_grid(shape, work.device)).to(data["q"].dtype).contiguous()


def _flash2(work: Workload, offsets: torch.Tensor | None, longest: int, *inputs: torch.Tensor) -> torch.Tensor:
    """The operator behind `varlen_attn`, which also takes a window."""
    window = {"window_size_left": work.window - 1, "window_size_right": 0} if work.window else {}
    flash = partial(torch.ops.aten._flash_attention_forward, **window)
    settings = work.dropout_p, work.causal, False
    if offsets is None:
        return flash(*inputs, None, None, work.n, work.keys, *settings)[0]
    return flash(*(x.squeeze(0) for x in inputs), offsets, offsets, longest, longest, *settings)[0].unsqueeze(0)


def _plain(work: Workload, data: Data) -> Contender:
    """A few heads at a time, so that the scores fit in memory. CuPy's matmul takes float16, but not bfloat16."""
    import cupy

    dtype = getattr(torch, work.dtype.removeprefix("b"))
    heads_first = {name: as_array(x.to(dtype).transpose(1, 2).flatten(0, 1).contiguous()) for name, x in data.items()}
    count = max(1, work.batch * work.heads * work.n * work.keys // _PLAIN_SCORES)
    parts = [*zip(*(cupy.array_split(heads_first[name], count) for name in ("dout", "q", "k", "v")), strict=True)]

    def forward() -> list[Any]:
        return [plain.forward(cupy, *part[1:], causal=work.causal) for part in parts]

    saved = forward()
    return Contender(forward, lambda: [plain.backward(*part, *kept) for part, kept in zip(parts, saved, strict=True)])


def _flex(work: Workload, data: Data, run: Any = None) -> Contender:
    visible, modified = rules(work, data)
    batch, heads, *_ = unbroadcast_shape(visible, work)
    return flex(data, visible, modified, batch, heads, run)


def flex(
    data: Data, mask_mod: Any = None, score_mod: Any = None, batch: int = 1, heads: int = 1, run: Any = None
) -> Contender:
    """Calls `run`, or else PyTorch's compiled `flex_attention`. The block mask is for this batch and these heads."""
    inputs = [data[name].detach().requires_grad_() for name in "qkv"]
    q, k, v = (tensor.transpose(1, 2) for tensor in inputs)
    blocks = mask_mod and create_block_mask(mask_mod, batch, heads, q.shape[2], k.shape[2], q.device)
    attend: Callable[..., Any] = run or torch.compile(flex_attention, dynamic=False)
    forward = partial(attend, q, k, v, score_mod, blocks, enable_gqa=q.shape[1] != k.shape[1])
    return _with_autograd(lambda: forward().transpose(1, 2), inputs, data["dout"])
