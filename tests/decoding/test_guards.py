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


@on_device
@pytest.mark.parametrize("level", [14, 16, 17, LARGEST, -2, -LARGEST])
@cases(FULL, FULL.but(page=8), FULL.but(pairs=32, num_splits=2))
def test_wrong_length_on_the_device_harms_no_other_sequence(target, case, level):
    inputs = case.inputs()
    good, fenced = check(target, **inputs), Fenced(target, inputs)
    out = fenced.attend(cache_seqlens=int32(12, level, 12))
    np.testing.assert_array_equal(out[[0, 2]], good["out"][[0, 2]])
    own = inputs["page_table"][1] if case.page else [1]
    for name, cache in fenced.caches().items():
        np.testing.assert_array_equal(np.delete(cache, own, 0), np.delete(good[name], own, 0))
        tokens, before = (array[own].reshape(16, 2, 64) for array in (cache, inputs[name]))
        np.testing.assert_array_equal(tokens[:14], before[:14])
    np.testing.assert_array_equal(tokens[14:], inputs["v"][1, :2] if level == 14 else before[14:])


@on_device
def test_unchecked_page_on_the_host_does_not_wrap_to_a_good_one(target):
    """With the lengths on the device, the host cannot tell which entries are in use."""
    fenced = Fenced(target, inputs := FULL.but(page=8).inputs())
    fenced.attend(page_table=(inputs["page_table"].astype(np.int64) + 2**32).tolist())
    assert_same_bits(fenced.caches(), inputs)


def test_idle_sequences_may_have_any_length(target):
    fenced = Fenced(target, inputs := FULL.but(n_q=(1, 4, 0)).inputs())
    assert not fenced.attend(cu_seqlens_q=[0, 0, 0, 0], cache_seqlens=-1).any()
    assert_same_bits(fenced.caches(), inputs)


@on_device
@pytest.mark.parametrize("entry", ["-1", "just past the end", "largest"])
@cases(
    Step(page=16, n_q=2), Step(features="slots"), PACKED.but(page=7), PACKED.but(page=16), PACKED.but(features="slots")
)
def test_wrong_page_or_slot_touches_nothing_outside_the_pool(target, case, entry):
    """Nor does the append land in someone else's page."""
    inputs, name = case.inputs(), "page_table" if case.page else "cache_batch_idx"
    good, fenced, wrong = check(target, **inputs), Fenced(target, inputs), inputs[name].copy()
    wrong[2] = {"-1": -1, "just past the end": len(inputs["k_cache"]), "largest": LARGEST}[entry]
    out, own = fenced.attend(**{name: wrong}), np.maximum(inputs[name][2], 0)
    tokens = slice(*inputs["cu_seqlens_q"][2:4]) if "cu_seqlens_q" in inputs else 2
    np.testing.assert_array_equal(np.delete(out, tokens, 0), np.delete(good["out"], tokens, 0))
    assert not (out[tokens] == MARKER).any()
    for name, cache in fenced.caches().items():
        good[name][own] = inputs[name][own]
        np.testing.assert_array_equal(cache, good[name])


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
