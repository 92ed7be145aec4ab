"""Plain attention, which the schedules are compared with."""

import numpy as np


def visibility(n, n_k, causal=False, window=None, block_mask=None):
    position, key = np.arange(n)[:, None] + n_k - n, np.arange(n_k)
    left, right = window or (None, None)
    seen = np.ones((n, n_k), bool)
    if causal:
        seen &= key <= position
    if left is not None:
        seen &= key >= position - left
    if right is not None:
        seen &= key <= position + right
    if block_mask is not None:
        blocks, (height, width) = block_mask
        seen &= blocks.repeat(height, 0).repeat(width, 1)[:n, :n_k]
    return seen


def plain_attention(q, k, v, dout, seen):
    scale = q.shape[1] ** -0.5
    scores = np.where(seen, q @ k.T * scale, -np.inf)
    lse = np.logaddexp.reduce(scores, axis=1)
    probs = np.exp(scores - np.where(seen.any(1), lse, 0)[:, None])
    dprobs = dout @ v.T
    dscores = probs * (dprobs - (probs * dprobs).sum(1, keepdims=True)) * scale
    return {"out": probs @ v, "lse": lse, "dq": dscores @ k, "dk": dscores.T @ q, "dv": probs.T @ dout}


def assert_computes(run, inputs, **masks):
    expected = plain_attention(**inputs, seen=visibility(len(inputs["q"]), len(inputs["k"]), **masks))
    names = ["dq", "dk", "dv"] if run.is_backward else ["out", *({"lse"} & set(run.outputs))]
    for name in names:
        np.testing.assert_allclose(run.outputs[name], expected[name], rtol=1e-10, atol=1e-11, equal_nan=False)
