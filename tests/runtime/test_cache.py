"""The kernel cache, seen from processes of its own."""

import gc
import os
import subprocess
import sys
import threading
from dataclasses import asdict

import numpy as np
import pytest

from fa_numba.runtime import compile_log, compile_pool, fingerprint, helper_process, kernel_cache, toolkit
from fa_numba.runtime.program import KernelSpec, Launch
from fa_numba.runtime.tensor import Tensor
from fa_numba.runtime.toolkit import MissingCudaError

KERNEL = """
from pathlib import Path
from numba import cuda
from fa_numba.runtime.program import Kernel
from . import helper

def build(value):
    with Path(__file__).with_name("builds.log").open("a") as log:
        log.write("x")

    @cuda.jit
    def store(array):
        array[0] = value

    return Kernel(store, 32, shared_bytes=16, uses_pdl=True)
"""
SEVEN = str(np.float32(7).view(np.uint32))  # as the PTX stores it
FETCH = """
import sys, time
import numpy as np
from fa_numba.runtime import kernel_cache
from fa_numba.runtime.program import KernelSpec
from fa_numba.runtime.tensor import Tensor

start = time.process_time()
kernel_cache.binary_for(KernelSpec("{}:build", (7,)), (Tensor.compact("a", np.dtype("f4"), (1,)),), (8, 0))
print("numba" in sys.modules, time.process_time() - start)
"""
LATE_FETCH = """
import atexit, threading

def serve():
    if threading.current_thread() is not threading.main_thread():
        threading.main_thread().join()
    import numpy as np
    from fa_numba.runtime import kernel_cache
    from fa_numba.runtime.program import KernelSpec, Launch
    from fa_numba.runtime.tensor import Tensor

    arguments = (Tensor.compact("a", np.dtype("f4"), (1,)),)
    kernel_cache.fetch_all([Launch(KernelSpec("{}:build", (n,)), 1, arguments) for n in (7, 8)], (8, 0))
    print("fetched")

"""


class Project:
    """A kernel's source in a folder of its own, with an empty cache."""

    def __init__(self, root):
        self.source, self.cache = root / "source" / f"kernels_{root.name}", root / "cache"
        self.module = f"{self.source.name}.store"
        (self.source / "deeper").mkdir(parents=True)
        files = {
            "store": KERNEL,
            "helper": "def size():\n    from .deeper.sizes import SIZE",
            "deeper/sizes": "SIZE = 1",
        }
        for name, text in (files | {"__init__": "", "unused": ""}).items():
            (self.source / f"{name}.py").write_text(text)

    @property
    def builds(self):
        return len((self.source / "builds.log").read_text())

    @property
    def entries(self):
        return set(self.cache.glob(f"*{kernel_cache.SUFFIX}"))

    def fetch(self, value=7, dtype="f4", length=1, capability=(8, 0), **options):
        arguments = (Tensor.compact("a", np.dtype(dtype), (length,)),)
        return kernel_cache.binary_for(KernelSpec(f"{self.module}:build", (value,)), arguments, capability, **options)

    def fetch_as_a_new_process_would(self):
        kernel_cache._in_memory.clear()
        fingerprint._sources.cache_clear()
        fingerprint._read.cache_clear()
        return self.fetch()

    def start_process(self, script=FETCH):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-c", script.format(self.module)]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path)
    monkeypatch.syspath_prepend(project.source.parent)
    monkeypatch.setenv("FA_NUMBA_CACHE_DIR", str(project.cache))
    monkeypatch.setattr(kernel_cache, "_in_memory", {})
    return project


@pytest.mark.parametrize("collecting", [False, True])
def test_compiling_leaves_the_garbage_collector_as_it_was(project, collecting):
    (gc.enable if collecting else gc.disable)()
    try:
        project.fetch()
        assert (project.builds, gc.isenabled()) == (1, collecting)
    finally:
        gc.enable()


def test_two_processes_compile_once_and_a_third_needs_no_numba(project):
    for process in [project.start_process(), project.start_process()]:
        process.communicate()
        assert process.returncode == 0
    imported_numba, seconds = project.start_process().communicate()[0].split()
    assert (project.builds, imported_numba) == (1, "False")
    assert float(seconds) < 0.5
    assert [path.suffix for path in project.cache.iterdir() if path.suffix != ".source"] == [kernel_cache.SUFFIX]


