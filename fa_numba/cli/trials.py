"""The calls with which `fa-numba doctor` tries each family of kernels against the reference."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

import fa_numba
from fa_numba import reference
from fa_numba.frontend import planners
from fa_numba.frontend.binding import arguments_of, bind
from fa_numba.frontend.checks import problem_of
from fa_numba.frontend.results import with_saved_results
from fa_numba.runtime.compile_pool import CompilePool
from fa_numba.runtime.device import Device
from fa_numba.runtime.executable import kernels_of
from fa_numba.runtime.program import Launch, Program

# Of a result's largest error over its largest value. Those of 16 bits are four times the spacing of the dtype.
TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-5, "float64": 1e-12}
_PAGE = 16


class Trial(NamedTuple):
    """A causal call. With "pages" it is a step on a paged KV cache, and otherwise both passes."""

    backend: str
    dtype: str
    d: int
    sizes: tuple[int, ...] = (8, 300, 300, 8, 2)  # batch, queries, keys, heads and key heads
    option: str = ""  # "deterministic", "chosen keys", "chosen blocks", "pages" or "shared pages"

    def __str__(self) -> str:
        batch, queries, keys, heads, kv_heads = self.sizes
        return f"{self.dtype} {batch}x{queries}x{keys}, {heads}/{kv_heads} heads of {self.d} {self.option}".strip()


class Outcome(NamedTuple):
    trial: Trial
    kernels: str
    finding: str
    has_passed: bool


_SMALL = 2, 300, 300, 4, 2
TRIALS = (
    Trial("hopper", "bfloat16", 512, _SMALL),
    Trial("hopper", "float16", 256, _SMALL),
    Trial("hopper", "bfloat16", 128),
    Trial("hopper", "float16", 64, option="deterministic"),
    Trial("hopper", "float32", 64),
    Trial("mma", "bfloat16", 128),
    Trial("mma", "float16", 128, _SMALL, "deterministic"),
    Trial("mma", "float16", 64),
    Trial("mma", "float32", 64),
    Trial("mma", "float32", 64, (2, 100, 100, 4, 2)),
    Trial("mma", "float64", 64, _SMALL),
    Trial("mma", "float16", 32, (512, 49, 49, 2, 2)),
    Trial("mma", "float16", 128, (2, 2, 4000, 8, 2)),
    Trial("mma", "float16", 128, (3, 1, 4000, 8, 2), "pages"),
    Trial("mma", "float16", 64, (8, 1, 2048, 8, 2), "shared pages"),
    Trial("mma", "float16", 64, _SMALL, "chosen keys"),
    Trial("mma", "float16", 64, _SMALL, "chosen blocks"),
    Trial("portable", "float32", 64, _SMALL),
)


def run_trials(device: Device, trials: Sequence[Trial] = TRIALS) -> Iterator[Outcome]:
    """Runs those that the card can take, once all cores have compiled their kernels."""
    taken = {}
    for trial in trials:
        with suppress(ValueError):  # the back end refuses this card or this dtype
            taken[trial] = kernels_for(trial, device)
    # A trial meets its compiler's error again, and reports it. The doctor checks the cache's folder by itself.
    with suppress(Exception), warnings.catch_warnings(action="ignore"), CompilePool() as pool:
        for kernels in taken.values():
            pool.add(kernels, device.card.capability)
    for trial in taken:
        yield _outcome(trial, device)


def kernels_for(trial: Trial, device: Device) -> list[Launch]:
    arrays, options = _inputs(trial)
    call = bind({name: device.upload(array) for name, array in arrays.items()}, options)
    arguments, program = arguments_of(call.kind, call.numbers, device), Program(device.card)
    if "pages" in trial.option:
        planners.kvcache(program, device.card, arguments)
    else:
        planners.forward(program, device.card, arguments)
        planners.backward(program, device.card, with_saved_results(arguments, *problem_of(arguments)))
    return kernels_of(program)


def _inputs(trial: Trial) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    importlib.import_module("ml_dtypes")  # from which NumPy learns the name "bfloat16"
    rng, (batch, queries, keys, heads, kv_heads) = np.random.default_rng(0), trial.sizes

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal((*shape, trial.d), np.float32).astype(trial.dtype)

    arrays, options = {"q": normal(batch, queries, heads)}, {"backend": trial.backend, "causal": True}
    if "chosen" in trial.option:
        options["key_block"] = block = 64 if "blocks" in trial.option else 1
        every_block = np.tile(np.arange(keys // block, dtype=np.int32), (batch, kv_heads, queries, 1))
        arrays["key_indices"] = rng.permuted(every_block, axis=-1)[..., : keys // block // 2].copy()
    if "pages" not in trial.option:
        arrays |= {name: normal(batch, keys, kv_heads) for name in "kv"} | {"dout": normal(batch, queries, heads)}
        return arrays, options | {"deterministic": trial.option == "deterministic"}
    pages = batch * (keys // _PAGE)
    arrays |= {name: normal(pages, _PAGE, kv_heads) for name in ("k_cache", "v_cache")}
    arrays |= {name: normal(batch, queries, kv_heads) for name in "kv"}
    arrays["page_table"] = rng.permutation(pages).reshape(batch, -1).astype(np.int32)
    shared = keys // _PAGE // 2 if trial.option == "shared pages" else 0
    arrays["page_table"][:, :shared] = arrays["page_table"][0, :shared]
    arrays["cache_seqlens"] = rng.integers(shared * _PAGE, keys - queries, size=batch, dtype=np.int32)
    return arrays, options


def _outcome(trial: Trial, device: Device) -> Outcome:
    (host, options), kernels = _inputs(trial), trial.backend
    try:
        arrays = {name: device.upload(array) for name, array in host.items()}
        if "pages" in trial.option:
            results = {"out": fa_numba.attention_with_kvcache(**arrays, **options)}
            exact = [reference.attention_with_kvcache(**host, **options)]
        else:
            dout, host_dout = arrays.pop("dout"), host.pop("dout")
            plan = fa_numba.explain(**arrays, **options)
            kernels = f"{plan.forward.kernel} + {plan.backward.kernel}"
            out, backward = fa_numba.attention_vjp(**arrays, **options)
            results = dict(zip(("out", "dq", "dk", "dv"), (out, *backward(dout)), strict=True))
            exact = [
                reference.attention(**host, **options),
                *reference.attention_backward(host_dout, **host, **options),
            ]
        errors = {
            name: np.abs(device.download(result).astype(np.float64) - wanted).max() / np.abs(wanted).max()
            for (name, result), wanted in zip(results.items(), exact, strict=True)
        }
    except Exception as error:  # whatever a card does is a finding
        return Outcome(trial, kernels, f"{type(error).__name__}: {error}", False)
    finding = " ".join(f"{name} {error:.0e}" for name, error in errors.items())
    return Outcome(trial, kernels, finding, all(error <= TOLERANCES[trial.dtype] for error in errors.values()))
