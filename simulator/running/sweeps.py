"""Counts several schedules while one setting varies."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice, product
from typing import Any

from simulator.errors import SramTooSmall, TooLarge
from simulator.model.problem import Window, check_mask, check_sizes, check_window, whole_number
from simulator.running.block_rules import BlockRule, check_block_rule, rule_from_name, rule_name
from simulator.running.runs import DEFAULT_SPLITS, Run, simulate
from simulator.running.search import ranked
from simulator.schedules.catalogue import SCHEDULES, Schedule, ScheduleLike, find_schedule
from simulator.storage.table import BEST, UNITS, Point, Table
from simulator.units import word_bytes, words

MAX_POINTS = 10_000


def sweep(
    schedules: ScheduleLike | Iterable[ScheduleLike],
    *,
    n: int | Iterable[int],
    d: int | Iterable[int],
    sram: int | str | Iterable[int | str],
    density: float | Iterable[float] = 1.0,
    n_k: int | None = None,
    d_v: int | None = None,
    causal: bool = False,
    window: Window | None = None,
    block_mask: Any = None,
    splits: int = DEFAULT_SPLITS,
    blocks: BlockRule | Iterable[BlockRule] = "fit",
    batch: int = 1,
    heads: int = 1,
    dtype: str = "float16",
    unit: str = "words",
    progress: Callable[[int, int], object] | None = None,
) -> Table:
    """Counts each schedule at each value of the one among `sram`, `n`, `d`, `density` and `blocks` that is a list.

    "best" and "best-backward" stand for the first result of `search` at each point. A point that cannot be counted is
    marked, and the sweep goes on. `progress(done, total)` is called after each.
    """
    found = _find_schedules(schedules)
    axes: dict[str, Any] = {"sram": sram, "n": n, "d": d, "density": density, "blocks": blocks}
    lists = {name: list(islice(value, MAX_POINTS + 1)) for name, value in axes.items() if _is_list(value)}
    if not all(_is_list(rule) or isinstance(rule, str) for rule in lists.get("blocks", ())):
        del lists["blocks"]  # one pair of numbers
    if len(lists) > 1:
        raise ValueError(f"a sweep varies one thing, but {' and '.join(lists)} are lists")
    ((varies, values),) = (lists or {"sram": [sram]}).items()
    if not values:
        raise ValueError(f"{varies} is an empty list")
    if len(values) * len(found) > MAX_POINTS:
        raise TooLarge(f"the sweep has too many points: the limit is {MAX_POINTS:,}, over all its schedules")
    if unit not in UNITS:
        raise ValueError(f"unit must be 'words' or 'bytes', got {unit!r}")
    word_bytes(dtype)

    shown = {"batch": whole_number("batch", batch), "heads": whole_number("heads", heads), "dtype": dtype, "unit": unit}
    shared = {"n_k": n_k, "d_v": d_v, "causal": causal, "window": window, "splits": splits, "block_mask": block_mask}
    column = "block_rule" if varies == "blocks" else varies
    # Every setting is checked before the first is counted.
    checked = (_setting(shown, **axes | {varies: value}, **shared) for value in values)
    settings = {getattr(setting, column): setting for setting in checked}.values()
    points = []
    for (name, schedule), setting in product(found.items(), settings):
        points.append(_count(schedule, replace(setting, schedule=name), block_mask))
        if progress is not None:
            progress(len(points), len(found) * len(settings))
    return Table(column, tuple(points))


def run_again(point: Point, schedules: Iterable[ScheduleLike] = ()) -> Run:
    """Repeats a point's run, with the one of `schedules` that has its name, or else the built-in one."""
    known = _find_schedules([*SCHEDULES, *BEST]) | (_find_schedules(schedules) if schedules else {})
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


def _find_schedules(schedules: Any) -> dict[str, Schedule | None]:
    """The schedules by name. None stands for a search."""
    found: dict[str, Schedule | None] = {}
    for given in schedules if _is_list(schedules) else [schedules]:
        schedule = None if isinstance(given, str) and given in BEST else find_schedule(given)
        name = schedule.name if schedule else given
        if name in found:
            raise ValueError(f"two schedules are named {name!r}; a function goes by its __name__")
        found[name] = schedule
    if not found:
        raise ValueError("schedules is an empty list")
    return found


def _setting(
    shown: dict[str, Any],
    *,
    sram: Any,
    density: Any,
    causal: Any,
    window: Any,
    block_mask: Any,
    splits: Any,
    blocks: Any,
    **sizes: Any,
) -> Point:
    n, n_k, d, d_v = check_sizes(sizes, None)
    left, right = check_window(window)
    return Point(
        schedule="",
        n=n,
        n_k=n_k,
        d=d,
        d_v=d_v,
        sram=whole_number("sram", words(sram, shown["dtype"]) if isinstance(sram, str) else sram),
        density=check_mask(n, n_k, causal, window, block_mask, density).density,
        causal=bool(causal),
        window_left=left,
        window_right=right,
        has_block_mask=block_mask is not None,
        splits=whole_number("splits", splits),
        block_rule=rule_name(check_block_rule(blocks)),
        **shown,
    )


def _simulate(schedule: Schedule | None, point: Point, block_mask: Any) -> Run:
    options = {name: getattr(point, name) for name in ("n", "n_k", "d", "d_v", "sram", "density", "causal", "splits")}
    options |= {"window": (point.window_left, point.window_right), "block_mask": block_mask}
    if schedule is not None:
        return simulate(schedule, **options, blocks=rule_from_name(point.block_rule))
    if point.density != 1:
        raise ValueError(f"{point.schedule} needs a block_mask: density gives each schedule a different mask")
    return ranked(point.schedule.endswith("backward"), **options)[0]


def _count(schedule: Schedule | None, point: Point, block_mask: Any) -> Point:
    try:
        run = _simulate(schedule, point, block_mask)
    except SramTooSmall as error:
        return replace(point, least_sram=error.least, note=str(error))
    except TooLarge as error:
        return replace(point, note=str(error))
    query_rows, key_rows = run.blocks or (None, None)
    counts = {name: getattr(run, name) for name in ("reads", "writes", "peak", "hbm_peak", "flops", "by_tensor")}
    return replace(point, query_rows=query_rows, key_rows=key_rows, note="" if schedule else run.schedule, **counts)
