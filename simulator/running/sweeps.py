"""Several schedules along one axis."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice, product
from typing import Any

from simulator.errors import SramTooSmall, TooLarge
from simulator.model.problem import Window, check_mask, check_sizes, check_window, whole_number
from simulator.running.block_rules import BlockRule, check_block_rule, rule_from_name, rule_name
from simulator.running.runs import DEFAULT_SPLITS, Run, simulate
from simulator.schedules.catalogue import SCHEDULES, Schedule, ScheduleLike, find_schedule
from simulator.storage.table import Point, Table

MAX_POINTS = 10_000


def sweep(
    schedules: ScheduleLike | Iterable[ScheduleLike],
    *,
    n: int | Iterable[int],
    d: int | Iterable[int],
    sram: int | Iterable[int],
    density: float | Iterable[float] = 1.0,
    n_k: int | None = None,
    d_v: int | None = None,
    causal: bool = False,
    window: Window | None = None,
    block_mask: Any = None,
    splits: int = DEFAULT_SPLITS,
    blocks: BlockRule = "fit",
    progress: Callable[[int, int], object] | None = None,
) -> Table:
    """Counts each schedule at each value of the one among `sram`, `n`, `d` and `density` that is a list.

    A point that cannot be counted is marked, and the sweep goes on. `progress(done, total)` is called after each.
    """
    found = _find_schedules(schedules)
    axes: dict[str, Any] = {"sram": sram, "n": n, "d": d, "density": density}
    lists = [name for name, value in axes.items() if _is_list(value)]
    if len(lists) > 1:
        raise ValueError(f"a sweep varies one thing, but {' and '.join(lists)} are lists")
    varies = lists[0] if lists else "sram"
    values = list(islice(axes[varies], MAX_POINTS + 1)) if lists else [sram]
    if not values:
        raise ValueError(f"{varies} is an empty list")
    if len(values) * len(found) > MAX_POINTS:
        raise TooLarge(f"the sweep has too many points: the limit is {MAX_POINTS:,}, over all its schedules")

    shared = {"n_k": n_k, "d_v": d_v, "causal": causal, "window": window, "splits": splits, "blocks": blocks}
    # Every setting is checked before the first is counted.
    settings = [_setting(**axes | {varies: value}, **shared, block_mask=block_mask) for value in dict.fromkeys(values)]
    points = []
    for schedule, setting in product(found, settings):
        points.append(_count(schedule, replace(setting, schedule=schedule.name), block_mask))
        if progress is not None:
            progress(len(points), len(found) * len(settings))
    return Table(varies, tuple(points))


def run_again(point: Point, schedules: Iterable[ScheduleLike] = ()) -> Run:
    """With the one of `schedules` that has the point's name, or else the built-in one."""
    known = {schedule.name: schedule for schedule in map(find_schedule, (*SCHEDULES, *schedules))}
    if point.schedule in known and not point.has_block_mask:
        run = _simulate(known[point.schedule], point, None)
        if run.by_tensor == point.by_tensor:  # otherwise a user's function had a built-in schedule's name
            return run
    raise ValueError(
        f"a table does not keep {point.schedule}'s {'block mask' if point.has_block_mask else 'code'}: "
        "call simulator.plot_tiles on a run of it"
    )


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _find_schedules(schedules: Any) -> list[Schedule]:
    found = [find_schedule(schedule) for schedule in (schedules if _is_list(schedules) else [schedules])]
    names = [schedule.name for schedule in found]
    if not names:
        raise ValueError("schedules is an empty list")
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"two schedules are named {name!r}; a function goes by its __name__")
    return found


def _setting(
    *, sram: Any, density: Any, causal: Any, window: Any, block_mask: Any, splits: Any, blocks: Any, **sizes: Any
) -> Point:
    n, n_k, d, d_v = check_sizes(sizes, None)
    left, right = check_window(window)
    return Point(
        schedule="",
        n=n,
        n_k=n_k,
        d=d,
        d_v=d_v,
        sram=whole_number("sram", sram),
        density=check_mask(n, n_k, causal, window, block_mask, density).density,
        causal=bool(causal),
        window_left=left,
        window_right=right,
        has_block_mask=block_mask is not None,
        splits=whole_number("splits", splits),
        block_rule=rule_name(check_block_rule(blocks)),
    )


def _simulate(schedule: ScheduleLike, point: Point, block_mask: Any) -> Run:
    return simulate(
        schedule,
        **{name: getattr(point, name) for name in ("n", "n_k", "d", "d_v", "sram", "density", "causal", "splits")},
        window=(point.window_left, point.window_right),
        block_mask=block_mask,
        blocks=rule_from_name(point.block_rule),
    )


def _count(schedule: Schedule, point: Point, block_mask: Any) -> Point:
    try:
        run = _simulate(schedule, point, block_mask)
    except SramTooSmall as error:
        return replace(point, least_sram=error.least, note=str(error))
    except TooLarge as error:
        return replace(point, note=str(error))
    query_rows, key_rows = run.blocks or (None, None)
    counts = {name: getattr(run, name) for name in ("reads", "writes", "peak", "hbm_peak", "flops", "by_tensor")}
    return replace(point, query_rows=query_rows, key_rows=key_rows, **counts)
