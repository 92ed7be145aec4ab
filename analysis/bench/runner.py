"""Runs suites, and saves what they find. A case or a suite that fails does not stop the others."""

import gc
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from analysis.bench import report, suites
from analysis.bench.cases import Case, Record
from analysis.bench.results import Results

_LIBRARIES = ("fa_numba", "numba", "cupy", "torch", "jax", "transformers")


def run(
    names: Sequence[str], output: Path, *, only: str, first: int | None, seed: int, rounds: int | None
) -> list[str]:
    """Returns what failed."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or each process starts a worker for every core
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # other processes and libraries share the card
    output.mkdir(parents=True, exist_ok=True)
    planned, failures = list[tuple[Results, list[Case]]](), list[str]()
    for name in names:
        with _surviving(failures, name):
            everything = suites.cases_of(name, seed)
            if not (cases := [case for case in everything if only in case.name][:first]):
                raise LookupError(f"no row has {only!r} in its name")
            usual = [case.name for case in suites.cases_of(name)]
            planned.append((Results(name, _hardware(name), usual == [case.name for case in cases]), cases))

    slowest_first = sorted(planned, key=lambda plan: plan[0].suite not in suites.SLOW_TO_COMPILE)
    _rehearse_all([case for _, cases in slowest_first for case in cases if case.rehearse])
    for results, cases in planned:
        with _surviving(failures, results.suite):
            _run_suite(results, cases, output, rounds)
        failures += [f"{results.suite}, {each.name}: {why}" for each in results.records for why in each.failures]
    return failures


def _run_suite(results: Results, cases: list[Case], output: Path, rounds: int | None) -> None:
    for case in cases:
        record, start = Record(case.name, rounds), time.perf_counter()
        with _surviving(record.failures, "it stopped"):
            if results.suite in suites.ON_GPU:
                free_memory()
            case.measure(record)
        results.records.append(record)
        results.finished = case is cases[-1]
        results.versions |= {name: sys.modules[name].__version__ for name in _LIBRARIES if name in sys.modules}
        results.save(output)
        remarks = [*record.failures, *(f"{peer} cannot run it: {why}" for peer, why in record.refused.items())]
        print(f"{results.suite}, {case.name}: {time.perf_counter() - start:.1f} s", *remarks, sep="\n  ", flush=True)
    print(f"\n## {results.suite}\n\n{report.markdown(results)}\n", flush=True)


@contextmanager
def _surviving(failures: list[str], what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        failures.append(f"{what}: {error!r}")


def _rehearse_all(cases: list[Case]) -> None:
    """Fills the disk caches in parallel processes. What goes wrong here happens again in its case, which reports it."""
    start, context = time.perf_counter(), multiprocessing.get_context("spawn")
    with _surviving([], ""), ProcessPoolExecutor(min(os.cpu_count() or 1, 16), context) as pool:
        list(pool.map(_rehearse, cases))
    print(f"Compiling: {time.perf_counter() - start:.1f} s", flush=True)


def _rehearse(case: Case) -> None:
    assert case.rehearse
    with _surviving([], ""):
        case.rehearse(Record(case.name, rounds=1))
    with _surviving([], ""):
        free_memory()


def free_memory() -> None:
    import cupy
    import torch

    cupy.cuda.Device().synchronize()
    gc.collect()
    gc.freeze()  # or each collection would walk the libraries' objects again
    cupy.get_default_memory_pool().free_all_blocks()
    torch.cuda.empty_cache()


def _hardware(suite: str) -> str:
    import torch

    from fa_numba.dsl.processor import processor
    from fa_numba.runtime.cpu.threads import thread_count

    host = f"{thread_count()} threads of {processor().name}"
    if suite not in suites.ON_GPU:
        return host
    return f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, {host}"
