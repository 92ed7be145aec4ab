"""`score_mod` and `mask_mod` on a block, with the positions of the whole sequence."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch

from fa_numba.backends.planning.tile_states import mask_mod_states
from fa_numba.frontend.mods import FUNCTIONS, NumberBits, argument_name
from fa_numba.integrations.torch.exchange import as_array
from fa_numba.integrations.torch.passes import Settings, Tensors
from fa_numba.tracing.graph import INT32, Graph, evaluate
from fa_numba.tracing.terms import Term, graph_of, term_of

_ORIGIN = {name: f"first {name}" for name in "bpj"}  # no parameter of a user's function can have such a name
_TILES = 8  # along each side of a block, over which a mask is bounded


def with_origin(settings: Settings, origin: tuple[int, int, int]) -> Settings:
    """Adds `origin` to the functions' b, p and j. It is a run-time value, so one kernel serves every block."""
    graphs = {option: _shifted(settings[option]) for option in FUNCTIONS if option in settings}
    read = {name for graph in graphs.values() for name in graph.arguments}
    numbers = zip(_ORIGIN.values(), origin, strict=True)
    return settings | graphs | {argument_name(name): NumberBits(n % 2**64) for name, n in numbers if name in read}


@lru_cache(maxsize=256)
def _shifted(graph: Graph) -> Graph:
    inputs = {name: Term("input", INT32, (), name) + Term("number", INT32, (), _ORIGIN[name]) for name in _ORIGIN}
    return graph_of(evaluate(graph, term_of, inputs))


def visibility_test(tensors: Tensors, mask_mod: Graph | None) -> Callable[[int, range, range], bool]:
    """Returns `Visibility.may_see`, for tensors in the layout "bshd". The mask's arguments are copied to the host."""
    if mask_mod is None:
        return lambda document, p, j: True
    (batch, _, heads, _), real = tensors["q"].shape, np.float64 if tensors["q"].dtype == torch.float64 else np.float32
    mod_args = {name: as_array(name, tensors[argument_name(name)].cpu()) for name in mask_mod.arguments}

    def may_see(document: int, p: range, j: range) -> bool:
        inputs = document + np.arange(batch), np.arange(heads), np.arange(p.start, p.stop), np.arange(j.start, j.stop)
        tile = -(-len(p) // _TILES), -(-len(j) // _TILES)
        return bool(batch and heads and mask_mod_states(mask_mod, mod_args, real, inputs, tile).any())

    return may_see
