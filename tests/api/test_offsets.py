"""The limit that docs/api.md gives for keys or values with a large common offset, and its remedy."""

import ml_dtypes
import numpy as np
import pytest

from fa_numba import reference


def gradient_errors(target, tokens=128):
    """The relative errors of dq and dk in norm, in percent, against float64 on the inputs before any centring."""
    q, k, v, dout = np.random.default_rng(0).standard_normal((4, 1, tokens, 2, 64)).astype(ml_dtypes.bfloat16)

    def shifted(array, offset):
        return (array.astype(np.float32) + offset).astype(array.dtype)

    def centred(array):
        return shifted(array, -array.astype(np.float32).mean(1, keepdims=True))

    def errors(given, run):
        results, exact = target.results(q, *run, dout), reference.attention_backward(dout, q, *given)
        pairs = (results["dq"].astype(float), exact.dq), (results["dk"].astype(float), exact.dk)
        return [100 * np.linalg.norm(ours - right) / np.linalg.norm(right) for ours, right in pairs]

    far_k, far_v = shifted(k, 8), shifted(v, 8)
    return {
        "none": errors((k, v), (k, v)),
        "keys": errors((far_k, v), (far_k, v)),
        "values": errors((k, far_v), (k, far_v)),
        "centred": errors((far_k, far_v), (centred(far_k), centred(far_v))),
    }


@pytest.mark.any_backend
@pytest.mark.only_on("interpreted", "gpu")
def test_a_common_offset_costs_accuracy_that_centring_restores(target):
    errors = gradient_errors(target)
    assert errors["keys"][0] > 4 * errors["none"][0] and errors["keys"][1] < 1.5 * errors["none"][1]
    assert min(errors["values"]) > 4 * max(errors["none"])
    assert max(errors["centred"]) < 2 * max(errors["none"]) < 0.6
