"""Compiling in programs that are not a plain `python script.py`."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import fa_numba
from fa_numba.runtime import helper_process
from fa_numba.runtime.helper_process import call_in_helper

posix_only = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and a shell")

# Its thread makes the first call, on a cold cache, after the main thread has ended. No CUDA package can be imported.
LATE_CALL = """
import os, sys, threading

def serve():
    threading.main_thread().join()
    import numpy as np, fa_numba
    assert ".zip" in fa_numba.__file__
    q, v = np.zeros((600, 64), np.float32), np.arange(600, dtype=np.float32)[:, None]
    print(np.unique(fa_numba.attention(q, q, v)))

{}
threading.Thread(target=serve).start()
"""
SITECUSTOMIZE = """
import sys
sys.modules.update(dict.fromkeys(["cuda", "cupy", "numba.cuda"]))
print("Welcome")
"""


def late_call(folder, setup, *, source):
    with zipfile.PyZipFile(folder / "package.zip", "w") as archive:
        package = Path(fa_numba.__file__).parent
        if source:
            for path in package.rglob("*.py"):
                archive.write(path, path.relative_to(package.parent))
        else:
            archive.writepy(package)
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    settings = {
        "PYTHONPATH": os.pathsep.join([str(folder), archive.filename]),
        "FA_NUMBA_CACHE_DIR": str(folder / "cache"),
        "NUMBA_NUM_THREADS": "2",
        "NUMBA_DISABLE_JIT": "1",
    }
    command = [sys.executable, "-c", LATE_CALL.format(setup)]
    ended = subprocess.run(command, cwd=folder, env=os.environ | settings, capture_output=True, text=True, timeout=300)
    assert ended.stdout == "Welcome\n[299.5]\n", ended.stderr
    return len([*folder.glob("cache/*.kernel")])


def test_a_late_thread_in_a_zip_file_with_a_sitecustomize_no_executable_and_no_cuda(tmp_path):
    assert late_call(tmp_path, "sys.executable = ''", source=True) >= 1


@posix_only
@pytest.mark.skipif((3, 12) <= sys.version_info < (3, 12, 3), reason="this Python cannot fork after its main thread")
def test_a_frozen_program_with_no_interpreter_and_no_source(tmp_path):
    assert late_call(tmp_path, "import numba; sys.frozen, sys.exec_prefix = True, os.getcwd()", source=False) == 0


@posix_only
@pytest.mark.parametrize(("name", "frozen"), [("python-tool", True), ("uwsgi", False), (None, False)])
def test_a_program_never_starts_itself_again(tmp_path, monkeypatch, name, frozen):
    (program := tmp_path / str(name)).write_text(f"#!/bin/sh\ntouch '{tmp_path}/started'")
    program.chmod(0o755)
    monkeypatch.setattr(sys, "executable", name and str(program))
    monkeypatch.setattr(sys, "frozen", frozen, raising=False)
    assert call_in_helper("os:getppid") == os.getpid() and not (tmp_path / "started").exists()


def test_the_helper_takes_the_caller_s_package_after_a_change_of_folder(tmp_path, monkeypatch):
    root = str(Path(fa_numba.__file__).parents[1])
    monkeypatch.setattr(sys, "path", ["", *(entry for entry in sys.path if entry != root)])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fa_numba.py").write_text("raise ImportError('another package')")
    assert call_in_helper("builtins:eval", "__import__('fa_numba').__file__") == fa_numba.__file__


def test_a_helper_that_dies_is_reported():
    with pytest.raises(ChildProcessError, match=r"no result\.\nlast words"):
        call_in_helper("builtins:exec", "import os; os.write(2, b'last words'); os._exit(3)")


def test_with_neither_an_interpreter_nor_fork_the_error_says_so(monkeypatch):
    monkeypatch.setattr(helper_process, "find_python", lambda: None)
    monkeypatch.delattr(os, "fork", raising=False)
    with pytest.raises(ChildProcessError, match="takes a Python interpreter"):
        call_in_helper("os:getpid")
