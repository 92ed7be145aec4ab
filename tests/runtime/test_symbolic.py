"""The native function of a trace gives what the Python that it came from gives, or reports a guard."""

import ctypes
import math
import operator
import random
import struct

import numpy as np
import pytest

from fa_numba.runtime.native import native_function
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
    lambda a, b: math.floor(a * 0.3 - b) + round(a / 2) + (a * 1.5 > b),
    lambda a, b: a * 2**60 // 7 + (b << a % 70),
    lambda a, b: (a >> b % 3) & b,
)


def program(seed, *inputs):
    rng, numbers = random.Random(seed), [*inputs, 0, 1, 2, 4]
    for _ in range(8):
        numbers.append(rng.choice(OPERATIONS)(rng.choice(numbers), rng.choice(numbers)))
    return tuple(number % 2**61 for number in numbers)


def function_of(trace, outputs):
    """Gives the outputs, or the number of the step that failed."""
    run, results = native_function(trace, outputs, []), (ctypes.c_int64 * len(outputs))()

    def function(*inputs):
        packed = b"".join(struct.pack("d" if type(number) is float else "q", number) for number in inputs)
        return run(packed, results, None, None) or tuple(results)

    return function


def test_random_programs_agree_wherever_their_guards_pass():
    rng, outcomes = random.Random(0), []
    for seed in range(300):
        trace = Trace()
        symbols = tuple(trace.input(rng.randint(-3, 5)) for _ in range(3))
        try:
            function = function_of(trace, program(seed, *symbols))
        except ZeroDivisionError:
            continue
        assert function(*map(int, symbols)) == program(seed, *map(int, symbols)), seed
        for inputs in ([rng.randint(-3, 5) for _ in symbols] for _ in range(40)):
            found = function(*inputs)
            assert type(found) is int or found == program(seed, *inputs), (seed, inputs)
            outcomes.append(type(found))
    assert min(map(outcomes.count, (int, tuple))) > 1000


def test_a_step_that_leaves_int64_fails_like_a_guard():
    trace = Trace()
    a, b = trace.input(3), trace.input(4)
    function = function_of(trace, (a * b, a // b, 1 << b, math.ceil(a / b * 4.0)))
    assert function(2**31, 31) == (31 * 2**31, 2**31 // 31, 2**31, math.ceil(2**33 / 31))
    assert all(type(function(*inputs)) is int for inputs in ((2**62, 2), (1, 0), (1, 63), (1, 64), (2**62, 1)))


def test_a_cast_keeps_a_symbol_within_its_type_until_it_is_computed_with():
    trace = Trace()
    scale, size = trace.input(0.5), trace.input(4)
    narrow = cast(np.float32, scale)
    assert type(narrow.example) is np.float32
    function = function_of(trace, (cast(np.uint32, size),))
    assert function(0.1, 2**32 - 1) == (2**32 - 1,) and {type(function(0.1, n)) for n in (-1, 2**32)} == {int}
    assert type(narrow * 3) is np.float32 and type(function_of(trace, (size,))(0.1, 4)) is int


@pytest.mark.parametrize("use", [int, float, hash, range, np.uint32, math.sqrt])
def test_what_needs_a_real_number_holds_for_that_value_only(use):
    trace = Trace()
    use(size := trace.input(4))
    function = function_of(trace, (size + 1,))
    assert function(4) == (5,) and type(function(5)) is int


def test_symbols_of_two_traces_do_not_mix():
    with pytest.raises(RuntimeError, match="earlier plan"):
        Trace().input(1) + Trace().input(2)
