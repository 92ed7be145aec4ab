"""The compiled side of `threads.py`: a helper's life, how a caller starts and ends a launch, and the loop over jobs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fa_numba.dsl.entries import call_address
from fa_numba.dsl.numbers import inline
from fa_numba.dsl.pointers import as_integer, fetch_add, load_acquire, store_release, swap_if, yield_core
from fa_numba.runtime.cpu import threads as t

_SPINNING, _ASLEEP, _OFFERED, _WORKING = range(4)  # a helper's states
_SPINS = 500  # before a helper sleeps: a few hundred microseconds, enough to meet the next call of a loop


def entry_for(kernel: Callable[..., None], unpack: Any) -> Callable[..., None]:
    """What each thread runs: `kernel(job number, launch, *arguments)`, until no job is left or its quota is done."""

    def entry(words: Any, scratch: Any, launch: Any) -> None:
        is_caller = as_integer(scratch) == launch[t.SCRATCH]
        for _ in range(launch[t.QUOTA if is_caller else t.JOBS]):
            number = fetch_add(launch + t.CLAIMED, 1)
            if number >= launch[t.JOBS] or is_stopped(launch):
                break
            kernel(number, launch, *unpack(words, scratch))
            fetch_add(launch + t.FINISHED, 1)

    return entry


@inline
def is_stopped(launch: Any) -> bool:
    """Whether the caller has given up, as after Ctrl-C."""
    return load_acquire(launch + t.STOPPED) != 0


def build(_: Any) -> Callable[..., None]:
    def entry(launch: Any, request: Any, helper: Any) -> None:
        if as_integer(request) == t.SERVE:
            _serve(launch, as_integer(helper))
        for number in range(launch[t.HELPERS]):
            own = launch + (t.FIRST_HELPER + number * t.HELPER_WORDS)
            if as_integer(request) == t.FINISH:
                swap_if(own + t.STATE, _OFFERED, _SPINNING)  # one that has not woken yet is not waited for
                while load_acquire(own + t.STATE) == _WORKING:
                    yield_core()
            elif not swap_if(own + t.STATE, _SPINNING, _OFFERED):
                store_release(own + t.STATE, _OFFERED)
                call_address(launch[t.RELEASE], (own[t.LOCK],))

    return entry


@inline
def _serve(launch: Any, number: int) -> None:
    own, spins = launch + (t.FIRST_HELPER + number * t.HELPER_WORDS), 0
    call_address(launch[t.ACQUIRE], (own[t.LOCK], 1))  # so that the next time it blocks
    while True:
        if swap_if(own + t.STATE, _OFFERED, _WORKING):
            scratch = launch[t.SCRATCH] + (number + 1) * launch[t.SCRATCH_BYTES]
            call_address(launch[t.KERNEL], (scratch, scratch, launch[t.WORDS], scratch, as_integer(launch)))
            store_release(own + t.STATE, _SPINNING)
            spins = 0
        elif spins > _SPINS and swap_if(own + t.STATE, _SPINNING, _ASLEEP):
            call_address(launch[t.ACQUIRE], (own[t.LOCK], 1))
            spins = 0
        else:
            yield_core()
            spins += 1
