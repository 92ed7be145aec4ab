"""Appends to caches that are views of one array."""

from types import SimpleNamespace

import numpy as np
import pytest

import fa_numba
from fa_numba import reference
from fa_numba.frontend.overlap import check_append
from tests.cases import normal
from tests.decoding.steps import FLOAT8

pytestmark = [pytest.mark.any_backend, pytest.mark.only_on("cpu", "interpreted")]

AT = np.s_
OVERWRITES = "the new v would overwrite the new k"
FIRST_FEATURES, LAST_FEATURES = AT[:2, :8, :2, :16], AT[:2, :8, :2, 8:16]


def step(target, keys, values, new_values=None, dtype=np.float16, **options):
    """The arguments of an append to two slices of a pool. v is the slice `new_values` of k, or else its own array."""
    rng = np.random.default_rng(0)
    pool = target.put(np.zeros((4, 16, 4, 32), dtype))
    k_cache, v_cache = target.view(pool, keys), target.view(pool, values)
    q, k, v = (normal(rng, (2, 3, 2, cache.shape[3]), np.float16) for cache in (k_cache, k_cache, v_cache))
    arguments = target.arguments(q=q, k=k, v=v, cache_seqlens=0, **options) | {"k_cache": k_cache, "v_cache": v_cache}
    if new_values:
        arguments["v"] = target.view(arguments["k"], new_values)
    return arguments


def assert_right(target, arguments):
    out = target.get(fa_numba.attention_with_kvcache(**arguments))
    exact = reference.attention(*(target.get(arguments[name]).astype(float) for name in "qkv"))
    np.testing.assert_allclose(out, exact, atol=4e-3)


def assert_refused(target, arguments):
    with pytest.raises(ValueError, match=OVERWRITES):
        fa_numba.attention_with_kvcache(**arguments)
    assert not target.get(arguments["k_cache"]).view(np.uint8).any()


@pytest.mark.parametrize(
    "values",
    [FIRST_FEATURES, LAST_FEATURES, AT[:2, :8, :2, 8:24], AT[:2, :8, 1:3, :16], AT[:2, 1:9, :2, :16], AT[1:3, :8, :2]],
)
def test_caches_that_overlap(target, values):
    assert_refused(target, step(target, FIRST_FEATURES, values))


@pytest.mark.parametrize("values", [AT[:2, :8, :2, 16:], AT[:2, :8, 2:, :16], AT[:2, 8:, :2, :16], AT[2:, :8, :2, :16]])
def test_caches_that_interleave(target, values):
    assert_right(target, step(target, FIRST_FEATURES, values))


@pytest.mark.parametrize("options", [{"page_table": [[0], [2]]}, {"cache_batch_idx": [0, 2]}])
def test_caches_a_page_apart_in_one_pool(target, options):
    assert_right(target, step(target, AT[:-1, :8, :2, :16], AT[1:, :8, :2, :16], **options))


@pytest.mark.filterwarnings("ignore:this call runs without tensor cores")
def test_values_that_are_the_last_features_of_the_keys(target):
    table = np.ones((8, 5), np.float32)
    assert_right(target, step(target, FIRST_FEATURES, LAST_FEATURES, AT[..., 8:]))
    assert_refused(target, step(target, FIRST_FEATURES, LAST_FEATURES, AT[..., :8]))
    assert_refused(target, step(target, FIRST_FEATURES, LAST_FEATURES, AT[..., 8:], FLOAT8, v_scale=2.0))
    assert_refused(target, step(target, FIRST_FEATURES, LAST_FEATURES, AT[..., 8:], rotary_cos=table, rotary_sin=table))


@pytest.mark.only_on("cpu")
def test_random_slices_are_right_or_refused(target):
    rng, refused = np.random.default_rng(0), 0

    def random_slices():
        return tuple(slice(start := rng.integers(size + 1), start + size) for size in (2, 8, 2, 16))

    for _ in range(60):
        arguments = step(target, random_slices(), random_slices())
        if np.shares_memory(arguments["k_cache"], arguments["v_cache"]):
            assert_refused(target, arguments)
            refused += 1
        else:
            assert_right(target, arguments)
    assert 0 < refused < 60


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("axis", range(4))
def test_large_caches_on_a_device_that_counts_strides_in_elements(target, axis):
    """PyTorch's does. Each array here is its own description, and keys and values alternate along `axis`."""
    shape, half = (64, 131072, 8, 128), np.dtype(np.float16)
    compact = [int(np.prod(shape[each + 1 :])) for each in range(4)]
    caches = shape, tuple(stride * (1 + (each <= axis)) for each, stride in enumerate(compact)), half, 0
    device = SimpleNamespace(describe=lambda array: (array.address, array.description), strides_in_bytes=False)

    def check(distance):
        addresses = {"k_cache": 4096, "v_cache": 4096 + distance * half.itemsize, "k": 2**40, "v": 2**41}
        arrays = {name: SimpleNamespace(address=at, description=caches, shape=shape) for name, at in addresses.items()}
        check_append(SimpleNamespace(device=device, arrays=arrays))

    check(compact[axis])
    with pytest.raises(ValueError, match=OVERWRITES):
        check(2 * compact[axis])