def test_numba_takes_the_next_kernel_while_ptxas_runs(project, monkeypatch):
    from fa_numba.runtime import compiler

    monkeypatch.setattr(kernel_cache, "can_start_helper", lambda: False)
    both, assemble = threading.Barrier(2, timeout=60), compiler._assemble
    monkeypatch.setattr(compiler, "_assemble", lambda *given: (both.wait(), assemble(*given))[1])
    arguments = (Tensor.compact("a", np.dtype("f4"), (1,)),)
    kernels = [Launch(KernelSpec(f"{project.module}:build", (value,)), 1, arguments) for value in (7, 8, 7)]
    kernel_cache.fetch_all(kernels, (8, 0))
    assert [project.fetch(value).ptx.count(SEVEN) for value in (7, 8)] == [1, 0]
    assert project.builds == 2 and gc.isenabled()


@pytest.mark.parametrize("can_start", [True, False])
def test_a_second_process_compiles_one_kernel_if_it_can_start(project, monkeypatch, can_start):
    compile_here, values = kernel_cache._compile, []
    monkeypatch.setattr(kernel_cache, "can_start_helper", lambda: True)
    monkeypatch.setattr(
        kernel_cache, "_compile", lambda spec, *rest: values.extend(spec.settings) or compile_here(spec, *rest)
    )
    if not can_start:
        monkeypatch.setattr(helper_process, "find_python", lambda: str(project.cache / "no python"))
    arguments = (Tensor.compact("a", np.dtype("f4"), (1,)),)
    kernel_cache.fetch_all(
        [Launch(KernelSpec(f"{project.module}:build", (n,)), 1, arguments) for n in (8, 7, 9)], (8, 0)
    )
    assert sorted(values) == ([8, 9] if can_start else [7, 8, 9])
    assert SEVEN in project.fetch_as_a_new_process_would().ptx and project.builds == 3


@pytest.mark.parametrize(
    "start",
    [
        "import fa_numba; threading.Thread(target=serve).start()",
        "threading.Thread(target=serve).start()",
        "atexit.register(serve)",
        "threading.stack_size(2**60); serve()",
    ],
    ids=["after the main thread", "imported then too", "at exit", "with no thread to be had"],
)
def test_kernels_compile_late_in_a_process_s_life(project, start):
    assert project.start_process(LATE_FETCH + start).communicate()[0] == "fetched\n"
    assert len(project.entries) == 2


def test_a_failed_compile_reaches_the_caller(project):
    with pytest.raises(AttributeError, match="absent"):
        kernel_cache.fetch_all([Launch(KernelSpec(f"{project.module}:absent"), 1, ())], (8, 0))


@pytest.mark.parametrize("is_terminal", [False, True])
def test_each_compile_is_logged_and_a_terminal_is_told_once(project, monkeypatch, caplog, capsys, is_terminal):
    monkeypatch.setattr(compile_log, "_notice", threading.Lock())
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with caplog.at_level("INFO", "fa_numba"):
        project.fetch(), project.fetch(value=8), project.fetch_as_a_new_process_would()
    assert caplog.text.count(f"compiled {project.module}:build in") == 2
    assert capsys.readouterr().err.count(str(project.cache)) == is_terminal


@pytest.mark.parametrize(("capability", "remedy"), [((7, 0), "cu12"), ((3, 5), "use the CPU"), ((15, 0), "cu13")])
def test_a_gpu_that_the_compiler_lacks_gets_its_own_remedy(project, monkeypatch, capability, remedy):
    installed = toolkit._targets_of(toolkit.find_ptxas())
    assert {(7, 5), (9, 0), (10, 0)} < installed
    monkeypatch.setattr(toolkit, "_targets_of", lambda _: {target for target in installed if target >= (7, 5)})
    with pytest.raises(MissingCudaError, match=remedy):
        project.fetch(capability=capability)


def test_the_disk_returns_what_was_compiled(project):
    assert asdict(project.fetch()) == asdict(project.fetch_as_a_new_process_would())
    assert project.builds == 1


def test_a_later_process_parses_only_the_source_that_changed(project, monkeypatch):
    project.fetch_as_a_new_process_would()
    parsed, parse = [], fingerprint._parse
    monkeypatch.setattr(fingerprint, "_parse", lambda text, package: parsed.append(text) or parse(text, package))
    (project.source / "deeper/sizes.py").write_text("SIZE = 1  # a comment")
    project.fetch_as_a_new_process_would()
    assert parsed == [b"SIZE = 1  # a comment"] and project.builds == 1


