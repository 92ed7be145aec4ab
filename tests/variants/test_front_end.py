"""What the public functions do with `score_mod`, `mask_mod`, `mod_args` and `mod_grads` before any kernel runs."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import fa_numba
from fa_numba.frontend import planners
from fa_numba.frontend.absent_gpu import AbsentGpu
from fa_numba.frontend.binding import arguments_of, bind
from fa_numba.runtime.arguments import signature
from fa_numba.runtime.constants import constant
from fa_numba.runtime.program import Program
from tests.cases import normal
from tests.variants.functions import documents, t5

Q = normal(np.random.default_rng(0), (1, 40, 2, 8), np.float32)
T5_ARGS = {"table": Q[0, :16, :, 0].T.copy(), "buckets": np.arange(81, dtype=np.int32) // 6}


def planned(planner, n, **options):
    """The program of a call on an H100."""
    x, gpu = SimpleNamespace(shape=(1, n, 2, 128), dtype="bfloat16"), AbsentGpu("H100")
    arrays = dict.fromkeys("qkv", x)
    if planner is planners.backward:
        arrays |= {"dout": x, "out": x, "lse": SimpleNamespace(shape=(1, 2, n), dtype="float32")}
    call = bind(arrays, options, gpu.adopt)
    planner(program := Program(gpu.card), gpu.card, arguments_of(call.kind, call.numbers, gpu))
    return program


def kernels(n, **options):
    program = planned(planners.forward, n, **options)
    return {(launch.spec, signature(launch.arguments)) for launch in program.launches + program.precompiled}


@pytest.mark.quick
def test_only_a_new_structure_or_constant_needs_a_new_kernel():
    def options(n, reach, step):
        return {
            "mask_mod": lambda b, h, p, j, ids, reach: (ids[p] == ids[j]) & (p - j < reach * step),
            "mod_args": {"ids": np.zeros(n, np.int32), "reach": reach, "unread": np.zeros((n,) * (n % 3))},
        }

    assert kernels(300, **options(300, 5, 2)) == kernels(9001, **options(9001, -70, 2))
    assert kernels(300, **options(300, 5, 2)) != kernels(300, **options(300, 5, 3))


def test_a_dense_mask_needs_the_same_kernels_at_every_length():
    small, large = (kernels(n, mask=np.broadcast_to(True, (n, n))) for n in (64, 8192))
    assert small == large


def test_a_table_s_gradient_takes_memory_linear_in_the_length():
    options = {"score_mod": t5, "mod_args": T5_ARGS}
    extra = {
        planned(planners.backward, n, **options, mod_grads=["table"]).workspace_bytes
        - planned(planners.backward, n, **options).workspace_bytes
        for n in (4096, 131_072)
    }
    assert len(extra) == 1 and extra.pop() < 2**16


def test_constants_survive_pickling_and_differ_by_value():
    assert pickle.loads(pickle.dumps(constant("one"))) == constant("one") != constant("two")


def test_a_closed_over_number_is_never_stale_and_the_backward_pass_keeps_the_forward_s():
    def exact(factor):
        return fa_numba.reference.attention_backward(Q, Q, Q, Q, scale=factor / 8**0.5).dq

    factor, pullbacks = 0, []

    def scaled(score, b, h, p, j):
        return score * factor

    for factor in (0.5, 2.0):  # noqa: B007
        pullbacks.append(fa_numba.attention_vjp(Q, Q, Q, score_mod=scaled)[1])
    for own, backward in zip((0.5, 2.0), pullbacks, strict=True):
        np.testing.assert_allclose(backward(Q).dq, exact(own), atol=2e-5)


@pytest.mark.any_backend
def test_gradients_without_scores_are_zero(target):
    mod_args = T5_ARGS | {"unread": np.ones(3, np.float16)}
    options = {"score_mod": t5, "mod_args": mod_args, "mod_grads": ["table", "unread"]}
    results = target.results(q=Q[:, :0], k=Q, v=Q, dout=Q[:, :0], **options)
    for name in ("table", "unread"):
        np.testing.assert_array_equal(results[f"d{name}"], np.zeros_like(mod_args[name]), strict=True)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"score_mod": "t5"}, TypeError, "score_mod must be a function"),
        ({"score_mod": t5, "mod_args": [1]}, TypeError, "mod_args must be a dict"),
        ({"score_mod": t5}, TypeError, "parameter 'table', which mod_args lacks"),
        ({"mask_mod": t5, "mod_args": T5_ARGS}, TypeError, "parameter 'j', which mod_args lacks"),
        ({"mod_args": T5_ARGS}, ValueError, "both are None"),
        ({"mask_mod": documents, "mod_args": {"ids": "abc"}}, TypeError, r"mod_args\['ids'\] must be an array"),
        ({"mask_mod": documents, "mod_args": {"ids": np.zeros((1, 9), complex)}}, TypeError, "is complex128"),
        ({"mask_mod": documents, "mod_args": {"ids": np.zeros((1, 0), int)}}, ValueError, "no element"),
        ({"mask_mod": documents, "mod_args": {"ids": np.broadcast_to(0, (1, 2**31))}}, ValueError, "fit int32"),
        ({"score_mod": t5, "mod_args": T5_ARGS, "mod_grads": "table"}, TypeError, "must be a list"),
        ({"score_mod": t5, "mod_args": T5_ARGS, "mod_grads": ["tabel"]}, ValueError, "names 'tabel'"),
        ({"score_mod": t5, "mod_args": T5_ARGS, "mod_grads": ["buckets"]}, TypeError, "has dtype int32"),
        ({"score_mod": t5, "mod_args": T5_ARGS | {"x": 1.0}, "mod_grads": ["x"]}, TypeError, "which is a number"),
        ({"score_mod": t5, "mod_args": T5_ARGS, "seqlens_k": [9]}, ValueError, "pass seqlens_q too"),
    ],
)
def test_bad_input_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        fa_numba.attention_vjp(Q, Q, Q, **options)


@pytest.mark.parametrize("options", [{}, {"window": (150, 70)}, {"causal": True, "align": "top_left"}])
@pytest.mark.parametrize("has_mask_mod", [False, True])
def test_explain_counts_the_tiles_of_packed_sequences(options, has_mask_mod):
    lengths = [(300, 420), (0, 5), (129, 128), (300, 420)]
    offsets = [np.cumsum([0, *side]) for side in zip(*lengths, strict=True)]
    q, k = (np.zeros((side[-1], 2, 64), np.float16) for side in offsets)
    options = options | {"cu_seqlens_q": offsets[0], "cu_seqlens_k": offsets[1]}
    options["mask_mod"] = (lambda b, h, p, j: j >= 100 * (b + h)) if has_mask_mod else None
    is_live, counts = fa_numba.reference.attention_weights(q, k, **options) > 0, np.zeros(3, int)
    one = fa_numba.explain(q, k, k, **options, gpu="H100").forward
    for b, (n_q, n_k) in enumerate(lengths):
        for h, i, j in np.ndindex(2, -(-n_q // one.query_tile), -(-n_k // one.key_tile)):
            tile = is_live[b, h, :n_q, :n_k][i * one.query_tile :, j * one.key_tile :][: one.query_tile, : one.key_tile]
            counts[1 if tile.all() else 2 if tile.any() else 0] += 1
    # Two masks that each leave part of a tile may leave none of it together.
    assert one.tiles.full == counts[1] and sum(one.tiles) == counts.sum()
    assert one.tiles.skipped <= counts[0] if has_mask_mod and len(options) > 3 else one.tiles.skipped == counts[0]
