"""On every architecture, each config that planning can choose builds a kernel that fits. Nothing is compiled."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from fa_numba.backends.few_queries import backward as decode_backward
from fa_numba.backends.few_queries import configs as decode_configs
from fa_numba.backends.few_queries import forward as decode_forward
from fa_numba.backends.mma import backward_dkv, backward_dq, configs, forward, plan
from fa_numba.backends.planning.head_dims import value_slices
from fa_numba.problem import Cache, Problem
from fa_numba.runtime.tensor import Tensor
from tests.cards import CARDS
from tests.decoding.steps import FLOAT8, Step, check
from tests.targets import FLOATS, Interpreted

SIZES = (64, 96, 128, 192, 256, 384, 512, 576)


def problems(card):
    for dtype, d, d_v, softcap, group in itertools.product(FLOATS, SIZES, SIZES, (None, 5.0), (1, 32, 64)):
        shapes = (1, group, 1, d), (1, 1, 900, d), (1, 1, 900, d_v)
        problem = Problem(*(Tensor.compact("x", np.dtype(dtype), shape) for shape in shapes), 1.0, softcap=softcap)
        for each in (problem, *with_caches(problem)):
            if not plan.unsupported_reason(each, card):
                yield each


def with_caches(problem):
    for dtype, is_latent in itertools.product((problem.dtype, FLOAT8), {False, problem.d_v <= problem.d}):
        k, v = (Tensor.compact("x", dtype, tensor.shape) for tensor in (problem.k, problem.v))
        yield replace(problem, k=k, v=v, cache=Cache(None, 0, None, None, None, None, is_latent, None, None))


@pytest.mark.parametrize("name", CARDS)
def test_every_config_fits(name):
    card, chosen = CARDS[name], set()
    for problem in problems(card):
        traits, sliced = configs.traits_of(problem, card), value_slices(problem)[0]
        chosen.add((forward, configs.traits_of(sliced, card), configs.forward_config(sliced, card)))
        for deterministic in () if problem.cache else (False, True):
            for config in configs.backward_configs(problem, card, deterministic=deterministic):
                chosen.add((backward_dkv if config.by_keys else backward_dq, traits, config))
        if problem.dtype != np.float64 and (config := decode_configs.config_for(problem, card)):
            chosen.add((decode_forward, decode_configs.traits_of(problem, card), config))
    assert {module for module, *_ in chosen} == {forward, backward_dkv, backward_dq, decode_forward}
    reserved = 1024 * (card.capability >= (8, 0))
    for module, traits, config in chosen:
        kernel = module.build(traits, config)
        assert kernel.resident_blocks * (kernel.shared_bytes + reserved) <= card.shared_bytes + reserved, (
            traits,
            config,
        )


@pytest.mark.parametrize("name", CARDS)
def test_every_backward_config_for_few_queries_fits(name):
    card = CARDS[name]
    chosen = {decode_configs.backward_config(problem, card) for problem in problems(card)} - {None}
    assert bool(chosen) == (card.capability >= (8, 0))
    for kernel in map(decode_backward.build, chosen):
        assert kernel.resident_blocks * (kernel.shared_bytes + 1024) <= card.shared_bytes + 1024


@pytest.mark.interpreted
def test_decoding_on_a_t4_with_a_reduction_buffer_larger_than_its_tiles():
    with Interpreted(None, CARDS["sm_75"]).opened() as target:
        check(target, **Step(levels=(70,), appended=0, heads=32, kv_heads=1, d=64, d_v=256).inputs())
        assert "decode" in [launch.name for launch in target.device.launches]
