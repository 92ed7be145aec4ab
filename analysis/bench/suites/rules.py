"""Each rule that chooses a kernel by size, on and off, on a shape that it takes."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest import mock

from analysis.bench.cases import Record, rehearsed
from analysis.bench.contenders import contender
from analysis.bench.inputs import random_data
from analysis.bench.workloads import OURS, Workload
from fa_numba.backends import choose
from fa_numba.backends.hopper import configs
from fa_numba.frontend import plans

_OFF = "without it"
# The rule, whether it is the backward pass's, its shape, a module, and what turns the rule off there.
_ROWS: list[tuple[str, bool | None, tuple[int, ...], Any, dict[str, Any]]] = [
    *(
        (rule.name, rule.backward, rule.shapes[0], choose, {"RULES": [x for x in choose.RULES if x is not rule]})
        for rule in choose.RULES
        if rule.shapes
    ),
    ("one wave of small tiles", False, (1, 1024, 1024, 12, 12, 64), configs, {"_KEYS_FOR_SMALL_TILES": (1, 0)}),
    ("tiles of 32 keys", False, (65, 76, 111, 80, 20, 80), configs, {"_FEW_KEYS": 0}),
    ("64 queries a step, for 80", True, (292, 20, 133, 28, 7, 96), configs, {"_FEW_QUERIES": 0}),
    ("64 queries a step, for 128", True, (71, 26, 593, 8, 2, 32), configs, {"_MANY_HEADS": 2**30}),
]


@contextmanager
def _planned_with(patch: AbstractContextManager[Any]) -> Iterator[None]:
    plans._paths_of.cache_clear()
    try:
        with patch:
            yield
    finally:
        plans._paths_of.cache_clear()


def _measure(number: int, record: Record) -> None:
    """Takes a row's number, since a rule cannot be sent to the processes that compile."""
    (_, backward, shape, module, off), microseconds = _ROWS[number], {}
    batch, n_q, n_k, heads, kv_heads, d = shape
    work = Workload("", batch, heads, n_q, d, kv_heads=kv_heads, n_k=n_k)
    for name, patch in ((OURS, nullcontext()), (_OFF, mock.patch.multiple(module, **off))):
        with _planned_with(patch):
            call = contender(OURS, work, random_data(work))[bool(backward)]
            microseconds[name] = 1000 * record.time({name: call})[name]
    record.add("Rule, µs", microseconds, [_OFF], extra={"Shape": "{}, {}, {}, {} on {}, {}".format(*shape)})


SUITES = {
    "rules": [
        rehearsed(f"{name}, {'backward' if backward else 'forward'}", _measure, number)
        for number, (name, backward, *_) in enumerate(_ROWS)
    ]
}
