import re

import pytest
from cuda import pathfinder
from typer.testing import CliRunner

import fa_numba
from fa_numba.cli.commands import app
from fa_numba.runtime import driver
from tests.targets import why_no_gpu


def run(command):
    return CliRunner().invoke(app, [command], catch_exceptions=False)


def test_version():
    result = run("--version")
    assert (result.exit_code, result.output) == (0, f"fa-numba {fa_numba.__version__}\n")


def test_demo_is_accurate_and_saves_memory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run("demo")
    rows = re.findall(r"(\w+ward)\W+(fa-numba|plain)\W+(\S+e-\d+)\W+[\d.]+ ms\W+[\d.]+\W+([\d.]+) MB", result.output)
    errors = {(direction, name): float(error) for direction, name, error, _ in rows}
    memory = {(direction, name): float(megabytes) for direction, name, _, megabytes in rows}
    for direction in ("forward", "backward"):
        assert 0 < errors[direction, "fa-numba"] < (1e-5 if "float32" in result.output else 1e-3)
        assert "cuBLAS" in result.output or 4 * memory[direction, "fa-numba"] < memory[direction, "plain"]
    assert result.exit_code == 0 and (tmp_path / "traffic.png").exists()


def test_doctor_agrees_with_the_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("FA_NUMBA_CACHE_DIR", str(tmp_path))
    result = run("doctor")
    assert re.search(r"ok +compiler .*ptxas 1\d\.\d", result.output)
    assert re.search(f"ok +cache .*{re.escape(str(tmp_path))}", result.output)
    assert result.exit_code == (1 if why_no_gpu() else 0)
    assert ("GPU calls will fail" if why_no_gpu() else "GPU calls are ready") in result.output


def test_doctor_gives_a_remedy_for_each_problem(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FA_NUMBA_CACHE_DIR", str(tmp_path / "file"))
    monkeypatch.setattr(pathfinder, "find_nvidia_binary_utility", lambda name: None)
    result = run("doctor")
    assert re.search(r"problem +compiler ptxas.*\n.*pip install", result.output)
    assert re.search(r"problem +cache .*\n.*Set FA_NUMBA_CACHE_DIR", result.output)
    assert result.exit_code == 1


def test_doctor_notices_a_driver_older_than_the_compiler(monkeypatch):
    pytest.importorskip("cupy")
    monkeypatch.setattr(driver, "gpu_count", lambda: 0)
    monkeypatch.setattr(driver, "cuda_version", lambda: (11, 8))
    assert re.search(r"problem +driver +It runs CUDA 11\.8.*\n.*Update the driver", run("doctor").output)
