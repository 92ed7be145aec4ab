"""The model benchmark, shrunk to fit the CPU."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("cupy")

from analysis import model_benchmark  # noqa: E402


def test_every_part_reports_and_the_loss_curves_agree(monkeypatch):
    for name in ("synchronize", "reset_peak_memory_stats", "memory_allocated", "max_memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    monkeypatch.setattr(model_benchmark, "host_microseconds", lambda run, calls=1: float(len(run())))
    setup = model_benchmark.Setup(heads=4, layers=1, vocabulary=50, tokens=32, steps=4, new_tokens=1, device="cpu")
    figures, failed = model_benchmark.measure(setup, list(model_benchmark.PARTS))
    assert not failed and len(figures) == 14
    assert figures["relative gap in the loss"]["largest"] < torch.finfo(torch.bfloat16).eps
