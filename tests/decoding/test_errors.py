"""Bad input raises before any launch, naming the argument, what came and what would work."""

import re

import numpy as np
import pytest

import fa_numba
from tests.cases import int32
from tests.decoding.steps import FLOAT8

pytestmark = [pytest.mark.any_backend, pytest.mark.only_on("cpu", "interpreted")]


def zeros(*shape, dtype=np.float16):
    return np.zeros(shape, dtype)


GOOD = {"q": zeros(2, 3, 4, 8), "k_cache": zeros(2, 10, 2, 8), "v_cache": zeros(2, 10, 2, 6), "cache_seqlens": [4, 0]}
GOOD |= {"k": zeros(2, 3, 2, 8) + 1, "v": zeros(2, 3, 2, 6) + 1}
ROTARY = {"rotary_cos": zeros(10, 4), "rotary_sin": zeros(10, 4)}
FP8 = {"k_cache": zeros(2, 10, 2, 8, dtype=FLOAT8), "v_cache": zeros(2, 10, 2, 6, dtype=FLOAT8)}
NO_APPEND = {"k": None, "v": None}

WRONG_TYPES = [
    ({"dropout_p": 0.1}, "dropout_p"),
    ({"block_table": int32(0)}, "did you mean 'page_table'?"),
    ({"k_cache": zeros(2, 10, 2, 8, dtype=np.float32)}, "k_cache has dtype float32; it must be float16, like q"),
    ({"v": zeros(2, 3, 2, 6, dtype=np.float32)}, "v has dtype float32; it must be float16, like q"),
    ({"k_cache": FP8["k_cache"]}, "v_cache has dtype float16; it must be float8_e4m3fn, like k_cache"),
    ({"v_cache": FP8["v_cache"]}, "v_cache has dtype float8_e4m3fn; it must be float16, like k_cache"),
    (FP8 | {"k": zeros(2, 3, 2, 8, dtype=FLOAT8)}, "k has dtype float8_e4m3fn; it must be float16, like q"),
    (FP8 | {"k_scale": np.ones(2)}, "k_scale has dtype float64; it must be float32, unless it is a number"),
    (FP8 | {"k_scale": "1"}, "k_scale must be an array of numbers"),
    ({"cache_seqlens": 1.5}, "cache_seqlens has dtype float64; it must be int32 or int64"),
    ({"num_splits": 2.0}, "num_splits must be an integer or None, not 2.0"),
    (ROTARY | {"rotary_cos": zeros(10, 4, dtype=np.float64)}, "rotary_cos has dtype float64; it must be float16 or"),
]
WRONG_VALUES = [
    ({"v": None}, "k and v go together"),
    ({"k_scale": 2.0}, "k_scale is for caches of float8_e4m3fn, but k_cache has dtype float16"),
    (FP8 | {"v_scale": [1, 2, 3]}, "v_scale has shape (3,); it must be (2,) or ()"),
    *(
        (FP8 | {"k_scale": scale}, "k_scale must be positive and finite in float32")
        for scale in (0, -1.0, np.nan, np.float16("inf"), 1e39, 1e-46, 10**400, [1, 0], [1e39, 1])
    ),
    ({"cache_seqlens": None}, "k and v are appended at cache_seqlens, which is None"),
    ({"cache_seqlens": [1, 2, 3]}, "cache_seqlens has shape (3,)"),
    ({"cache_seqlens": -1}, "cache_seqlens is -1; it must be from 0 to the capacity of 10 tokens"),
    ({"cache_seqlens": 2**70}, "it must be from 0 to the capacity of 10 tokens"),
    ({"k": zeros(2, 3, 4, 8)}, "k has shape (2, 3, 4, 8)"),
    ({"v": zeros(2, 2, 2, 6)}, "v has shape (2, 2, 2, 6)"),
    ({"k_cache": zeros(1, 10, 2, 8), "v_cache": zeros(1, 10, 2, 6)}, "k_cache has 1 slots for 2 sequences"),
    ({"k_cache": np.broadcast_to(zeros(10, 2, 8), (2, 10, 2, 8))}, "k_cache is a broadcast view"),
    ({"page_table": [0, 1]}, "page_table has shape (2,); it must be (2, most pages of a sequence)"),
    ({"page_table": [[0], [1]], "cache_leftpad": [0, 0]}, "cache_leftpad cannot be combined with page_table"),
    ({"num_splits": 129}, "num_splits must be from 1 to 128"),
    ({"num_splits": 0}, "num_splits must be from 1 to 128, or None"),
    ({"max_seqlen_q": 3}, "max_seqlen_q describes packed sequences"),
    ({"rotary_cos": zeros(10, 4)}, "rotary_cos and rotary_sin go together"),
    (ROTARY | NO_APPEND, "rotary_cos rotates q and the new keys, but k is None"),
    (ROTARY | {"rotary_cos": zeros(9, 4)}, "a position for each of the 10 tokens"),
    (ROTARY | {"rotary_cos": zeros(10, 5)}, "from 1 to 4 pairs"),
    (ROTARY | {"rotary_sin": zeros(10, 3)}, "rotary_sin has shape (10, 3)"),
]
WRONG_INDICES = [
    ({"cache_seqlens": [4, 8]}, "cache_seqlens[1] is 8; the new tokens would pass the capacity of 10"),
    (NO_APPEND | {"cache_seqlens": [11, 0]}, "cache_seqlens[0] is 11; it must be from 0 to the capacity"),
    ({"cache_batch_idx": [0, 2]}, "cache_batch_idx[1] is 2; k_cache has 2 slots"),
    ({"cache_leftpad": [5, 0]}, "cache_leftpad[0] is 5; it must be from 0 to cache_seqlens"),
    ({"page_table": [[0, -1], [1, 2]], "cache_seqlens": [0, 8]}, "page_table[1, 1] is 2; k_cache has 2 pages"),
]


