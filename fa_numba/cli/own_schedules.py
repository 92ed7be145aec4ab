"""Schedules in the user's own files, named as file.py:function."""

import inspect
import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

_MODULE = "<schedules>"


def schedule_named(name: str) -> str | Callable[..., object]:
    """The function, or the name itself if it is not that of a file."""
    if name.endswith(".py"):
        raise ValueError(f"name the function too, as in {name}:my_schedule")
    file, _, function = name.rpartition(":")
    if not file.endswith(".py"):
        return name
    sys.path.insert(0, str(Path(file).resolve().parent))  # so that it imports its neighbours, as a script would
    try:
        found = runpy.run_path(file, run_name=_MODULE).get(function)
    except SyntaxError as error:
        raise ValueError(f"{error.filename}, line {error.lineno}: {error.msg}") from None
    if not callable(found):
        raise ValueError(f"{file} has no function {function!r}")
    try:
        inspect.signature(found).bind("machine")
    except TypeError:
        raise ValueError(f"{name} must take one argument, the machine") from None
    return found


def place_of(error: Exception) -> str | None:
    """The user's own line that an error passed through last, if there is one."""
    places = [
        f"{frame.f_code.co_filename}, line {line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") == _MODULE
    ]
    return places[-1] if places else None
