"""How many cores this process may keep busy, and threads to run on them."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

_MEMBERSHIPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """The cores that the process may run on, or fewer under a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, _least_quota()))


def try_thread(function: Callable[..., Any], *arguments: Any) -> threading.Thread | None:
    """Starts a daemon thread, or returns None: the system may have no more, and Python 3.12 refuses them at exit."""
    thread = threading.Thread(target=function, args=arguments, name="fa_numba helper", daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


@cache
def _least_quota() -> float:
    return min(_quotas(), default=math.inf)


def _quotas() -> Iterator[float]:
    """The quota, in cores, of each Linux control group that holds this process. Version 2 names no controllers."""
    with suppress(OSError):
        for line in os.fsdecode(_MEMBERSHIPS.read_bytes()).splitlines():
            _, controllers, own = line.split(":", 2)
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            for group in (PurePosixPath(own), *PurePosixPath(own).parents):
                with suppress(OSError, ValueError):  # no quota is written as no file, as "max" or as -1
                    folder = _GROUPS / controllers / group.relative_to("/")
                    quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                    if quota > 0:
                        yield quota / period
