"""Nothing is lost or overwritten. The interpreter also faults on any access outside an array."""

import numpy as np
import pytest

import fa_numba
from tests.cases import VIEWS, assert_same_bits, cases, int32, viewed
from tests.decoding.steps import CACHES, PACKED, UNEVEN, Step, check, judged, results

pytestmark = pytest.mark.any_backend
on_device = pytest.mark.only_on("interpreted", "gpu")
MARKER, LARGEST = 7, 2**31 - 1


class Fenced:
    """Caches with a slot or a page of markers on either side, in the same allocation."""

    def __init__(self, target, inputs):
        self.target, self.inputs = target, inputs
        margins = [(1, 1), (0, 0), (0, 0), (0, 0)]
        self.wholes = {name: target.put(np.pad(inputs[name], margins, constant_values=MARKER)) for name in CACHES}

    def attend(self, **changes):
        caches = {name: self._inner(whole) for name, whole in self.wholes.items()}
        return self.target.get(
            fa_numba.attention_with_kvcache(**self.target.arguments(**self.inputs | changes) | caches)
        )

    def caches(self):
        wholes = {name: self.target.get(whole) for name, whole in self.wholes.items()}
        assert all((whole[[0, -1]] == MARKER).all() for whole in wholes.values())
        return {name: whole[1:-1] for name, whole in wholes.items()}

    def _inner(self, whole):
        if self.target.kind == "interpreted":
            return type(whole)(whole.device, whole.buffer, whole.strides[0], whole.host[1:-1])
        return whole[1:-1]


FULL = Step(levels=(12, 12, 12), n_q=4, spare=0)


@pytest.mark.parametrize("levels", [16, 13, [12, 16, 0]], ids=str)
@cases(FULL, FULL.but(page=8), FULL.but(n_q=(1, 4, 0)))
def test_append_past_the_capacity_raises_when_the_length_is_on_the_host(target, case, levels):
    fenced = Fenced(target, inputs := case.inputs())
    offsets = inputs["cu_seqlens_q"].tolist() if "cu_seqlens_q" in inputs else None
    with pytest.raises(ValueError, match="would pass the capacity of 16, so nothing was written"):
        fenced.attend(cache_seqlens=levels, cu_seqlens_q=offsets)
    assert_same_bits(fenced.caches(), inputs)


def assert_only_one_is_spoiled(target, fenced, out, good, sequence, name):
    """That sequence is NaN and is reported, and the others have the `good` results and caches."""
    inputs = fenced.inputs
    tokens = slice(*inputs["cu_seqlens_q"][sequence:][:2]) if "cu_seqlens_q" in inputs else sequence
    assert np.isnan(out[tokens]).all()
    np.testing.assert_array_equal(np.delete(out, tokens, 0), np.delete(good["out"], tokens, 0))
    assert f"wrong {name} for sequence {sequence}," in target.reported()
    places = inputs.get("page_table", inputs.get("cache_batch_idx", np.arange(sequence + 1)))
    own = np.extract(places[sequence] >= 0, places[sequence])
    for name, cache in fenced.caches().items():
        np.testing.assert_array_equal(np.delete(cache, own, 0), np.delete(good[name], own, 0))


@on_device
@pytest.mark.parametrize("level", [14, 16, 17, LARGEST, -2, -LARGEST])
@cases(FULL, FULL.but(page=8), FULL.but(pairs=32, num_splits=2), wide=[FULL.but(page=8, dtype="float32")])
def test_wrong_length_on_the_device(target, case, level):
    inputs = case.inputs()
    good, fenced = check(target, **inputs), Fenced(target, inputs)
    out = fenced.attend(cache_seqlens=int32(12, level, 12))
    assert_only_one_is_spoiled(target, fenced, out, good, 1, "cache_seqlens")
    own = inputs["page_table"][1] if case.page else [1]
    for name, cache in fenced.caches().items():
        np.testing.assert_array_equal(cache[own], inputs[name][own])


