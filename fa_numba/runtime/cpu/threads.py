"""Runs a kernel's jobs on a pool of threads, which claim them from a counter without the GIL.

Numba's own pool is not used: by its threading layer, it is unsafe either between threads or after `fork`.
"""

from __future__ import annotations

import ctypes
import os
import queue
import threading
from typing import Any

import numpy as np

from fa_numba.runtime.cpu.arguments import CACHE_LINE

# The words of a launch's counters. Kernels poll STOPPED, so it is not on the cache line that they keep changing.
JOBS, STOPPED, CLAIMED, FINISHED = 0, 1, 8, 9

# Seconds of work on one core. Less than the first does not repay waking a thread. With more than the second, the
# caller does no work, since Python handles Ctrl-C only between its own instructions.
_SECONDS_PER_THREAD = 100e-6
_UNINTERRUPTED_SECONDS = 0.1

_Kernel = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 5)
_Counters = ctypes.c_int64 * (FINISHED + 1)


def thread_count() -> int:
    """`NUMBA_NUM_THREADS`, or else the cores that this process may use."""
    if (chosen := os.environ.get("NUMBA_NUM_THREADS")) is None:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not chosen.strip().isdecimal() or int(chosen) < 1:
        raise ValueError(f"NUMBA_NUM_THREADS must be a positive integer, not {chosen!r}")
    return int(chosen)


class _Launch:
    def __init__(self, address: int, words: bytes, scratch_bytes: int, jobs: int, threads: int, arrays: Any):
        self.kernel, self.words, self.counters = _Kernel(address), words, _Counters(jobs)
        scratch = np.empty(threads * scratch_bytes + CACHE_LINE, np.uint8)
        start = -(-scratch.ctypes.data // CACHE_LINE) * CACHE_LINE
        self.free_scratch = [start + thread * scratch_bytes for thread in range(threads)]
        self.arrays: Any = arrays, scratch  # an interrupted caller leaves while other threads may still write to them
        self.outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def work(self) -> None:
        """Returns once no job is left to claim."""
        unused = ctypes.byref(ctypes.c_int64())
        if self.kernel(unused, unused, self.words, self.free_scratch.pop(), self.counters):
            raise RuntimeError("a CPU kernel raised an exception")


class _Pool:
    def __init__(self) -> None:
        self._launches: queue.SimpleQueue[_Launch] = queue.SimpleQueue()
        self._size, self._growing = 0, threading.Lock()

    def offer(self, launch: _Launch, threads: int) -> None:
        with self._growing:
            while self._size < threads:
                threading.Thread(target=self._serve, name=f"fa_numba-{self._size}", daemon=True).start()
                self._size += 1
        for _ in range(threads):
            self._launches.put(launch)

    def _serve(self) -> None:
        while True:
            self._help(self._launches.get())

    @staticmethod
    def _help(launch: _Launch) -> None:
        try:
            launch.work()
        except Exception as error:
            launch.outcomes.put(error)
        else:
            launch.outcomes.put(None)


_pool = _Pool()


def run(address: int, words: bytes, scratch_bytes: int, jobs: int, seconds: float, arrays: Any) -> None:
    """Run all the jobs. `seconds` is a rough estimate of their time on one core, and `arrays` is what they use."""
    threads = max(1, min(thread_count(), jobs, int(seconds / _SECONDS_PER_THREAD)))
    launch = _Launch(address, words, scratch_bytes, jobs, threads, arrays)
    takes_part = seconds < _UNINTERRUPTED_SECONDS
    try:
        _pool.offer(launch, threads - takes_part)
        if takes_part:
            launch.work()
        while launch.counters[FINISHED] < jobs:
            if (error := launch.outcomes.get()) is not None:
                raise error
        launch.arrays = None  # a thread that has yet to wake will find no job
    finally:
        launch.counters[STOPPED] = 1


def _forget_threads() -> None:
    """A child process inherits none of them."""
    global _pool
    _pool = _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