def test_settings_types_and_target_make_a_new_kernel_but_shapes_do_not(project):
    first = project.fetch()
    assert project.fetch(length=99) is first
    others = project.fetch(value=8), project.fetch(dtype="f8"), project.fetch(capability=(7, 5))
    assert [binary.ptx.count(SEVEN) for binary in (first, *others)] == [1, 0, 0, 1]
    assert ".target sm_75" in others[-1].ptx and project.builds == 4


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:]],
    ids=["empty", "cut", "flipped"],
)
def test_a_damaged_entry_is_compiled_again_and_repaired(project, damage):
    project.fetch()
    (entry,) = project.entries
    entry.write_bytes(damage(entry.read_bytes()))
    again, repaired = (project.fetch_as_a_new_process_would() for _ in range(2))
    assert again.cubin == repaired.cubin and project.builds == 2


def test_an_entry_under_another_kernel_s_name_is_not_used(project):
    project.fetch()
    (entry,) = project.entries
    project.fetch(value=8)
    (other,) = project.entries - {entry}
    other.replace(entry)
    assert SEVEN in project.fetch_as_a_new_process_would().ptx


@pytest.mark.parametrize(
    ("file", "text", "is_stale"),
    [
        ("helper", "SIZE = 2", True),
        ("deeper/sizes", "SIZE = 2", True),
        ("deeper/sizes", '"""A docstring."""\n\nSIZE = (1)  # and a comment', False),
        ("unused", "SIZE = 2", False),
    ],
)
def test_an_entry_is_stale_once_code_that_its_builder_imports_has_changed(project, file, text, is_stale):
    project.fetch()
    (project.source / f"{file}.py").write_text(text)
    project.fetch_as_a_new_process_would()
    assert project.builds == 1 + is_stale


def test_a_process_whose_source_changed_under_it_stores_nothing(project):
    project.fetch()
    (project.source / "helper.py").write_text("SIZE = 2")
    project.fetch(value=8)
    assert len(project.entries) == 1


def test_a_cache_that_cannot_be_written_still_serves_from_memory(project):
    project.cache.write_text("a file where the folder should be")
    assert project.fetch() is project.fetch()


def test_a_lock_that_is_never_released_only_delays(project, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    project.fetch()
    (entry,) = project.entries
    monkeypatch.setattr(kernel_cache, "_LOCK_TIMEOUT", 0.1)
    with entry.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        project.fetch(recompile=True)
    assert project.builds == 2


def launches(project, *values):
    arguments = (Tensor.compact("a", np.dtype("f4"), (1,)),)
    return [Launch(KernelSpec(f"{project.module}:build", (value,)), 1, arguments) for value in values]


def test_a_pool_ends_with_its_kernels_on_disk_and_shows_a_terminal_its_progress(project, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(kernel_cache, "_compile", None)  # other processes do that
    for _ in range(2):
        with compile_pool.CompilePool() as pool:
            pool.add(launches(project, 7, 8, 7), (8, 0))
        assert len(project.entries) == project.builds == 2
    assert capsys.readouterr().err.endswith("\rfa_numba: compiled 2 of 2 kernels\n")
    assert SEVEN in project.fetch_as_a_new_process_would().ptx and project.builds == 2


def test_a_pool_compiles_on_as_many_cores_as_there_are(project, monkeypatch):
    running, counts, all_busy = [], [], threading.Barrier(3, timeout=60)

    def compile_one(*_, **__):
        running.append(1)
        all_busy.wait()
        counts.append(len(running))
        all_busy.wait()
        running.pop()

    monkeypatch.setattr(compile_pool, "usable_cores", lambda: 3)
    monkeypatch.setattr(kernel_cache, "binary_for", compile_one)
    with pytest.warns(RuntimeWarning, match="could not be saved"), compile_pool.CompilePool() as pool:
        pool.add(launches(project, *range(6)), (8, 0))
    assert counts == [3] * 6


def test_a_pool_raises_a_failed_compile_and_starts_no_more(project, monkeypatch):
    monkeypatch.setattr(compile_pool, "usable_cores", lambda: 1)
    with pytest.raises(AttributeError, match="absent"), compile_pool.CompilePool() as pool:
        pool.add([Launch(KernelSpec(f"{project.module}:absent"), 1, ()), *launches(project, 7)], (8, 0))
    assert not project.entries