@on_device
@pytest.mark.parametrize(
    ("name", "value"),
    [("cache_leftpad", -1), ("cache_leftpad", 34), ("cache_seqlens", 2**32 + 33), ("cache_batch_idx", 2**32)],
)
def test_wrong_left_padding_and_indices_that_do_not_fit_32_bits(target, name, value):
    inputs = Step(features="slots pads").inputs()
    inputs |= {name: inputs[name].astype(np.int64) for name in ("cache_leftpad", "cache_seqlens", "cache_batch_idx")}
    good, fenced = check(target, **inputs), Fenced(target, inputs)
    out = fenced.attend(**{name: np.append(inputs[name][:2], value)})
    assert_only_one_is_spoiled(target, fenced, out, good, 2, name)


@on_device
def test_queries_past_the_rotary_tables(target):
    inputs = FULL.but(pairs=32, num_splits=2).inputs()
    inputs |= {name: inputs[name][:, :1] for name in "kv"}
    good, fenced = check(target, **inputs), Fenced(target, inputs)
    out = fenced.attend(cache_seqlens=int32(12, 13, 12))
    assert_only_one_is_spoiled(target, fenced, out, good, 1, "cache_seqlens")


@on_device
@pytest.mark.parametrize("queries", [1, 40], ids=["decoding", "prefill"])
@pytest.mark.parametrize("backend", [None, "mma", "portable"])
def test_a_missing_page_does_not_give_another_sequences_values(target, backend, queries):
    q, k = np.zeros((2, queries, 4, 64), np.float16), np.zeros((4, 16, 2, 64), np.float16)
    v = np.broadcast_to(np.float16([1, 1, 777, 777])[:, None, None, None], k.shape).copy()
    indices = {"page_table": np.int32([[0, -1], [3, -1]]), "cache_seqlens": int32(17, 16)}
    arguments = target.arguments(q=q, k_cache=k, v_cache=v, **indices) | {"backend": backend}
    out, lse = map(target.get, fa_numba.attention_with_kvcache(**arguments, return_lse=True))
    assert np.isnan(out[0]).all() and np.isnan(lse[0]).all() and (out[1] == 777).all()
    if target.kind == "interpreted" and backend != "portable":  # which reads each number several times
        read = sum(launch.by_buffer[arguments["v_cache"].buffer.address].read for launch in target.device.launches)
        assert read % v[:2].nbytes == 0  # pages 0 and 3, and no row besides
    assert "wrong page_table for sequence 0," in target.reported()


@on_device
def test_page_on_the_host_does_not_wrap_to_a_good_one(target):
    """With the lengths on the device, the host cannot tell which entries are in use."""
    fenced = Fenced(target, inputs := FULL.but(page=8).inputs())
    assert np.isnan(fenced.attend(page_table=(inputs["page_table"].astype(np.int64) + 2**32).tolist())).all()
    assert "wrong page_table" in target.reported()
    assert_same_bits(fenced.caches(), inputs)


@on_device
@cases(Step(page=16, window=(20, 0), n_q=2), PACKED.but(page=16, window=(20, 0)))
def test_pages_before_the_window_may_be_missing_on_the_device(target, case):
    inputs = case.inputs()
    good, table = check(target, **inputs), inputs["page_table"].copy()
    table[0, :3] = -1  # the first query, at 70, sees from 50 on
    assert_same_bits(good, results(target, **inputs | {"page_table": table}))


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        (FULL, {"cache_batch_idx": [0, 2, 0], "cache_seqlens": [12, 12, 9]}, "0 and 2 both append to row 12 of slot 0"),
        (FULL.but(page=8), {"page_table": [[0, 1], [2, 3], [4, 3]]}, "1 and 2 both append to row 4 of page 3"),
        (FULL.but(page=8, n_q=(1, 4, 0)), {"page_table": [[0, 1], [2, 1], [4, 5]]}, "0 and 1 both append to row 4"),
        (FULL.but(page=2), {"page_table": np.arange(24).reshape(3, 8).clip(0, 22).tolist()}, "2 and 2 both append"),
    ],
)
def test_two_appends_to_one_place_are_refused(target, case, changes, message):
    fenced = Fenced(target, inputs := case.inputs())
    on_host = {name: inputs[name].tolist() for name in ("cache_seqlens", "cu_seqlens_q") if name in inputs}
    with pytest.raises(ValueError, match=message):
        fenced.attend(**on_host | changes)
    assert_same_bits(fenced.caches(), inputs)


