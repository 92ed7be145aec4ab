"""The built-in schedules by name, with the rules that size their blocks."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches

from simulator.model.blocks import count_blocks
from simulator.model.machine import Machine
from simulator.schedules.backward import atomic_backward, flash1_backward, flash2_backward, two_pass_backward
from simulator.schedules.forward import flash1, flash2, rabe_staats, split_kv
from simulator.schedules.materialised import small_cache, standard, standard_backward

Program = Callable[[Machine], object]


def _flash_attention_blocks(sram: int, d: int) -> tuple[int, int]:
    key_rows = count_blocks(sram, 4 * d)
    return min(key_rows, d), key_rows


def _saha_ye_blocks(sram: int, d: int) -> tuple[int, int]:
    side = max(1, math.isqrt(sram // 4))
    return side, side


@dataclass(frozen=True)
class Schedule:
    name: str
    program: Program
    paper_blocks: Callable[[int, int], tuple[int, int]] = _flash_attention_blocks
    streamed_rows: int | None = None  # under "fit", in place of d // 8
    # For schedules that keep no block resident: "fit" then grows both sides, with this many keys for each query.
    keys_per_query: int | None = None


_BUILT_IN = {
    schedule.name: schedule
    for schedule in (
        Schedule("standard", standard),
        Schedule("flash1", flash1),
        Schedule("flash2", flash2),
        Schedule("tall", flash2, streamed_rows=1),
        Schedule("rabe-staats", rabe_staats, lambda sram, d: (1024, 4096), keys_per_query=4),
        Schedule("split-kv", split_kv),
        Schedule("small-cache", small_cache, _saha_ye_blocks, keys_per_query=1),
        Schedule("standard-backward", standard_backward),
        Schedule("flash1-backward", flash1_backward),
        Schedule("flash2-backward", flash2_backward),
        Schedule("two-pass-backward", two_pass_backward),
        Schedule("atomic-backward", atomic_backward),
    )
}
SCHEDULES = tuple(_BUILT_IN)

ScheduleLike = str | Program | Schedule


def find_schedule(schedule: ScheduleLike) -> Schedule:
    if isinstance(schedule, Schedule):
        return schedule
    if callable(schedule):
        named = getattr(schedule, "func", schedule)  # a functools.partial goes by its function's name
        return Schedule(getattr(named, "__name__", type(named).__name__), schedule)
    if not isinstance(schedule, str):
        raise TypeError(f"a schedule is a name or a function of the machine, got {schedule!r}")
    if schedule not in _BUILT_IN:
        hint = "".join(f" Did you mean {name!r}?" for name in get_close_matches(schedule, SCHEDULES, n=1))
        raise ValueError(f"there is no schedule {schedule!r}.{hint} The schedules are {', '.join(SCHEDULES)}")
    return _BUILT_IN[schedule]


def is_built_in(schedule: Schedule) -> bool:
    return _BUILT_IN.get(schedule.name) is schedule
