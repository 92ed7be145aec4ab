"""The rule must fail wrong results, or the suite that rests on it says nothing."""

import numpy as np
import pytest

from tests.accuracy import standards
from tests.cases import Case
from tests.targets import FLOATS, Target

# About ten roundings, or for float64 ten times the promise.
SLIGHT = {"float16": 2**-7, "bfloat16": 2**-4, "float32": 2**-17, "float64": 1e-11}


@pytest.mark.parametrize("dtype", FLOATS)
def test_slightly_wrong_results_fail(dtype):
    inputs = Case(dtype=dtype, features="bias sinks dlse").inputs()
    inputs["sinks"] = inputs["sinks"].astype(inputs["q"].dtype)
    results = Target().check(**inputs)
    for name, standard in standards(**inputs).items():
        slight = SLIGHT[dtype] * (4 if name in ("dq", "dk", "dsinks") else 1)  # these also allow for cancellation
        with pytest.raises(AssertionError, match=f"{name} is off by"):
            standard.check((standard.exact * (1 + slight)).astype(results[name].dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_one_lost_key_fails_every_result(dtype):
    inputs = Case(dtype=dtype, features="bias").inputs()
    results = Target().results(**inputs, mask=np.arange(130) < 129)
    for name, standard in standards(**inputs).items():
        with pytest.raises(AssertionError, match=f"{name} is off by"):
            standard.check(results[name])


def test_nan_fails_on_either_side():
    inputs = Case().inputs()
    out = Target().results(**inputs)["out"]
    out[0, 0, 0, 0] = np.nan
    with pytest.raises(AssertionError, match="off by nan"):
        standards(**inputs)["out"].check(out)
    inputs["q"][0, 0, 0, 0] = np.nan
    with pytest.raises(AssertionError, match="tolerance for out is nan"):
        standards(**inputs)["out"].check(out)


def test_finite_stand_in_for_minus_infinity_fails():
    inputs = Case(9, 3, causal=True).inputs()
    with pytest.raises(AssertionError, match="must be -inf"):
        standards(**inputs)["lse"].check(np.maximum(Target().results(**inputs)["lse"], -1e30))