def test_appends_to_different_rows_of_one_slot_work(target):
    check(target, **FULL.inputs() | {"cache_batch_idx": [0, 2, 0], "cache_seqlens": [12, 12, 8]})


def test_idle_sequences_may_have_any_length(target):
    fenced = Fenced(target, inputs := FULL.but(n_q=(1, 4, 0)).inputs())
    assert not fenced.attend(cu_seqlens_q=[0, 0, 0, 0], cache_seqlens=-1).any()
    assert_same_bits(fenced.caches(), inputs)


@on_device
@pytest.mark.parametrize("entry", ["-1", "just past the end", "largest"])
@cases(
    Step(page=16, n_q=2), Step(features="slots"), PACKED.but(page=7), PACKED.but(page=16), PACKED.but(features="slots")
)
def test_wrong_page_or_slot(target, case, entry):
    inputs, name = case.inputs(), "page_table" if case.page else "cache_batch_idx"
    good, fenced, wrong = check(target, **inputs), Fenced(target, inputs), inputs[name].copy()
    wrong.reshape(len(wrong), -1)[2, 0] = {"-1": -1, "just past the end": len(inputs["k_cache"]), "largest": LARGEST}[
        entry
    ]
    assert_only_one_is_spoiled(target, fenced, fenced.attend(**{name: wrong}), good, 2, name)


