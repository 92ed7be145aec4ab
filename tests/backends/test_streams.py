"""Streams, graphs and threads."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fa_numba
from tests.accuracy import assert_accurate, by_name
from tests.cases import Case, forward_only, int32
from tests.decoding.steps import Step, check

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


def captured(cupy, stream, call):
    with stream:
        call()
        stream.begin_capture()
        try:
            result = call()
        finally:
            graph = stream.end_capture()
    return result, graph


@on_gpu
@pytest.mark.any_backend
def test_a_graph_keeps_its_workspace_and_results_until_it_is_destroyed(target):
    cupy, inputs = target.cupy, Step(levels=(500, 300), spare=11).inputs()
    good, arguments = check(target, **inputs), target.arguments(**inputs)
    gc.collect()
    pool, stream = cupy.get_default_memory_pool(), cupy.cuda.Stream()
    before = pool.used_bytes()
    with cupy.cuda.using_allocator(pool.malloc), stream:
        (out, _), graph = captured(cupy, stream, lambda: [fa_numba.attention_with_kvcache(**arguments) for _ in "ab"])
        del _
        later = [cupy.zeros(size, "float32") for size in (64, 256, 1024, 4096, 16384) for _ in range(4)]
        graph.launch(stream)
        assert not any(array.get().any() for array in later)
        np.testing.assert_array_equal(out.get(), good["out"])
    del out, graph, later
    for _ in range(100):  # the driver lets go on a thread of its own
        gc.collect()
        if pool.used_bytes() <= before:
            break
        time.sleep(0.05)
    assert pool.used_bytes() <= before


@on_gpu
@pytest.mark.any_backend
def test_the_calls_of_a_graph_share_a_workspace(target):
    cupy, inputs = target.cupy, Case(1000, 1000).inputs()
    arguments, pool = target.arguments(**inputs), cupy.get_default_memory_pool()
    out, lse = fa_numba.attention(**forward_only(arguments), return_lse=True)
    workspace = fa_numba.explain(**forward_only(arguments)).backward.workspace_bytes
    before = pool.used_bytes()
    with cupy.cuda.using_allocator(pool.malloc):
        layers = lambda: [fa_numba.attention_backward(**arguments, out=out, lse=lse) for _ in range(8)]  # noqa: E731
        gradients, graph = captured(cupy, stream := cupy.cuda.Stream(), layers)
    assert pool.used_bytes() - before < 8 * 3 * inputs["q"].nbytes + 2 * workspace
    graph.launch(stream)
    for layer in gradients:
        assert_accurate(fetched(target, {"out": out, "lse": lse} | by_name(layer)), **inputs)


@on_gpu
@pytest.mark.any_backend
def test_a_graph_replays_under_an_asynchronous_allocator(target):
    cupy, inputs = target.cupy, Step(levels=(500, 300), spare=11).inputs()
    good, arguments, stream = check(target, **inputs), target.arguments(**inputs), cupy.cuda.Stream()
    out = cupy.empty_like(arguments["q"])
    with cupy.cuda.using_allocator(cupy.cuda.malloc_async):
        _, graph = captured(cupy, stream, lambda: fa_numba.attention_with_kvcache(**arguments, out=out))
    for _ in range(2):
        out.fill(0)
        graph.launch(stream)
        np.testing.assert_array_equal(out.get(), good["out"])


@on_gpu
@pytest.mark.any_backend
def test_a_graph_refuses_lengths_on_the_host(target):
    arguments = target.arguments(**forward_only(Case(batch=2).inputs()), seqlens_k=[5, 9])
    with pytest.raises(ValueError, match="seqlens_k is on the host, which a CUDA graph cannot capture"):
        captured(target.cupy, target.cupy.cuda.Stream(), lambda: fa_numba.attention(**arguments))


@on_gpu
@pytest.mark.any_backend
def test_a_replay_with_a_wrong_length_gives_nan(target):
    inputs = Step().inputs()
    arguments, stream = target.arguments(**inputs), target.cupy.cuda.Stream()
    out, graph = captured(target.cupy, stream, lambda: fa_numba.attention_with_kvcache(**arguments))
    arguments["cache_seqlens"].set(int32(70, 9999, 33))
    graph.launch(stream)
    assert np.isnan(out.get()).all((1, 2, 3)).tolist() == [False, True, False]
    assert "cache_seqlens for sequence 1," in target.reported()


@pytest.mark.any_backend
@pytest.mark.parametrize("kind", ["on the device", "lists"])
def test_indices_that_are_refilled_before_the_backward_pass(target, kind):
    inputs = Case(50, 50, 3, causal=True, features="packed").inputs()
    arguments, names = target.arguments(**inputs), ("cu_seqlens_q", "cu_seqlens_k")
    arguments |= {
        name: (inputs[name].tolist() if kind == "lists" else target.put(inputs[name].copy())) for name in names
    }
    dout = arguments.pop("dout")
    (out, lse), backward = fa_numba.attention_vjp(**arguments, return_lse=True)
    for name in names:
        overwrite(arguments[name], int32(0, 1, 2, 3))
    assert_accurate(fetched(target, {"out": out, "lse": lse} | by_name(backward(dout))), **inputs)


@pytest.mark.any_backend
@pytest.mark.only_on("cpu", "gpu")
def test_masks_that_are_refilled_before_the_backward_pass(target):
    def masks():
        blocks = fa_numba.BlockMask(np.tri(5, dtype=bool), 32)
        return {"mask": np.arange(130) > 9, "block_mask": blocks, "mod_args": {"ids": np.arange(130) % 3}}

    inputs = Case().inputs() | masks() | {"mask_mod": lambda b, h, p, j, ids: ids[p] == ids[j]}
    arguments = target.arguments(**inputs | masks())
    dout = arguments.pop("dout")
    (out, lse), backward = fa_numba.attention_vjp(**arguments, return_lse=True)
    for array in (arguments["mask"], arguments["block_mask"].blocks, arguments["mod_args"]["ids"]):
        overwrite(array, np.ones(array.shape, array.dtype))
    assert_accurate(fetched(target, {"out": out, "lse": lse} | by_name(backward(dout))), **inputs)


def test_a_window_that_is_changed_before_the_backward_pass():
    inputs = Case(dtype="float32").inputs() | {"window": [3, 0]}
    (out, lse), backward = fa_numba.attention_vjp(**forward_only(inputs), return_lse=True)
    inputs["window"][0] = 9
    assert_accurate({"out": out, "lse": lse} | by_name(backward(inputs["dout"])), **inputs | {"window": (3, 0)})


def overwrite(array, values):
    if hasattr(array, "set"):
        array.set(values)
    else:
        getattr(array, "host", array)[:] = values
