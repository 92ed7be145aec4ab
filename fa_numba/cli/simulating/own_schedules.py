"""Schedules in the user's own files, named as file.py:function."""

import inspect
import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

_MODULE = "<schedules>"


def schedules_named(options: list[str]) -> list[str | Callable[..., object]]:
    """The schedules of a repeated option, each of whose values may be a list with commas."""
    return [schedule_named(name.strip()) for listed in options for name in listed.split(",")]


def schedule_named(name: str) -> str | Callable[..., object]:
    """Loads the function that file.py:function names. Any other name is returned as it is."""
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
    """The last line of the user's own file in an error's traceback, if there is one."""
    places = [
        f"{frame.f_code.co_filename}, line {line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") == _MODULE
    ]
    return places[-1] if places else None
