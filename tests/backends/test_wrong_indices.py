"""Wrong lengths and offsets that only the GPU can read: NaN for the sequence, and an error at the next call."""

import numpy as np
import pytest

import fa_numba
from tests.accuracy import by_name
from tests.cases import PAIRWISE, Case, forward_only, int32

pytestmark = pytest.mark.only_on("interpreted", "gpu")
OFFSETS = int32(0, 20, 50, 60, 100, 130)


def both_passes(target, inputs, **wrong):
    """Every result, and what each pass reported. The backward pass starts from the right call's output."""
    right, arguments = target.arguments(**inputs), target.arguments(**inputs | wrong)
    saved = dict(zip(("out", "lse"), fa_numba.attention(**forward_only(right), return_lse=True), strict=True))
    results = dict(zip(saved, fa_numba.attention(**forward_only(arguments), return_lse=True), strict=True))
    messages = [target.reported()]
    results |= by_name(fa_numba.attention_backward(**arguments, **saved))
    messages.append(target.reported())
    return {name: target.get(array).astype(np.float32) for name, array in results.items()}, messages


@pytest.mark.parametrize("length", [-1, 71, 2**31 - 1])
@pytest.mark.parametrize("name", ["seqlens_q", "seqlens_k"])
@pytest.mark.parametrize("features", ["padded", pytest.param(PAIRWISE[2], marks=pytest.mark.wide)])
def test_wrong_length(target, features, name, length):
    inputs = Case(40, 70, 3, heads=1, causal=True, features=features).inputs()
    good, wrong = target.check(**inputs), inputs[name].copy()
    wrong[1] = length
    results, messages = both_passes(target, inputs, **{name: wrong})
    assert all(f"wrong {name} for sequence 1," in message for message in messages)
    for name, result in results.items():
        if len(result) == 3:
            assert np.isnan(result[1]).all()
            np.testing.assert_array_equal(result[[0, 2]], good[name][[0, 2]])
        else:  # a sum over the batch
            assert np.isnan(result).all()


@pytest.mark.any_backend
def test_wrong_length_of_keys_in_decoding(target):
    inputs = forward_only(Case(1, 600, 3).inputs()) | {"seqlens_k": int32(600, 20, 300)}
    good, found = target.check(**inputs), target.results(**inputs | {"seqlens_k": int32(600, 601, 300)})
    assert "wrong seqlens_k for sequence 1," in target.reported()
    for name, result in found.items():
        assert np.isnan(result[1]).all()
        np.testing.assert_array_equal(result[[0, 2]], good[name][[0, 2]])


@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize(
    ("index", "value", "first", "stop"),
    [(0, 5, 0, 1), (0, -1, 0, 1), (2, 10, 0, 3), (2, 70, 1, 4), (2, 9999, 1, 5), (3, -4, 0, 4), (5, 131, 4, 5)],
)
def test_wrong_offset_spoils_the_sequences_that_it_touches(target, name, index, value, first, stop):
    inputs = Case(26, 26, 5, heads=1, causal=True, features="packed").inputs()
    inputs |= {"cu_seqlens_q": OFFSETS, "cu_seqlens_k": OFFSETS}
    good, wrong, spoiled = target.check(**inputs), OFFSETS.copy(), slice(OFFSETS[first], OFFSETS[stop])
    wrong[index] = value
    results, messages = both_passes(target, inputs, **{name: wrong})
    assert all(f"wrong {name} for sequence" in message for message in messages)
    for name, result in results.items():
        result, expected = (array.T if name == "lse" else array for array in (result, good[name]))
        assert np.isnan(result[spoiled]).all()
        np.testing.assert_array_equal(np.delete(result, spoiled, 0), np.delete(expected, spoiled, 0))


GARBAGE = [(-7, 2**31 - 1, 50, -(2**31)), (90, 60, 30, 0), (0, 101, 4000, 4001), (0, 100, 0, 100)]


@pytest.mark.parametrize("garbage", GARBAGE, ids=str)
@pytest.mark.parametrize("features", ["packed", "padded", PAIRWISE[1], PAIRWISE[4]])
def test_garbage_stays_in_bounds(target, features, garbage):
    """No kernel may hang or, when interpreted, leave a buffer."""
    packed = "packed" in features
    inputs = Case(*((33, 33, 3) if packed else (40, 70, 4)), heads=1, causal=True, features=features).inputs()
    prefix = "cu_seqlens" if packed else "seqlens"
    results, _ = both_passes(target, inputs, **{f"{prefix}_q": int32(*garbage), f"{prefix}_k": int32(*garbage[::-1])})
    assert np.isnan(results["dq"]).all() if packed else np.isnan(results["dq"]).all((1, 2, 3)).any()


@pytest.mark.any_backend
def test_the_call_that_raises_does_nothing(target):
    inputs = forward_only(Case(40, 70, 3, heads=1, features="padded").inputs())
    arguments, out = target.arguments(**inputs), target.put(np.ones_like(inputs["q"]))
    fa_numba.attention(**arguments | {"seqlens_k": target.put(int32(1, 2, -3))})
    target.synchronise()
    with pytest.raises(ValueError, match="an earlier call on this GPU had a wrong seqlens_k for sequence 2"):
        fa_numba.attention(**arguments, out=out)
    assert (target.get(out) == 1).all()
    fa_numba.attention(**arguments, out=out)
    np.testing.assert_array_equal(target.get(out), target.check(**inputs)["out"])
