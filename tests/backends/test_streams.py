"""Streams, graphs and threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fa_numba
from tests.accuracy import assert_accurate, by_name
from tests.cases import Case, int32

on_gpu = pytest.mark.only_on("gpu")


def both_passes(dout, **arguments):
    """Every result by name, on the device, and the seed."""
    (out, lse), backward = fa_numba.attention_vjp(**arguments, return_lse=True)
    return {"out": out, "lse": lse, **by_name(backward(dout))}, backward.seed


def fetched(target, results):
    return {name: target.get(array) for name, array in results.items()}


class Graph:
    """Both passes, warmed up on the default stream and captured on another."""

    def __init__(self, target, arguments):
        self.target, self.synchronise = target, target.cupy.cuda.Device().synchronize
        both_passes(**arguments)
        self.synchronise()
        self.stream = target.cupy.cuda.Stream(non_blocking=True)
        with self.stream:
            self.stream.begin_capture()
            try:
                self.results, self.seed = both_passes(**arguments)
            finally:
                self.graph = self.stream.end_capture()

    def replay(self):
        self.synchronise()
        self.graph.launch(self.stream)
        self.stream.synchronize()
        return fetched(self.target, self.results)


@on_gpu
def test_graph_replays_on_new_values(target):
    inputs = Case(200, 200, causal=True).inputs()
    arguments = target.arguments(**inputs)
    graph = Graph(target, arguments)
    for seed in (1, 2):
        inputs["v"] = Case(200, 200, seed=seed).inputs()["v"]
        arguments["v"].set(inputs["v"])
        assert_accurate(graph.replay(), **inputs)


@on_gpu
def test_graph_replays_on_new_offsets(target):
    inputs = Case(100, 100, batch=3, causal=True, features="packed").inputs()
    arguments = target.arguments(**inputs)
    graph = Graph(target, arguments)
    for offsets in (int32(0, 1, 2, 300), int32(0, 140, 140, 280)):
        for name in ("cu_seqlens_q", "cu_seqlens_k"):
            inputs[name] = offsets
            arguments[name].set(offsets)
        assert_accurate(graph.replay(), **inputs)


@on_gpu
@pytest.mark.parametrize("given", [True, False], ids=["given", "drawn"])
def test_dropout_in_a_graph_has_a_new_mask_each_time(target, given):
    inputs = Case().inputs() | {"dropout_p": 0.5}
    arguments = target.arguments(**inputs, seed=np.zeros(1, np.uint64) if given else None)
    graph, seeds = Graph(target, arguments), set()
    for turn in (11, 12, 13):
        if given:
            arguments["seed"].set(np.array([turn], np.uint64))
        results, seed = graph.replay(), int(graph.seed.get()[0])
        assert seed == turn or not given
        assert_accurate(results, **inputs, seed=seed)
        seeds.add(seed)
    assert len(seeds) == 3


@on_gpu
@pytest.mark.parametrize("features", ["", "packed"])
def test_warm_call_returns_while_its_stream_is_busy(target, features):
    inputs = Case(batch=2, features=features).inputs()
    arguments = target.arguments(**inputs)
    results, _ = target.on_a_busy_stream(lambda: both_passes(**arguments))
    assert_accurate(fetched(target, results), **inputs)


@on_gpu
def test_first_call_from_a_new_thread(target):
    inputs = Case(77, 91).inputs()  # a shape that no other test has planned
    arguments = target.arguments(**inputs)
    target.cupy.empty(2**24, np.uint8)  # stocks the pool, so that no allocation gives the thread a context first
    with ThreadPoolExecutor(1) as thread:
        results, _ = thread.submit(both_passes, **arguments).result()
    target.cupy.cuda.Device().synchronize()
    assert_accurate(fetched(target, results), **inputs)


@pytest.mark.only_on("cpu", "gpu")
def test_threads_share_a_plan_but_not_their_arrays(target):
    inputs = [Case(90, 150, causal=True, seed=seed).inputs() for seed in range(4)]
    arguments, start = [target.arguments(**one) for one in inputs], threading.Barrier(4, timeout=60)

    def work(own):
        start.wait()
        if target.kind == "cpu":
            return [both_passes(**own)[0] for _ in range(5)]
        with target.cupy.cuda.Stream() as stream:  # which waits for the uploads on the default stream
            turns = [both_passes(**own)[0] for _ in range(5)]
            stream.synchronize()
        return turns

    with ThreadPoolExecutor(4) as threads:
        for own, turns in zip(inputs, list(threads.map(work, arguments)), strict=True):
            for results in turns:
                assert_accurate(fetched(target, results), **own)