@on_device
@cases(UNEVEN.but(page=7), wide=[Step(levels=(9, 900, 70), page=64, d=576, d_v=512, heads=64, kv_heads=1)])
def test_one_wrong_page_among_many_splits(target, case):
    inputs = case.inputs()
    good, fenced, wrong = check(target, **inputs), Fenced(target, inputs), inputs["page_table"].copy()
    wrong[1, 500 // case.page] = -1
    assert_only_one_is_spoiled(target, fenced, fenced.attend(page_table=wrong), good, 1, "page_table")


@on_device
@pytest.mark.parametrize("offsets", [(0, 1, 1, 76, 80), (0, 1, 1, 78, 77), (0, 1, 1, 76, 2**31 - 1)], ids=str)
def test_wrong_offsets_append_nothing_through_entries_that_are_not_in_use(target, offsets):
    inputs = PACKED.but(page=16).inputs()
    inputs["page_table"] = np.where(inputs["page_table"] < 0, inputs["page_table"][0, 0], inputs["page_table"])
    good, fenced = check(target, **inputs), Fenced(target, inputs)
    out = fenced.attend(cu_seqlens_q=int32(*offsets))
    assert np.isnan(out[76:]).all() and "wrong cu_seqlens_q" in target.reported()
    np.testing.assert_array_equal(out[0], good["out"][0])
    for name, cache in fenced.caches().items():
        np.testing.assert_array_equal(cache[inputs["page_table"][0, :5]], good[name][inputs["page_table"][0, :5]])


@on_device
@cases(
    PACKED.but(features="slots pads", pairs=8),
    PACKED.but(page=16),
    UNEVEN.but(page=7, n_q=(1, 9, 0, 70, 1), pairs=8),
)
def test_any_indices_stay_inside_the_arrays(target, case):
    rng, inputs = np.random.default_rng(0), case.inputs()
    names = [name for name, array in inputs.items() if getattr(array, "dtype", None) == np.int32]
    for _ in range(4):
        fenced, values = Fenced(target, inputs), int32(-LARGEST - 1, -1, 0, 1, 2, 3, 40, 78, 200)
        wrong = {name: rng.choice(values, inputs[name].shape) for name in names}
        wrong["cu_seqlens_q"][rng.integers(len(case.levels) + 1)] = LARGEST
        fenced.attend(**wrong)
        target.reported()
        fenced.caches()


@pytest.mark.parametrize("garbage", [0, np.inf])
@cases(
    Step(features="slots pads", num_splits=2),
    UNEVEN.but(page=16),
    PACKED.but(features="pads"),
    PACKED.but(page=7),
    PACKED.but(page=16),
)
def test_unused_rows_and_pages_change_no_bit(target, case, garbage):
    inputs = case.inputs()
    other = {name: np.nan_to_num(inputs[name], nan=garbage) for name in CACHES}
    if case.page:
        other["page_table"] = np.where(inputs["page_table"] < 0, LARGEST, inputs["page_table"])
    assert_same_bits(check(target, **inputs), results(target, **inputs | other), ["out", "lse"])


@pytest.mark.parametrize(
    "view",
    [pytest.param(view, marks=[] if "outer" in view or view == "stepped" else pytest.mark.wide) for view in VIEWS],
)
@cases(Step(features="slots pads", pairs=8, n_q=2), Step(page=16, num_splits=2))
def test_views_of_every_argument_take_the_append_and_give_the_same_bits(target, case, view):
    inputs = case.inputs()
    views = {name: viewed(value, view) for name, value in inputs.items()}
    assert_same_bits(check(target, **inputs), results(target, **views))


@pytest.mark.only_on("gpu")
@pytest.mark.parametrize("paged", [False, True], ids=["slots", "pages"])
def test_slots_2_to_the_30_elements_apart(target, paged):
    """Slot 4 starts at element 2**32, where a 32-bit offset would find slot 0."""
    inputs = Step(levels=(70,) * 5, n_q=2).inputs()
    inputs |= {name: inputs[name][4:] for name in ("q", "k", "v", "cache_seqlens")}
    inputs |= {"page_table": int32(4)[None]} if paged else {"cache_batch_idx": int32(4)}
    stride, slot_bytes, cupy = 2**30 * 2, inputs["k_cache"][0].nbytes, target.cupy
    buffer, caches = cupy.empty(4 * stride + 2 * slot_bytes, np.uint8), {}
    for number, name in enumerate(CACHES):
        host = inputs[name] = inputs[name][:5]
        caches[name] = cupy.ndarray(
            host.shape, host.dtype, buffer.data + number * slot_bytes, (stride, *host.strides[1:])
        )
        for slot, tokens in enumerate(host):
            caches[name][slot].set(tokens)
    out, lse = fa_numba.attention_with_kvcache(**target.arguments(**inputs | caches), return_lse=True)
    found = {name: np.stack([cache[slot].get() for slot in range(5)]) for name, cache in caches.items()}
    judged(found | {"out": out.get(), "lse": lse.get()}, **inputs)


_LATE_WRITER = """extern "C" __global__ void write_late(int* target, int value) {
    asm volatile("griddepcontrol.launch_dependents;");
    for (long long start = clock64(); clock64() - start < 4000000;);
    *target = value;
}"""


@pytest.mark.only_on("gpu")
@cases(Step(levels=(900,), appended=0), UNEVEN.but(appended=0))
def test_length_that_the_previous_kernel_writes_last(target, case):
    """The decoding kernel starts meanwhile, and reads the old length for its prefetch."""
    if target.capability < (9, 0):
        pytest.skip("kernels start early only from Hopper on")
    inputs, write_late = case.inputs(), target.cupy.RawKernel(_LATE_WRITER, "write_late")
    good, arguments = check(target, **inputs), target.arguments(**inputs)
    for level in (1, case.levels[0]):
        write_late((1,), (1,), (arguments["cache_seqlens"], np.int32(level)))
        out = fa_numba.attention_with_kvcache(**arguments)
        assert np.array_equal(target.get(out), good["out"]) == (level > 1)
