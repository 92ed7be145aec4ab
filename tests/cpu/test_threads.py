import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fa_numba
from fa_numba.frontend import plans
from fa_numba.runtime import cores
from fa_numba.runtime.cpu import threads
from tests.cases import Case, assert_same_bits, cases, normal
from tests.targets import Target

CPU = Target("cpu")
ONE_HEAD = Case(700, 700, heads=1, dtype="float32", features="deterministic")
posix_only = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and signals")


@pytest.fixture
def use_threads(monkeypatch):
    def use(count):
        monkeypatch.setenv("NUMBA_NUM_THREADS", str(count))
        plans._plan_on_host.cache_clear()  # as in a process that started with this count

    yield use
    plans._plan_on_host.cache_clear()


def assert_threads_change_no_bit(use_threads, inputs):
    use_threads(1)
    alone = CPU.check(**inputs)
    for count in (2, 7):
        use_threads(count)
        assert_same_bits(CPU.results(**inputs), alone)


@cases(
    ONE_HEAD,
    ONE_HEAD.but(causal=True, window=(200, 0), heads=3, kv_heads=1),
    Case(300, 400, 3, 4, 2, features="packed sinks dropout deterministic"),
    Case(400, 300, 2, 34, 1, d=16, features="block_mask padded deterministic"),
    Case(1, 5000, heads=2, features="deterministic"),
)
def test_any_count_of_threads_gives_the_same_bits(use_threads, case):
    assert_threads_change_no_bit(use_threads, case.inputs())


@pytest.mark.parametrize("shape", [(1, 4, 200, 300), (3, 1, 200, 300), (300,), (3, 4, 1, 300), (200, 1)], ids=str)
def test_jobs_that_share_a_bias_take_turns(use_threads, shape):
    inputs = Case(200, 300, 3, 4, 2, d=16, features="deterministic dlse").inputs()
    bias = normal(np.random.default_rng(0), shape, np.float32)
    assert_threads_change_no_bit(use_threads, inputs | {"bias": bias, "bias_grad": True})


@pytest.mark.parametrize("n_q", [1, 700])
def test_one_head_is_shared_among_all_threads(use_threads, monkeypatch, n_q):
    use_threads(5)
    helpers, offer = [], threads._Pool.offer
    monkeypatch.setattr(threads._Pool, "offer", lambda pool, count: helpers.append(count) or offer(pool, count))
    x = np.ones((8000, 64), np.float32)
    out, backward = fa_numba.attention_vjp(x[:n_q], x, x)
    backward(out)
    assert helpers[0] == 4 and (n_q == 1 or helpers[-1] == 4)


@pytest.fixture
def six_cores(monkeypatch):
    for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 5, 9, 10, 11, 12}, raising=False)
    monkeypatch.setattr(cores, "_least_quota", cores._least_quota.__wrapped__)
    monkeypatch.setattr(cores, "_MEMBERSHIPS", Path("no such file"))


@pytest.mark.parametrize(
    ("omp", "numba", "count"),
    [("", None, 6), ("1", None, 1), ("4,2", None, 4), ("64", None, 6), ("0", None, 6), ("x", None, 6), ("1", "9", 9)],
)
def test_count_of_threads_from_the_environment(six_cores, monkeypatch, omp, numba, count):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setenv("OMP_NUM_THREADS", omp)
    if numba:
        monkeypatch.setenv("NUMBA_NUM_THREADS", numba)
    assert threads.thread_count() == count


