"""Every option of `attention_with_kvcache`, against the reference."""

import pytest

from tests.cases import cases
from tests.decoding.steps import Step, check

pytestmark = pytest.mark.only_on("cpu")
EVERYTHING = Step(n_q=3, features="slots pads softcap alibi sinks", pairs=16, window=(40, 0))
PACKED = Step(levels=(70, 9, 0, 130), n_q=(1, 0, 75, 3))


@cases(
    Step(),
    Step(n_q=5, appended=2, causal=False, layout="bhsd"),
    Step(appended=0),
    EVERYTHING,
    EVERYTHING.but(interleaved=False, pairs=32, dtype="bfloat16"),
    EVERYTHING.but(pairs=5, dtype="float64", d=11, d_v=7),
    Step(page=16, n_q=2, dtype="float32"),
    Step(page=1, layout="bhsd"),
    PACKED,
    PACKED.but(page=7, pairs=8, layout="bhsd"),
    PACKED.but(appended=0, features="slots pads"),
)
def test_matches_the_reference(target, case):
    check(target, **case.inputs())
