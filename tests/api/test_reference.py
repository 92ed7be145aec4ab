"""The reference judges everything else, so it is checked here against arithmetic done another way."""

import math

import ml_dtypes
import numpy as np
import pytest

from fa_numba import BlockMask, dropout_mask, reference
from tests.accuracy import by_name
from tests.cases import FEATURES, PAIRWISE, Case, forward_only

SMALL = Case(18, 21, batch=2, heads=4, kv_heads=2, d=3, d_v=2, dtype="float64")
BANDS = [{}, {"causal": True}, {"window": (4, 2)}, {"causal": True, "window": (6, None), "align": "top_left"}]


def test_worked_example():
    k, v = np.array([[2.0], [1], [4], [3]]), np.array([[1.0, 0], [0, 1], [2, 0], [0, 2]])
    out, lse = reference.attention(np.ones((1, 1)), k, v, return_lse=True)
    np.testing.assert_allclose(out, [[1.37497284, 0.50582424]], atol=5e-9)
    np.testing.assert_allclose(lse, [math.log(sum(map(math.exp, range(1, 5))))])


def one_row(inputs, b, h, i, q, k, v):
    """The output and the LSE of query i of one head of sequence b, a score at a time."""
    option, n_q, n_k = inputs.get, len(q), len(k)
    position = i if option("align") == "top_left" else i + n_k - n_q
    left, right = option("window") or (None, None)
    keep = dropout_mask((b + 1, h + 1, n_q, n_k), option("dropout_p", 0), option("seed", 0))[b, h, i]

    def at(array, row, column):
        return array[b % array.shape[0], h % array.shape[1], row, column]

    total, out = math.exp(option("sinks")[h]) if "sinks" in inputs else 0, np.zeros(v.shape[1])
    for j in range(n_k):
        score = q[i] @ k[j] / math.sqrt(q.shape[1])
        if cap := option("softcap"):
            score = cap * math.tanh(score / cap)
        if "alibi_slopes" in inputs:
            score -= float(np.broadcast_to(option("alibi_slopes"), (2, 4))[b, h]) * abs(position - j)
        if "bias" in inputs:
            score += at(option("bias"), i, j)
        blocks = option("block_mask")
        hidden = (
            (option("causal") and j > position)
            or (left is not None and j < position - left)
            or (right is not None and j > position + right)
            or ("mask" in inputs and not at(option("mask"), i, j))
            or (blocks and not at(blocks.blocks, i // blocks.block_size[0], j // blocks.block_size[1]))
        )
        if not hidden:
            total += math.exp(score)
            out += math.exp(score) * v[j] * keep[j] / (1 - option("dropout_p", 0))
    return (out / total, math.log(total)) if total else (out, -math.inf)


@pytest.mark.parametrize("features", ["", *PAIRWISE])
@pytest.mark.parametrize("band", BANDS, ids=str)
def test_each_option_means_what_its_formula_says(features, band):
    inputs = forward_only(SMALL.but(features=features, **band).inputs())
    if "block_mask" in inputs:
        inputs["block_mask"] = BlockMask(np.array([[[[True, False], [True, True]]]]), 16)
    out, lse = reference.attention(**inputs, return_lse=True)

    def tokens(array, side, b):
        if "packed" in features:
            return array[slice(*inputs[f"cu_seqlens_{side}"][b : b + 2])]
        return array[b, : inputs.get(f"seqlens_{side}", [None] * 2)[b]]

    for b, h in np.ndindex(2, 4):
        q, k, v = (tokens(inputs[name], side, b) for name, side in ("qq", "kk", "vk"))
        for i in range(len(q)):
            row, row_lse = one_row(inputs, b, h, i, q[:, h], k[:, h // 2], v[:, h // 2])
            np.testing.assert_allclose(tokens(out, "q", b)[i, h], row, atol=1e-13)
            np.testing.assert_allclose(tokens(lse.mT, "q", b)[i, h], row_lse, atol=1e-13)


@pytest.mark.parametrize("features", ["", *FEATURES[:-1], *PAIRWISE])
@pytest.mark.parametrize("band", BANDS[::3], ids=str)
def test_gradients_match_finite_differences(features, band):
    inputs = SMALL.but(features=features, **band).inputs()
    if "sinks" in inputs:
        inputs["sinks"] = inputs["sinks"].astype(np.float64)
    dlse = inputs.get("dlse", np.zeros(1))
    for entry, length in enumerate(inputs.get("seqlens_q", []) if "dlse" in inputs else []):
        dlse[entry, :, length:] = 0  # no gradient flows from padding, though its LSE is the sink

    def loss(name, step):
        out, lse = reference.attention(**forward_only(inputs) | {name: inputs[name] + step}, return_lse=True)
        return (out * inputs["dout"]).sum() + (np.where(np.isneginf(lse), 0, lse) * dlse).sum()

    rng = np.random.default_rng(0)
    for name, gradient in by_name(reference.attention_backward(**inputs)).items():
        for _ in range(3):
            step = 1e-6 * rng.standard_normal(gradient.shape)
            difference = (loss(name[1:], step) - loss(name[1:], -step)) / 2
            assert difference == pytest.approx((gradient * step).sum(), rel=1e-6, abs=1e-13), name


@pytest.mark.parametrize(
    ("dtype", "value", "masks"),
    [
        *((dtype, -1e9, True) for dtype in (np.float32, ml_dtypes.bfloat16)),
        *((dtype, -9.9e8, False) for dtype in (np.float32, ml_dtypes.bfloat16)),
        (np.float16, -65504, True),
        (np.float16, -65472, False),
    ],
)
def test_which_biases_mask(dtype, value, masks):
    ones = np.ones((2, 4), dtype)
    np.testing.assert_allclose(reference.attention(ones, ones, ones, bias=np.array(value, dtype)), 0 if masks else 1)


def test_refuses_what_it_would_misread():
    ones = np.ones((2, 3, 4))
    with pytest.raises(ValueError, match="'bsd', 'shd' or 'hsd'"):
        reference.attention(ones, ones, ones)
    with pytest.raises(ValueError, match="align"):
        reference.attention(ones, ones, ones, layout="bsd", align="left")
    with pytest.raises(ValueError, match="layout must be"):
        reference.attention(ones, ones, ones, layout="bds")
    with pytest.raises(ValueError, match="bias is None"):
        reference.attention_backward(ones, ones, ones, ones, layout="bsd", bias_grad=True)
    with pytest.raises(TypeError, match="is_causal"):
        reference.attention(ones, ones, ones, layout="bsd", is_causal=True)
