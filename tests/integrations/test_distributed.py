"""Ring attention in real processes, which talk over the loopback interface."""

import multiprocessing
import os
import socket
import subprocess
import sys
import time

import pytest

from tests.accuracy import assert_accurate
from tests.examples import examples
from tests.integrations.places import get, on_gpu, torch

# isort: split
from fa_numba.integrations.distributed import ring_attention
from tests.integrations import ring_rank
from tests.integrations.ring_rank import CAUSAL, DISAGREEMENTS, HIDDEN_DISAGREEMENTS, MISTAKES

SECONDS = 150


def outcomes_of(folder, ranks, backend, place):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])  # so that it is imported once for all the ranks
    arguments = (ranks, backend, place, folder)
    processes = [context.Process(target=ring_rank.main, args=(rank, *arguments)) for rank in range(ranks)]
    deadline = time.monotonic() + SECONDS
    for process in processes:
        process.start()
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    exit_codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    assert exit_codes == [0] * ranks
    return [torch.load(folder / f"{rank}.pt") for rank in range(ranks)]


def check_results(results, inputs):
    assert isinstance(results, dict), results
    assert_accurate({name: get(result) for name, result in results.items()}, **inputs)


def check_errors(outcomes):
    for message in (*MISTAKES, *DISAGREEMENTS, *HIDDEN_DISAGREEMENTS):
        raised = {ranks_own[message] for ranks_own in outcomes}
        assert len(raised) == 1 and message in str(raised) and ("disagree" in str(raised)) == (message not in MISTAKES)
    assert f"need a multiple of {2 * len(outcomes)}" in outcomes[0]["uneven"]


def check_balance_and_overlap(outcomes):
    """Every block of every rank is half of 8 x 8 scores, and is computed while the next keys travel."""
    ranks, block = len(outcomes), 32
    forward = ["start", block, "wait"] * (ranks - 1) + [block]
    # The gradients that were sent after one block are awaited only after the next.
    first, middle, last = ["start", block, "start", "wait"], ["start", block, "wait", "start", "wait"], [block, "wait"]
    backward = first + middle * (ranks - 2) + last + ["start", "wait"]
    assert [ranks_own["causal trace"] for ranks_own in outcomes] == [[*forward, "backward", *backward]] * ranks


def check_skipping(outcomes):
    """A narrow window reaches the two neighbours, however many ranks there are. The other calls reach none."""
    ranks = len(outcomes)
    for name, transfers in {"window": min(ranks - 1, 2), "documents": 0, "mask_mod": 0}.items():
        for ranks_own in outcomes:
            events = ranks_own[f"{name} trace"]
            assert events[: events.index("backward")].count("start") == transfers, name
            assert events.count("start") == (3 * transfers + 1 if transfers else 0), name
    for name, scores in {"documents": 3 * 3 + 1 + 4 * 4, "mask_mod": 2 * ranks * 4 * 4}.items():
        events = [event for ranks_own in outcomes for event in ranks_own[f"{name} trace"]]
        assert sum(event for event in events if isinstance(event, int)) == 2 * scores, name  # in both passes


# One test for each ring, since workers of pytest-xdist would each start the processes of a shared fixture.
@pytest.mark.parametrize(
    "ring", [(2, "gloo", "cpu"), (4, "gloo", "cpu"), on_gpu((2, "gloo", "cuda")), on_gpu((1, "nccl", "cuda"))], ids=str
)
def test_a_ring_agrees_with_one_device(tmp_path, ring):
    outcomes = outcomes_of(tmp_path, *ring)
    for name, inputs in ring_rank.calls_on(ring[2]).items():
        print(name)  # shown if it fails
        check_results(outcomes[-1][name], inputs)
    check_results(outcomes[-1]["subgroup"], CAUSAL.inputs())
    if "cpu" in ring:
        check_skipping(outcomes)
        assert outcomes[0]["destroyed"] == (True, "the process group was destroyed before the backward pass")
    if len(outcomes) > 1:
        check_errors(outcomes)
        check_balance_and_overlap(outcomes)


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="start with torchrun"):
        ring_attention(*torch.zeros(3, 1, 8, 2, 64))


def test_the_example_runs_under_torchrun(pytestconfig, tmp_path):
    (tmp_path / "ring.py").write_text(examples(pytestconfig, "distributed.md"))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", tmp_path / "ring.py"]
    settings = os.environ | ring_rank.LOOPBACK | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(pytestconfig.rootpath)}
    with subprocess.Popen(command, env=settings, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            errors = launcher.communicate(timeout=SECONDS)[1]
        finally:
            launcher.terminate()  # which also ends its ranks
    assert launcher.returncode == 0, errors[-6000:]
