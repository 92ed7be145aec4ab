"""A traced function gives what the Python that it came from gives, or reports a guard."""

import math
import operator
import random

import numpy as np
import pytest

from fa_numba.runtime.symbolic import Trace, cast

OPERATIONS = (
    *(operator.add, operator.sub, operator.mul, operator.mul, operator.floordiv, operator.mod, min, max),
    lambda a, b: math.ceil(a / b),
    lambda a, b: a if a == b else -b,
    lambda a, b: abs(a).bit_length() + sum(divmod(b, 3)),
    lambda a, b: (a and b) + (a != b),
    lambda a, b: len(range(a % 3)) * b,
    lambda a, b: 2 ** (a % 5) << 1 | b,
    lambda a, b: {0: b}.get(a, a),
)


def program(seed, *inputs):
    rng, numbers = random.Random(seed), [*inputs, 0, 1, 2, 4]
    for _ in range(8):
        numbers.append(rng.choice(OPERATIONS)(rng.choice(numbers), rng.choice(numbers)))
    return tuple(numbers)


@pytest.mark.quick
def test_random_programs_agree_wherever_their_guards_pass():
    rng, outcomes = random.Random(0), []
    for seed in range(400):
        trace = Trace()
        symbols = tuple(trace.symbol(rng.randint(1, 5)) for _ in range(3))
        try:
            function = trace.function(symbols, program(seed, *symbols), guards_from=0)
        except ZeroDivisionError:
            continue
        for inputs in ([rng.randint(1, 5) for _ in symbols] for _ in range(20)):
            try:
                found, expected = function(*inputs), None
                expected = found if type(found) is int else program(seed, *inputs)
            except ZeroDivisionError:
                continue
            assert found == expected, (seed, inputs)
            outcomes.append(type(found))
    assert min(map(outcomes.count, (int, tuple))) > 1000


def test_a_cast_keeps_a_symbol_and_numpys_arithmetic():
    trace = Trace()
    scale = trace.symbol(0.5)
    narrow = cast(np.float32, scale)
    assert type(narrow.example) is np.float32 and type((np.float64(2) * scale).example) is np.float64
    function = trace.function((scale,), (narrow * 3, np.float64(2) * scale), guards_from=0)
    assert function(0.1) == (np.float32(0.1) * 3, 0.2) and type(function(0.1)[0]) is np.float32


@pytest.mark.parametrize("use", [int, float, hash, range, np.uint32, np.arange, math.sqrt])
def test_what_needs_a_real_number_holds_for_that_value_only(use):
    trace = Trace()
    use(size := trace.symbol(4))
    function = trace.function((size,), (size + 1,), guards_from=0)
    assert function(4) == (5,) and type(function(5)) is int


def test_symbols_of_two_traces_do_not_mix():
    with pytest.raises(RuntimeError, match="earlier plan"):
        Trace().symbol(1) + Trace().symbol(2)
