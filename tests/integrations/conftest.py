"""Fixtures of the integrations' tests."""

import importlib

import pytest


@pytest.fixture
def quick_inductor():
    """Spares it a minute of probing the CPU's vector instructions with a C++ compiler. Our graphs use none."""
    with importlib.import_module("torch._inductor.config").patch({"cpp.vec_isa_ok": False}):
        yield
