"""Pages with which several sequences begin are read once, and the results are those of reading them for each."""

import numpy as np
import pytest

import fa_numba
from fa_numba.frontend import planners, plans
from fa_numba.frontend.binding import bind
from fa_numba.runtime.device import Card
from tests.cards import CARDS, Collector
from tests.decoding.steps import CACHES, Step, check, results
from tests.targets import Gpu, Interpreted

CARD = Card("card", (9, 0), 6, CARDS["sm_90"].shared_bytes)  # with few multiprocessors, a block takes several stacks
STEP = Step(levels=(700, 640, 30, 1100, 900), page=16)
ONE_PREFIX = [((0, 1, 3, 4), 600)]
TREE = [((0, 1, 3, 4), 290), ((4, 1), 620), ((3, 0), 690)]


@pytest.fixture(
    params=[pytest.param(each, id=each.kind, marks=each.marks) for each in (Interpreted("mma", CARD), Gpu("mma"))]
)
def device(request):
    with request.param.opened() as opened:
        yield opened


def sharing(step, prefixes):
    """Each prefix is some sequences, and how many keys they take from the first of them, in whole pages."""
    inputs = step.inputs()
    for members, keys in prefixes:
        table = inputs["page_table"][:, : keys // step.page]
        table[[*members]] = table[members[0]]
    return inputs


@pytest.mark.parametrize("prefixes", [[], ONE_PREFIX, [((3, 0), 512), ((1, 4), 256)], TREE], ids=str)
def test_prefixes_groups_and_trees(device, prefixes):
    check(device, **sharing(STEP, prefixes))


@pytest.mark.parametrize(
    "step",
    [
        STEP.but(n_q=3, window=(800, 0)),  # the longer sequences no longer see their first keys
        STEP.but(n_q=(1, 5, 0, 2, 3), features="alibi sinks"),
        STEP.but(page=1),
        STEP.but(page=208),
        pytest.param(STEP.but(n_q=20, heads=6), marks=pytest.mark.wide),
        pytest.param(STEP.but(n_q=(1, 5, 0, 2, 70), features="alibi sinks softcap"), marks=pytest.mark.wide),
        pytest.param(STEP.but(scales="arrays", d=128, dtype="bfloat16"), marks=pytest.mark.wide),
        pytest.param(STEP.but(latent=True, d=576, d_v=512, heads=16, kv_heads=1), marks=pytest.mark.wide),
        pytest.param(STEP.but(dtype="float32"), marks=pytest.mark.wide),
    ],
    ids=str,
)
def test_with_options(device, step):
    check(device, **sharing(step, TREE))
    if device.kind == "interpreted":
        (stacks,) = (launch for launch in device.device.launches if launch.name == "attend_stacks")
        assert any(traffic.written for traffic in stacks.by_buffer.values())


def test_rows_that_differ_early_and_agree_later_share_nothing(device):
    inputs = sharing(STEP, ONE_PREFIX)
    inputs["page_table"][1, 3] = inputs["page_table"][3, 60]
    inputs["page_table"][4, 20] = inputs["page_table"][3, 61]
    check(device, **inputs)


@pytest.mark.parametrize("seed", range(4))
def test_random_trees(device, seed):
    rng = np.random.default_rng(seed)
    levels = rng.integers(0, 1900, rng.integers(4, 14))
    prefixes, members = [], rng.permutation(len(levels))
    for keys in np.sort(rng.integers(0, 1800, 6)):
        members = rng.permutation([each for each in members if levels[each] >= keys and rng.random() < 0.9])
        prefixes += [(members, keys)] * (len(members) > 1)
    check(device, **sharing(Step(levels=tuple(levels.tolist()), spare=1024, page=16), prefixes))


def test_a_wrong_shared_page_spoils_only_those_that_share_it(device):
    inputs = sharing(STEP, [((0, 3), 600)])
    right = results(device, **inputs)["out"]
    inputs["page_table"][[0, 3], 5] = 10**6
    out = results(device, **inputs)["out"]
    assert np.isnan(out[[0, 3]]).all() and (out[[1, 2, 4]] == right[[1, 2, 4]]).all()
    assert "page_table" in device.reported()


def keys_read(step, prefixes):
    with Interpreted("mma", CARD).opened() as target:
        fa_numba.attention_with_kvcache(**(arguments := target.arguments(**sharing(step, prefixes))))
        nbytes = sum(launch.traffic(arguments[name]).read for launch in target.device.launches for name in CACHES)
    return nbytes / (step.kv_heads * 2 * step.d * 2)


@pytest.mark.interpreted
def test_shared_pages_are_read_once():
    tree = [(range(8), 512), (range(4), 1024), (range(4, 8), 1024)]
    assert keys_read(Step(levels=(1100,) * 8, page=16, appended=0), tree) == 512 + 2 * 512 + 8 * 76


@pytest.mark.parametrize("queries", [2, 8])
def test_the_search_takes_little_workspace(queries):
    q, pool = (np.zeros(shape, np.float16) for shape in ((1024, queries, 32, 128), (9, 64, 32, 128)))
    table, lengths = np.zeros((1024, 512), np.int32), np.zeros(1024, np.int32)
    target = Interpreted("mma", CARDS["sm_90"])
    target.device = Collector(target.card)
    arguments = target.arguments(q=q, k_cache=pool, v_cache=pool, page_table=table, cache_seqlens=lengths)
    plan, *_ = plans.plan_for(planners.kvcache, bind({"q": arguments["q"]}, arguments))
    assert plan.executable.program.workspace_bytes < 2**28


@pytest.mark.interpreted
def test_a_few_that_part_early_do_not_undo_the_sharing_of_the_rest():
    step = Step(levels=(2048,) * 20, heads=1, kv_heads=1, page=16, appended=0)
    prefixes = [(range(4, 20), 2048), *(((4, early), 256 * (early + 1)) for early in range(4))]
    assert keys_read(step, prefixes) <= 5 * 2048
