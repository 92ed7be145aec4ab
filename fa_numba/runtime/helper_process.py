"""Calls a function in a process of its own, which has imported nothing of Numba's or ours."""

from __future__ import annotations

import gc
import os
import pickle
import pkgutil
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

_PROGRAM = f"import pickle, sys; sys.path, task = pickle.load(open(0, 'rb')); import {__name__} as h; h.serve(task, 1)"
_MARKER = b"\0fa_numba's reply\0"  # what comes before it was printed, perhaps by a `sitecustomize`


def find_python() -> str | None:
    """This Python's interpreter. In a frozen or an embedding program, `sys.executable` is the program, or is empty."""
    names = "bin/python{}.{}".format(*sys.version_info), "python.exe", "Scripts/python.exe"
    candidates = [os.path.join(sys.exec_prefix, name) for name in names]
    if os.path.basename(sys.executable or "").lower().startswith("python") and not getattr(sys, "frozen", False):
        candidates.insert(0, sys.executable)
    return next(filter(os.path.isfile, candidates), None)


def call_in_helper(function: str, *arguments: Any) -> Any:
    """The result of "module:function". Raises `ChildProcessError` with the helper's traceback if that fails."""
    task, python = pickle.dumps((function, arguments)), find_python()
    output, errors = _spawn(python, task) if python else (_fork(task), b"")
    try:
        result, failure = pickle.loads(output.partition(_MARKER)[2])
    except (EOFError, pickle.UnpicklingError):
        failure = f"The helper process ended with no result.\n{errors.decode(errors='replace')}"
    if failure:
        raise ChildProcessError(failure)
    return result


def _spawn(python: str, task: bytes) -> tuple[bytes, bytes]:
    root = str(Path(__file__).parents[2])  # a relative entry of the path may no longer lead there
    request = pickle.dumps((sys.path if root in sys.path else [root, *sys.path], task))
    child = subprocess.run([python, "-P", "-c", _PROGRAM], input=request, capture_output=True)
    return child.stdout, child.stderr


def _fork(task: bytes) -> bytes:
    """Serves a frozen program, whose modules only it can import."""
    if not hasattr(os, "fork"):
        raise ChildProcessError(f"It takes a Python interpreter, and there is none in {sys.exec_prefix}.")
    reader, writer = os.pipe()
    with open(reader, "rb") as pipe:
        with open(writer, "wb"):
            if not (child := os.fork()):
                for name in [name for name in sys.modules if name.split(".")[0] in ("fa_numba", "numba", "llvmlite")]:
                    del sys.modules[name]
                serve(task, writer)
        output = pipe.read()
    os.waitpid(child, 0)
    return output


def serve(task: bytes, descriptor: int) -> NoReturn:
    """The helper's side: runs the task, writes the reply, and ends the process."""
    try:
        gc.disable()  # Numba keeps nearly all that it makes
        try:
            function, arguments = pickle.loads(task)
            reply = pickle.dumps((pkgutil.resolve_name(function)(*arguments), None))
        except Exception:
            reply = pickle.dumps((None, traceback.format_exc()))
        with open(descriptor, "wb") as pipe:
            pipe.write(_MARKER + reply)
    finally:
        os._exit(0)  # the caller need not wait while all that is freed
