"""Each architecture's own PTX and tile shapes: assembled for it, interpreted, and run on the GPU that is at hand."""

import itertools
import re
import warnings

import pytest

import fa_numba
from fa_numba.backends import choose
from tests.cards import CARDS, Collector, reassembled
from tests.cases import D128, D256, PAIRWISE, TUNED, Case, forward_only
from tests.kernels import compiled_kernels
from tests.targets import FLOATS, Gpu, Interpreted

BASE = Case(150, 210, heads=2, kv_heads=1, causal=True)
_REGISTER_FILE, _MOST_REGISTERS, _RESERVED_BYTES = 2**16, 255, 1024
# Bytes of spill stores in the whole kernel. Most are made once, outside the loop; wide numbers take twice the room.
_SPILL_ALLOWANCE = {2: 256, 4: 768, 8: 768}

# Each card has its bridged instructions and a shape of its own in the default run.
USUAL = {
    "sm_75": [{}, {"d": 128}, {"dtype": "float32"}],
    "sm_80": [{"d": 32, "dtype": "float64", "features": "softcap bias dropout"}],
    "sm_86": [D128],
    "sm_89": [{"dtype": "float32"}],
    "sm_90": [{}],
    "sm_100": [D128],
    "sm_120": [D256],
}
WIDE = {
    "sm_75": [D256, *({"features": PAIRWISE[2], "dtype": dtype} for dtype in ("float16", "float32"))],
    "sm_80": [D128, D256, {"dtype": "float64"}, {"d": 128, "dtype": "float32"}],
    "sm_86": [{}, {"d": 128, "dtype": "float32"}],
    "sm_89": [{}, D128],
    "sm_90": [D128, {"d": 512, "dtype": "float32"}, *({"d": 128, "dtype": dtype} for dtype in FLOATS[2:])],
    "sm_100": [{}, {"dtype": "float32"}, {"dtype": "float64"}],
    "sm_120": [D128, {"dtype": "float32"}],
}
EVERY = [
    size | {"dtype": dtype, "features": features, "seed": 1}
    for size, dtype, features in itertools.product(({}, *TUNED), FLOATS, ("", "deterministic"))
]


def _parameters():
    for name, card in CARDS.items():
        for sizes, marks in (USUAL[name], ()), (WIDE[name], pytest.mark.wide), (EVERY, pytest.mark.exhaustive):
            for case in (BASE.but(**size) for size in sizes):
                if Interpreted("mma", card).holds(case):
                    yield pytest.param(card, case, id=f"{name}-{case}", marks=marks)


on_each_card = pytest.mark.parametrize(("card", "case"), [*_parameters()])


@pytest.mark.interpreted
@on_each_card
def test_interpreted(card, case):
    with Interpreted("mma", card).opened() as target:
        target.check(**case.inputs())


@pytest.mark.gpu
@on_each_card
def test_on_the_gpu_at_hand(card, case):
    with Gpu("mma", card).opened() as target:
        inputs = case.but(n_q=530, n_k=700).inputs()
        assert fa_numba.explain(**target.arguments(**forward_only(inputs))).device == card.name
        target.check(**inputs)


@on_each_card
def test_registers_and_shared_memory(card, case):
    """The tile shapes count on a number of resident blocks, which the kernel states as its launch bounds."""
    matmuls = [binary for binary in compiled_kernels("mma", case, card) if "mma.sync" in binary.ptx]
    assert len(matmuls) >= 2
    for binary in matmuls:
        assert re.search(f"for '{card.name}a?'", binary.log)
        blocks = int(re.search(r"\.minnctapersm (\d+)", binary.ptx)[1])
        registers = int(re.search(r"Used (\d+) registers", binary.log)[1])
        assert registers <= min(_MOST_REGISTERS, _REGISTER_FILE // (blocks * binary.threads))
        spilled = int(re.search(r"(\d+) bytes spill stores", binary.log)[1])
        assert spilled <= _SPILL_ALLOWANCE[case.inputs()["q"].itemsize] or case.features, binary.name
        reserved = _RESERVED_BYTES * (card.capability >= (8, 0))
        assert blocks * (binary.shared_bytes + reserved) <= card.shared_bytes + reserved
        assert "bytes smem" not in binary.log


@pytest.mark.parametrize("name", ["sm_75", "sm_120"])
def test_hopper_can_stand_in(name):
    forward = compiled_kernels("mma", BASE.but(**USUAL[name][0]), CARDS[name])[0]
    assert reassembled(forward, (9, 0)).cubin not in (b"", forward.cubin)


@pytest.mark.parametrize("name", CARDS)
def test_every_call_that_is_promised_has_tile_shapes(name):
    with Interpreted("mma", CARDS[name]).opened() as target:
        sizes = (64, 96, 128, 192, 256)
        for dtype, d, d_v, features in itertools.product(FLOATS, sizes, sizes, ("", "softcap")):
            case = Case(40, 40, heads=1, d=d, d_v=d_v, dtype=dtype, features=features)
            arguments = target.arguments(**forward_only(case.inputs()))
            if not target.holds(case):
                with pytest.raises(ValueError, match="backend='mma' cannot run this call"):
                    fa_numba.explain(**arguments)
                continue
            for deterministic in (False, True):
                assert fa_numba.explain(**arguments, deterministic=deterministic).backend == "mma"


def _warnings_of(name, case, **options):
    """Only the plan is made."""
    target = Interpreted(None, CARDS[name])
    target.device = Collector(CARDS[name])
    arguments = target.arguments(**forward_only(case.inputs()), **options)
    with warnings.catch_warnings(record=True) as caught, pytest.MonkeyPatch.context() as patch:
        patch.setattr("fa_numba.frontend.plans.execute", lambda call, plan: {"out": None})
        warnings.simplefilter("always")
        explanation = fa_numba.explain(**arguments)
        assert explanation.backend == "portable" and not caught
        fa_numba.attention(**arguments)
    return caught, explanation


@pytest.mark.parametrize(
    ("name", "case", "reason"),
    [
        ("sm_75", Case(dtype="bfloat16"), "bfloat16 needs compute capability 8.0, and the sm_75 has 7.5"),
        ("sm_75", Case(d=264), "the sm_75 has shared memory for float16 head sizes up to 256, not 264"),
        ("sm_86", Case(d=264, dtype="float32"), "float32 head sizes up to 256, not 264"),
        ("sm_90", Case(d=136, dtype="float64"), "float64 head sizes up to 128, not 136"),
    ],
    ids=str,
)
def test_unexpected_fall_to_portable_warns_once(name, case, reason):
    choose._warn_once.cache_clear()
    assert not _warnings_of(name, case, backend="portable")[0]
    (warning,), explanation = _warnings_of(name, case)
    assert reason in str(warning.message) and reason in str(explanation)
    assert (warning.category, warning.filename) == (RuntimeWarning, __file__)
    assert not _warnings_of(name, case.but(n_q=77))[0]


@pytest.mark.parametrize(
    ("name", "dtype", "d"), [("sm_75", "float32", 192), ("sm_89", "float64", 64), ("sm_90", "float32", 7)]
)
def test_fall_that_loses_nothing_expected_does_not_warn(name, dtype, d):
    choose._warn_once.cache_clear()
    assert not _warnings_of(name, Case(d=d, dtype=dtype))[0]
