"""Keeps memory alive for as long as the GPU may use it, where CuPy's allocator would not.

That allocator reuses freed memory only later in the same stream, which protects an ordinary call. It knows nothing of a
graph's replays, and another library's allocator knows nothing of our stream. What is no longer needed is let go by the
next call of either kind, or by the next full garbage collection.
"""

from __future__ import annotations

import ctypes
import gc
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from fa_numba.runtime.driver import allowed_during_capture, checked

_C = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
_C.calloc.restype = ctypes.POINTER(ctypes.c_int64)
# The driver calls a graph's destructor on a thread of its own, even while Python exits, so it must not need Python.
# `time` writes a number other than 0 where its argument points.
_SET_FLAG = ctypes.cast(_C["_time64" if sys.platform == "win32" else "time"], ctypes.c_void_p).value

Allocate = Callable[[int], tuple[Any, int]]


class Capture:
    """What the calls that one stream adds to a graph need for its replays. They share a workspace."""

    def __init__(self, graph: Any, allocate: Allocate):
        self.kept: list[Any] = []
        self.is_destroyed = _C.calloc(1, 8)  # not Python's memory, which might be freed first
        self._allocate, self._nbytes, self._workspace = allocate, 0, (None, 0)
        flag = ctypes.addressof(self.is_destroyed.contents)
        no_sync = cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC.value
        owner = checked(cu.cuUserObjectCreate(flag, cu.CUhostFn(_SET_FLAG), 1, no_sync))
        checked(
            cu.cuGraphRetainUserObject(graph, owner, 1, cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE.value)
        )

    def allocate(self, nbytes: int) -> tuple[Any, int]:
        if nbytes > self._nbytes:
            self._nbytes, self._workspace = nbytes, self._allocate(nbytes)
            self.kept.append(self._workspace)
        return self._workspace


_captures: dict[tuple[int, int], Capture] = {}  # by the capture's number and the stream
_queued: defaultdict[int, deque[tuple[Any, Any]]] = defaultdict(
    deque
)  # for each stream, events and what waits for them
_releasing = threading.Lock()


def capture_on(stream: int, allocate: Allocate) -> Capture:
    """The capture that a stream is in."""
    status, _, number, graph, *_ = cu.cuStreamGetCaptureInfo(stream)
    checked((status,))
    if (key := (int(number), stream)) not in _captures:
        _release_unused()
        _captures[key] = Capture(graph, allocate)
    return _captures[key]


def keep_until(event: Any, stream: int, memory: Any) -> None:
    """Keeps `memory` until a CuPy event, which has been recorded on the stream, is done."""
    _release_unused()
    _queued[stream].append((event, memory))


def _release_unused() -> None:
    if not _releasing.acquire(blocking=False):  # another thread is at it, or this one before a collection
        return
    try:
        for key, capture in _captures.copy().items():
            if capture.is_destroyed[0]:
                _C.free(_captures.pop(key).is_destroyed)
        for queue in filter(None, _queued.copy().values()):
            with allowed_during_capture():
                while queue and queue[0][0].done:
                    queue.popleft()
    finally:
        _releasing.release()


def _after_collection(phase: str, info: dict[str, int]) -> None:
    if phase == "stop" and info["generation"] == 2 and not sys.is_finalizing():
        _release_unused()


gc.callbacks.append(_after_collection)
