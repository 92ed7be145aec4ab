"""The public functions."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from typing import Any, Unpack

from fa_numba.frontend import mods, planners, plans
from fa_numba.frontend.binding import Call, bind, check_writable
from fa_numba.frontend.explanation import Explanation, explanation_of
from fa_numba.frontend.options import (
    BACKWARD_OPTIONS,
    CACHE_OPTIONS,
    FORWARD_OPTIONS,
    JVP_OPTIONS,
    MODS,
    BackwardOptions,
    CacheOptions,
    JvpOptions,
    Options,
    unknown_option,
)
from fa_numba.frontend.overlap import check_append, check_overlap
from fa_numba.frontend.precompile import compile_both_passes
from fa_numba.frontend.results import named_duals, named_parts
from fa_numba.frontend.saved_options import with_own_copies
from fa_numba.frontend.setting_checks import mask_shape
from fa_numba.gradients import Gradients


def attention(q: Any, k: Any, v: Any, *, out: Any = None, **options: Unpack[Options]) -> Any:
    """`softmax(scale * q @ k.T) @ v` for each head, without storing the scores. Returns `out`, or `(out, lse)`.

    q, k and v are NumPy arrays, or CuPy or other GPU arrays, in float16, bfloat16, float32 or float64. k and v may
    have fewer heads than q and another length, and v may have another head size. Query `i` sits at key position `p`.

    layout="bshd"         The axes: "bshd", "bhsd", or for three axes "bsd", "shd", "hsd". Two axes are (tokens, d).
    scale=None            1 / sqrt(d) by default.
    causal=False          Keeps keys `j <= p`.
    align="bottom_right"  `p = i + Nk - Nq`, or with "top_left" `p = i`.
    window=None           (left, right) keeps `p - left <= j <= p + right`. None leaves a side open.
    softcap=None          Turns a score `s` into `softcap * tanh(s / softcap)`.
    alibi_slopes=None     (H,) or (B, H). Adds `-slope * abs(p - j)`.
    bias=None             Added to the scores. Broadcasts to (B, H, Nq, Nk), in q's dtype or float32.
    mask=None             Boolean, and broadcasts likewise. True takes part.
    block_mask=None       A `BlockMask`.
    key_indices=None      Integers that broadcast to (B, Hkv, Nq, n): the blocks of keys that each query sees, in any
                          order. A negative entry is padding, and one that is given twice counts twice.
    key_block=1           Entry `c` names the keys from `c * key_block`. The last block may be short.
    score_mod=None        A function `(score, b, h, p, j, ...)` in NumPy, which returns the new score. It runs after
                          the bias and before the masks. `h` is the query head, and `b` the sequence's number.
    mask_mod=None         A function `(b, h, p, j, ...)`, which is True where a score takes part.
    mod_args=None         Arrays and numbers by name. Each function gets those that its later parameters name.
    sinks=None            (H,) logits that join each row's denominator.
    dropout_p=0.0, seed=None
                          Dropout after the softmax. The seed is an integer or a one-element array.
    cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None
                          The B + 1 offsets of packed sequences, and optional hints.
    seqlens_q=None, seqlens_k=None
                          The (B,) lengths in use of a batch that is padded on the right.
    return_lse=False      Also return the log of each row's denominator, (B, H, Nq).
    backend=None          "hopper", "mma", "portable" or "cpu". By default, the fastest that can run the call.
    out=None              An array to write the output into, which is returned. It must not overlap an input.
    """
    if not FORWARD_OPTIONS.issuperset(options):
        raise unknown_option("attention", options, FORWARD_OPTIONS)
    arrays = {"q": q, "k": k, "v": v} if out is None else {"q": q, "k": k, "v": v, "out": out}
    call = bind(arrays, options)
    return _forward(call, plans.plan_for(planners.forward, call), out)


def _forward(call: Call, plan: plans.Plan, out: Any) -> Any:
    if out is not None:
        check_writable(call, "out", out)
        check_overlap(call)
    results = plans.execute(call, plan)
    out = results.get("out", out)
    return (out, results["lse"]) if "lse" in results else out


def attention_backward(
    dout: Any, q: Any, k: Any, v: Any, out: Any, lse: Any, *, dlse: Any = None, **options: Unpack[BackwardOptions]
) -> Gradients:
    """The gradients of `attention`, from its results and the same options. They unpack as `dq, dk, dv`.

    dlse=None            The gradient that arrives through the LSE.
    deterministic=False  Gives the same bits on every run, at some cost in speed.
    bias_grad=False      Also computes `.dbias`, summed to the bias's shape. `.dsinks` comes whenever there are sinks.
    mod_grads=None       The names of the float arrays in `mod_args` whose gradients are wanted, in `.dmod_args`.
    """
    if not BACKWARD_OPTIONS.issuperset(options):
        raise unknown_option("attention_backward", options, BACKWARD_OPTIONS)
    call = bind({"q": q, "k": k, "v": v, "dout": dout, "out": out, "lse": lse}, {"dlse": dlse, **options})
    results = plans.run(planners.backward, call)
    if wanted := options.get("mod_grads"):
        results["dmod_args"] = {name: results.pop(f"d{mods.argument_name(name)}") for name in dict.fromkeys(wanted)}
    return Gradients(**results)


class Pullback:
    """The `backward(dout, dlse=None)` that `attention_vjp` returns. `seed` is the one that the forward pass used."""

    def __init__(self, arrays: tuple[Any, ...], options: dict[str, Any]):
        self._arrays, self._options = arrays, options

    @property
    def seed(self) -> Any:
        return self._options.get("seed")

    def __call__(self, dout: Any, dlse: Any = None) -> Gradients:
        return attention_backward(dout, *self._arrays, dlse=dlse, **self._options)


def attention_vjp(q: Any, k: Any, v: Any, **options: Unpack[BackwardOptions]) -> tuple[Any, Pullback]:
    """What `attention` returns, and a function `backward(dout, dlse=None)` that remembers the arrays and options.

    Dropout needs no seed here: one is drawn on the arrays' device, and shown as `backward.seed`. Arrays of integers
    and booleans are copied, except a `mask` or `mod_args` entry larger than q. Leave the others and the output
    unchanged until `backward` has run.
    """
    if not BACKWARD_OPTIONS.issuperset(options):
        raise unknown_option("attention_vjp", options, BACKWARD_OPTIONS)
    # The graphs are kept, since a number that a function closes over may change before the backward pass.
    remembered, seed = dict(options) if MODS.isdisjoint(options) else mods.traced(options, q), options.get("seed")
    if isinstance(window := options.get("window"), list):
        remembered["window"] = tuple(window)
    entropy = secrets.randbits(64) if seed is None and "dropout_p" in options else seed
    call = bind({"q": q, "k": k, "v": v}, {**remembered, "return_lse": True, "seed": entropy})
    plan = plans.plan_for(planners.forward, call)
    if len(call.arrays) > 3:
        plans.check(call, plan)  # bad input launches nothing
        remembered = with_own_copies(remembered, call)
    if options.get("dropout_p") and seed is None:
        plans.check(call, plan)
        remembered["seed"] = plans.run(planners.drawn_seed, call)["drawn"]
        call = bind({"q": q, "k": k, "v": v}, {**remembered, "return_lse": True})
        plan = plans.plan_for(planners.forward, call)
    compile_both_passes(call, plan)
    out, lse = plans.execute(call, plan).values()
    return (out, lse) if options.get("return_lse") else out, Pullback((q, k, v, out, lse), remembered)


def attention_jvp(primals: Sequence[Any], tangents: Sequence[Any], **options: Unpack[JvpOptions]) -> tuple[Any, Any]:
    """What `attention(*primals)` returns, and its derivative along the `tangents` of q, k and v, in one pass.

    A tangent has the shape and dtype of its array, or is None for zero. With `return_lse=True`, each of the two results
    is a pair of the output and the LSE.

    bias_tangent=None   The tangent of `bias`. It broadcasts to (B, H, Nq, Nk), in q's dtype or float32.
    sinks_tangent=None  That of `sinks`.
    """
    if not JVP_OPTIONS.issuperset(options):
        raise unknown_option("attention_jvp", options, JVP_OPTIONS)
    results = tuple(plans.run(planners.jvp, bind(named_duals(primals, tangents), options)).values())
    return (results[0], results[1]) if len(results) == 2 else (results[:2], results[2:])


def attention_with_kvcache(
    q: Any, k_cache: Any, v_cache: Any, *, out: Any = None, **options: Unpack[CacheOptions]
) -> Any:
    """Appends `k` and `v` to the caches in place, then attends to all that they hold. Returns `out`, or `(out, lse)`.

    The caches are (slots, capacity, Hkv, d), or (pages, page size, Hkv, d); with layout="bhsd", heads come second.
    It takes `layout`, `scale`, `causal`, `window`, `softcap`, `alibi_slopes`, `score_mod`, `mask_mod`, `mod_args`,
    `sinks`, `key_indices`, `key_block`, `return_lse`, `backend` and `out` as `attention` does.
    The last query sits at the last key. There is no backward pass.

    Both caches may be float8_e4m3fn. For latent attention, `v_cache` is `k_cache[..., :d_v]`, and `k` comes alone.

    cache_seqlens=None    An integer or (B,): the tokens held before this call, left padding included. The caller
                          advances it. None means that the caches are full.
    k=None, v=None        New tokens, with the axes of q, which are written from `cache_seqlens` on.
    page_table=None       (B, most pages): the pages of each sequence, in order.
    cache_batch_idx=None  (B,): each sequence's slot, if that is not its own number.
    cache_leftpad=None    (B,): the first token in use.
    rotary_cos=None, rotary_sin=None, rotary_interleaved=True
                          (positions, pairs) tables that rotate token `i` of q and of k at `cache_seqlens + i`.
                          Pair `t` is features 2t and 2t + 1, or if not interleaved, t and t + pairs.
    cu_seqlens_q=None, max_seqlen_q=None
                          The B + 1 offsets that pack q, k and v, and an optional hint.
    num_splits=None       The parts into which a GPU cuts each sequence's keys. If it is given, a sequence's result
                          does not depend on the others in the batch.
    k_scale=1, v_scale=1  For FP8 caches: a number or (Hkv,) in float32. A true value is the stored one times its scale.
                          A latent cache takes `k_scale` alone, which serves its values too.
    """
    if not CACHE_OPTIONS.issuperset(options):
        raise unknown_option("attention_with_kvcache", options, CACHE_OPTIONS)
    call = bind({"q": q, "k_cache": k_cache, "v_cache": v_cache} | ({} if out is None else {"out": out}), options)
    plan = plans.plan_for(planners.kvcache, call)
    if "k" in call.on_host:
        check_writable(call, "k_cache", k_cache)
        check_writable(call, "v_cache", v_cache)
    check_append(call)
    return _forward(call, plan, out)


def merge_attention(outs: Sequence[Any], lses: Sequence[Any], *, layout: str | None = None) -> tuple[Any, Any]:
    """The `(out, lse)` of attention over all the keys, from those of the same queries over disjoint parts of them.

    `layout` is that of the outputs, "bshd" by default. Give sinks to one part only.
    """
    call = bind(named_parts(outs, lses), {"layout": layout})
    out, lse = plans.run(planners.merge, call).values()
    return out, lse


def dropout_mask(shape: Sequence[int], dropout_p: float, seed: Any) -> Any:
    """The entries that dropout keeps, as booleans of shape `(B, H, Nq, Nk)`. Every back end keeps the same.

    The result is on the GPU if the seed is, and otherwise a NumPy array.
    """
    call = bind({}, {"shape": mask_shape("shape", shape), "dropout_p": dropout_p, "seed": seed})
    return plans.run(planners.dropout_mask, call)["mask"]


def explain(q: Any, k: Any, v: Any, *, gpu: str | None = None, **options: Unpack[BackwardOptions]) -> Explanation:
    """How `attention` and its backward pass would run: back end, tiles, FLOPs, bytes, workspace and copies.

    Nothing is compiled or launched. Lengths and masks on a GPU are read, which synchronises.

    gpu=None  Plans for a named GPU, such as "H100", that need not be present. q, k and v then need only a shape and
              a dtype.
    """
    if not BACKWARD_OPTIONS.issuperset(options):
        raise unknown_option("explain", options, BACKWARD_OPTIONS)
    arrays = {"q": q, "k": k, "v": v}
    if gpu is None:
        return explanation_of(bind(arrays, options))
    from fa_numba.frontend.absent_gpu import AbsentGpu  # which imports the simulator, for its list of GPUs

    return explanation_of(bind(arrays, options, AbsentGpu(gpu).adopt))
