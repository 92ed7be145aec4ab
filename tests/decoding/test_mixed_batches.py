"""Packed batches of prompts and single tokens, which a prefill kernel and the decoding kernel share."""

import numpy as np
import pytest

import fa_numba
from tests.backends.test_hopper_assembly import troubles
from tests.cards import Collector
from tests.cases import cases
from tests.decoding.steps import BFLOAT, CACHES, PACKED, Step, check, results
from tools.ptx_interpreter import HOPPER, InterpretedDevice

pytestmark = [pytest.mark.any_backend, pytest.mark.only_on("interpreted", "gpu")]
interpreted = pytest.mark.only_on("interpreted")
on_both_kernels = pytest.mark.parametrize("page", [16, 7], ids=["hopper", "mma"])
FEW_TILES = Step(levels=(30, 1100, 0, 600), n_q=(1, 70, 2, 20), heads=2, kv_heads=1, spare=1200)


def batch(sequences, prompts, **changes):
    """Single tokens, but for the `prompts`, which map a sequence's number to its queries."""
    n_q = tuple(prompts.get(number, 1) for number in range(sequences))
    return Step(levels=tuple(number % 5 for number in range(sequences)), n_q=n_q, heads=2, kv_heads=1).but(**changes)


def launches_of(target, case):
    arguments = target.arguments(**case.inputs())
    fa_numba.attention_with_kvcache(**arguments)
    return {launch.name: launch for launch in target.device.launches}, arguments


@on_both_kernels
def test_prompts_anywhere_in_the_batch(target, page):
    """Sequences 1, 33 and 65 are counted by one lane, and 31 by the last."""
    idle = dict.fromkeys(range(4, 28), 0) | dict.fromkeys(range(36, 62), 0)
    check(target, **batch(67, idle | {0: 17, 1: 257, 2: 16, 31: 20, 33: 30, 65: 18}, page=page).inputs())


@on_both_kernels
def test_single_tokens_alone(target, page):
    check(target, **batch(18, {}, page=page).inputs())


@pytest.mark.parametrize("n_q", [(1, 0, 1), (0, 0, 0)])
def test_rows_past_the_last_offset_are_not_appended(target, n_q):
    """A server pads its tokens so, to keep the shapes of a CUDA graph."""
    inputs = batch(3, {}, page=16).inputs() | {"cu_seqlens_q": np.cumsum([0, *n_q], dtype=np.int32)}
    expected = inputs | {name: inputs[name].copy() for name in CACHES}
    out = fa_numba.attention_with_kvcache(**expected)
    found = results(target, **inputs)
    for name in CACHES:
        np.testing.assert_array_equal(found[name], expected[name])
    assert not found["out"][sum(n_q) :].any() and not out[sum(n_q) :].any()


@on_both_kernels
def test_keys_of_a_few_prompts_are_split(target, page):
    if target.kind == "interpreted":
        target.device = InterpretedDevice(HOPPER._replace(multiprocessors=8))
    inputs = FEW_TILES.but(page=page).inputs()
    check(target, **inputs)
    assert target.kind == "gpu" or "merge_splits decode" in " ".join(launch.name for launch in target.device.launches)
    inputs["cu_seqlens_q"][-1] -= 2
    assert not results(target, **inputs)["out"][-2:].any()  # these tokens belong to no sequence


@interpreted
@pytest.mark.parametrize(("n_q", "is_split"), [((128, *[1] * 8), True), ((15,) * 9, False)])
def test_a_short_prompt_is_split_where_drafts_of_its_mean_length_are_not(target, n_q, is_split):
    target.device = Collector(HOPPER._replace(multiprocessors=132))
    case = PACKED.but(levels=(2048,) * 9, n_q=n_q, page=16, heads=4, kv_heads=1)
    fa_numba.attention_with_kvcache(**target.arguments(**case.inputs()))
    assert ("merge_splits decode" in " ".join(binary.name for binary in target.device.binaries)) == is_split


@interpreted
def test_single_tokens_give_the_prefill_kernel_no_work_tiles(target):
    """It reads only the workspace, which has the table of work tiles."""
    launches, arguments = launches_of(target, batch(40, {}, page=16, heads=8))
    (read,) = launches["hopper_forward"].by_buffer
    assert read not in [getattr(argument, "address", None) for argument in arguments.values()]


@interpreted
def test_prompts_add_no_blocks_to_the_merge_of_single_tokens(target):
    case = batch(6, {2: 60}, page=16, heads=4, kv_heads=2, num_splits=2)
    assert launches_of(target, case)[0]["merge_splits"].blocks == len(case.levels) * case.heads


@interpreted
@cases(PACKED, exhaustive=[BFLOAT.but(n_q=(1, 140), d=d) for d in (64, 96, 128, 256)])
@pytest.mark.parametrize("page", [None, 16])
def test_counting_tiles_spills_nothing(target, case, page):
    target.device = Collector()
    fa_numba.attention_with_kvcache(**target.arguments(**case.but(page=page).inputs()))
    (binary,) = (binary for binary in target.device.binaries if binary.name == "hopper_forward")
    assert not troubles(binary, 0)