def assert_refused(target, changes, error, message):
    arguments = target.arguments(**GOOD | changes)
    with pytest.raises(error, match=re.escape(message)):
        fa_numba.attention_with_kvcache(**arguments)
    assert not target.get(arguments["v_cache"]).any()
    assert target.kind == "cpu" or not target.device.launches


@pytest.mark.parametrize(("changes", "message"), WRONG_TYPES)
def test_wrong_types(target, changes, message):
    assert_refused(target, changes, TypeError, message)


@pytest.mark.parametrize(("changes", "message"), WRONG_VALUES + WRONG_INDICES)
def test_wrong_values(target, changes, message):
    assert_refused(target, changes, ValueError, message)


@pytest.mark.only_on("interpreted")
@pytest.mark.parametrize(("changes", "message"), WRONG_INDICES)
def test_indices_on_the_device_are_checked_on_request(target, changes, message, monkeypatch):
    monkeypatch.setenv("FA_NUMBA_CHECK", "1")
    arrays = {name: np.array(value, np.int32) for name, value in (GOOD | changes).items() if isinstance(value, list)}
    assert_refused(target, changes | arrays, ValueError, message)


@pytest.mark.only_on("interpreted")
@pytest.mark.parametrize("name", ["cache_seqlens", "cache_batch_idx"])
def test_index_that_would_wrap_to_a_good_one_when_uploaded(target, name):
    assert_refused(target, {name: [2**32, 1]}, ValueError, f"{name}[0] is 4294967296")


def test_one_array_for_both_caches(target):
    arguments = target.arguments(**GOOD | {"v": GOOD["k"] + 1})
    with pytest.raises(ValueError, match="k_cache and v_cache are one array"):
        fa_numba.attention_with_kvcache(**arguments | {"v_cache": arguments["k_cache"]})
    assert not target.get(arguments["k_cache"]).any()


@pytest.mark.only_on("cpu")
def test_cache_that_cannot_take_an_append(target):
    frozen = zeros(2, 10, 2, 8)
    frozen.flags.writeable = False
    assert_refused(target, {"k_cache": frozen}, ValueError, "k_cache is read-only")
    doubles = {name: value.astype(float) for name, value in GOOD.items() if isinstance(value, np.ndarray)}
    assert_refused(target, doubles | {"k_cache": frozen.tolist()}, TypeError, "cannot be written in place")