@pytest.mark.parametrize(
    ("memberships", "files", "count"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/", {"cpu.max": "max 100000\n"}, 6),
        ("0::/pod/box", {"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "max 100000"}, 3),
        ("3:cpu,cpuacct:/box\n0::/", {"cpu,cpuacct/cpu.cfs_quota_us": "10", "cpu,cpuacct/cpu.cfs_period_us": "99"}, 1),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 6),
    ],
)
def test_count_of_threads_under_a_cpu_quota(six_cores, monkeypatch, tmp_path, memberships, files, count):
    for name, text in (files | {"memberships": memberships}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(cores, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(cores, "_GROUPS", tmp_path)
    assert threads.thread_count() == count


def test_calls_follow_torch_set_num_threads(six_cores, monkeypatch):
    torch = pytest.importorskip("torch")
    helpers, offer, before = [], threads._Pool.offer, torch.get_num_threads()
    monkeypatch.setattr(threads._Pool, "offer", lambda pool, count: helpers.append(count) or offer(pool, count))
    try:
        for count in (3, 1, 2):
            torch.set_num_threads(count)
            fa_numba.attention(*np.ones((3, 2000, 64), np.float32))
    finally:
        torch.set_num_threads(before)
    assert helpers == [2, 0, 1]


def test_a_call_works_alone_when_no_thread_can_start(use_threads, monkeypatch):
    use_threads(3)
    monkeypatch.setattr(threads, "_idle_pools", {False: []})
    before = threading.stack_size(2**60)
    try:
        alone = CPU.check(**ONE_HEAD.inputs())
    finally:
        threading.stack_size(before)
    assert threads._idle_pools[False][0]._helpers == 0
    assert_same_bits(CPU.results(**ONE_HEAD.inputs()), alone)
    assert threads._idle_pools[False][0]._helpers == 2


@pytest.mark.quick
@pytest.mark.parametrize("text", ["0", "-2", "many", ""])
def test_bad_count_of_threads(monkeypatch, text):
    monkeypatch.setenv("NUMBA_NUM_THREADS", text)
    with pytest.raises(ValueError, match=f"NUMBA_NUM_THREADS must be a positive integer, not '{text}'"):
        fa_numba.attention(*np.ones((3, 31, 7)))


def test_callers_on_several_threads(use_threads):
    use_threads(3)
    calls = [ONE_HEAD.but(n_q=200 + 30 * n, seed=n).inputs() for n in range(4)]
    expected = [CPU.results(**inputs) for inputs in calls]
    with ThreadPoolExecutor(4) as callers:
        for results, alone in zip(
            callers.map(lambda inputs: CPU.results(**inputs), calls * 5), expected * 5, strict=True
        ):
            assert_same_bits(results, alone)


def test_python_runs_during_a_kernel(use_threads, monkeypatch):
    """Only a thread that gets the GIL during the one kernel call can see some jobs claimed and others not."""
    use_threads(1)
    monkeypatch.setattr(threads, "_UNINTERRUPTED_SECONDS", 1e9)
    monkeypatch.setattr(threads, "_idle_pools", {False: [pool := threads._Pool(0)]})
    x, seen = np.ones((8000, 64), np.float32), set()
    caller = threading.Thread(target=fa_numba.attention, args=(x, x, x))
    caller.start()
    while caller.is_alive():
        seen.add(pool.launch[threads.FINISHED])
        time.sleep(0.001)
    assert any(0 < finished < pool.launch[threads.JOBS] for finished in seen)


@posix_only
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_child_of_a_fork_starts_its_own_helpers(use_threads):
    use_threads(3)
    inputs = ONE_HEAD.inputs()
    expected = CPU.results(**inputs)
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            assert_same_bits(CPU.results(**inputs), expected)
            os._exit(int(threading.active_count() != 3))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert_same_bits(CPU.results(**inputs), expected)


INTERRUPTED = """
import signal, time, numpy as np, fa_numba
x = np.ones((400_000, 16), np.float32)  # minutes of work
small = lambda: fa_numba.attention_vjp(x[:900], x[:900], x[:900])[1](x[:900]).dv
before = small()
signal.signal(signal.SIGALRM, signal.default_int_handler)
for call in (lambda: fa_numba.attention(x, x, x), lambda: fa_numba.attention_backward(x, x, x, x, x, 9 * x[:, 0])):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        call()
    except KeyboardInterrupt:
        start = time.process_time()
        time.sleep(0.3)
        print(time.process_time() - start < 0.1, np.array_equal(small(), before))
"""


@posix_only
def test_ctrl_c_stops_every_thread_and_leaves_the_pool_usable(pytestconfig):
    environment = os.environ | {"NUMBA_NUM_THREADS": "3"}
    command = [sys.executable, "-c", INTERRUPTED]
    printed = subprocess.check_output(command, cwd=pytestconfig.rootpath, env=environment, text=True, timeout=120)
    assert printed == "True True\n" * 2


def test_beside_pytorchs_threads(use_threads):
    torch = pytest.importorskip("torch")
    use_threads(2)
    inputs, ones, count = ONE_HEAD.inputs(), torch.ones(500, 500), torch.get_num_threads()
    expected = CPU.results(**inputs)
    torch.set_num_threads(2)
    try:
        for _ in range(5):
            assert (ones @ ones == 500).all()
            assert_same_bits(CPU.results(**inputs), expected)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(count)
