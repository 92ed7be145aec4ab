"""How a process that uses `fa_numba.integrations.jax` ends, and programs that pass from one process to another."""

import os
import pickle
import subprocess
import sys

import pytest

from tests.cases import Case
from tests.integrations.jax_calls import cpu_only, dtype_on, everywhere, jax, split

# isort: split
from jax.experimental.serialize_executable import serialize


@pytest.fixture
def python(pytestconfig, place):
    def run(script, *arguments, devices=1, status=0, **variables):
        variables |= {"JAX_PLATFORMS": place, "JAX_NUM_CPU_DEVICES": str(devices)}
        command = [sys.executable, "-c", f"if True:{script}", *arguments]
        done = subprocess.run(
            command, cwd=pytestconfig.rootpath, env=os.environ | variables, capture_output=True, text=True, timeout=200
        )
        assert done.returncode == status, done.stderr
        return done.stdout.split()

    return run


SLOW_CALLS = """
    import os, sys, jax, numpy
    from fa_numba.integrations.jax import attention

    mesh = jax.make_mesh((jax.device_count(),), ("x",), (jax.sharding.AxisType.Auto,))
    q = jax.device_put(numpy.ones((2, 64, 2, 64), sys.argv[1]), jax.NamedSharding(mesh, jax.P("x")))
    ones = jax.device_put(numpy.ones((1000, 1000), "float32"), jax.NamedSharding(mesh, jax.P()))
    after_matmuls = jax.jit(lambda q, x: attention(q + (x @ x @ x @ x < 0).any(), q, q).mean()).lower(q, ones).compile()
    after_matmuls(q, ones).block_until_ready()
"""


@pytest.mark.parametrize(
    ("place", "devices"), [("cpu", 1), ("cpu", 2), pytest.param("cuda", 1, marks=pytest.mark.gpu)], indirect=["place"]
)
def test_a_script_may_end_with_calls_running_and_queued(python, place, devices):
    """Their results are dropped, so no array shows them."""
    ending = """
    repeat = jax.jit(lambda q: jax.lax.fori_loop(0, 3000, lambda _, q: q * attention(q, q, q).mean(), q))
    repeat(q).block_until_ready()
    repeat(q), after_matmuls(q, ones)
    print("end")
    """
    assert python(SLOW_CALLS + ending, dtype_on(place), devices=devices) == ["end"]


@everywhere
def test_exit_functions_and_finalisers_get_their_results(python, place):
    beginning = """
    import atexit
    atexit.register(lambda: print("atexit", after_matmuls(q, ones), flush=True))  # it runs after those of the imports
    """
    ending = """
    class Log:
        def __del__(self, write=os.write, view=memoryview):  # JAX's Python modules may be cleared by now
            write(1, b"finaliser " + view(self.value).hex().encode())

    log = Log()
    log.value = after_matmuls(q, ones)
    raise RuntimeError
    """
    expected = ["atexit", "1.0", "finaliser", "0000803f"]  # the bytes of 1.0
    if place == "cuda":  # JAX itself cannot read a GPU's array once Python clears its modules
        ending, expected = "after_matmuls(q, ones); raise RuntimeError", expected[:2]
    assert python(beginning + SLOW_CALLS + ending, dtype_on(place), status=1) == expected


@everywhere
def test_compiled_program_runs_in_another_process(python, place, tmp_path):
    """There, no lowering has loaded the kernels. A GPU must do so before XLA executes the program."""
    arrays, results = split(Case(20, 30, dtype=dtype_on(place), features="t5 documents").inputs())
    program = jax.jit(results).lower(arrays).compile()
    (tmp_path / "program").write_bytes(pickle.dumps((serialize(program), arrays, jax.device_get(program(arrays)))))
    script = """
        import pickle, sys, traceback, jax, numpy, fa_numba.integrations.jax
        from fa_numba.runtime.executable import Executable
        from jax.experimental.serialize_executable import deserialize_and_load

        def load(self, load=Executable.load):
            print("early" if "load_on_gpu" in [each.name for each in traceback.extract_stack()] else "late")
            return load(self)

        Executable.load = load
        serialized, arrays, expected = pickle.load(open(sys.argv[1], "rb"))
        results = deserialize_and_load(*serialized)(arrays)
        for name in expected if jax.default_backend() == "cpu" else ("out", "lse"):  # a GPU sums gradients in any order
            numpy.testing.assert_array_equal(results[name], expected[name])
    """
    assert python(script, tmp_path / "program") == ["early"] * 2 * (place == "cuda")


SHARDED = """
    import pathlib, sys, jax, numpy
    from fa_numba.integrations.jax import attention

    mesh = jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType.Auto,) * 2)
    whole = numpy.random.default_rng(0).standard_normal((2, 20, 4, 64), "float32")
    q = jax.device_put(whole, jax.NamedSharding(mesh, jax.P("x", None, "y")))
    attend, path = jax.jit(lambda q: attention(q, q, q, causal=True)), pathlib.Path(sys.argv[1])
    if not path.exists():
        checks = [jax.export.DisabledSafetyCheck.custom_call("fa_numba_sharded_attention")]
        sharding = jax.NamedSharding(mesh.abstract_mesh, q.sharding.spec)
        abstract = jax.ShapeDtypeStruct(q.shape, q.dtype, sharding=sharding)
        path.write_bytes(jax.export.export(attend, disabled_checks=checks)(abstract).serialize())
    exported = jax.export.deserialize(bytearray(path.read_bytes())).call(q)

    jax.monitoring.register_event_listener(lambda event, **_: print(event.rpartition("/")[2]))
    out = attend(q)
    jax.monitoring.clear_event_listeners()
    expected = jax.nn.dot_product_attention(whole, whole, whole, is_causal=True)
    for each in out, exported:
        assert each.sharding.is_equivalent_to(q.sharding, 4)
        numpy.testing.assert_allclose(each, expected, atol=1e-5)
"""


@cpu_only
def test_a_sharded_program_is_cached_on_disk_and_can_be_exported(python, tmp_path):
    pytest.importorskip("flatbuffers", reason="jax.export serialises with flatbuffers")
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    first, second = (python(SHARDED, tmp_path / "exported", devices=4, **cache) for _ in range(2))
    assert "cache_misses" in first and "cache_hits" in second and "cache_misses" not in second
