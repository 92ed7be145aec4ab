"""Chooses the kernels of a pass. Every threshold between families of kernels is here.

The thresholds come from timings on an H100. A family chooses its own tiles and splits, in its `configure`.
"""

from __future__ import annotations

import functools
import inspect
import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from fa_numba.backends.chosen_keys import plan as chosen_keys
from fa_numba.backends.cpu import chosen_plan as cpu_chosen
from fa_numba.backends.cpu import plan as cpu
from fa_numba.backends.few_queries import plan as few_queries
from fa_numba.backends.few_queries import shared_plan as shared_pages
from fa_numba.backends.few_queries.configs import MOST_SHARING, PACKED_QUERIES
from fa_numba.backends.helpers import empty
from fa_numba.backends.hopper import plan as hopper
from fa_numba.backends.hopper.configs import reads_copies
from fa_numba.backends.mma import plan as mma
from fa_numba.backends.planning.kernel_params import has_many_heads, mean_lengths
from fa_numba.backends.planning.main_kernel import Kernels, Request
from fa_numba.backends.planning.mma_traits import expects_tensor_cores, is_narrow_float32, why_not_tf32
from fa_numba.backends.portable import chosen_plan as portable_chosen
from fa_numba.backends.portable import plan as portable
from fa_numba.backends.short import plan as short
from fa_numba.hardware.constants import HOPPER
from fa_numba.problem import Backward, Forward, Problem
from fa_numba.runtime.device import Card

BACKENDS = ("hopper", "mma", "portable", "cpu")  # the values of the `backend` option

LEAST_PAIRS = 256  # of a sequence and a key head
_PAIRS_FOR_COSTLY_BLOCKS = 1024
_LEAST_BACKWARD_PAIRS, _QUERIES_A_PAIR = 48, 24
FEW_QUERIES = 32  # with more, the prefill kernels' faster matmuls win
_MANY_KEYS, _MANY_HEADS = 512, 64  # a smaller call would save too little to repay a compile
_BACKWARD_KEYS = {FEW_QUERIES: 256, 64: 2048}  # likewise, by the most queries
_WORK_FOR_PAIRS = 10**8  # scores times features. With less, three further launches cost more than pairs save
_REUSE = 70  # scores for each row and key. With fewer, the copies take longer than TF32's matmuls
_ROWS_FOR_A_COPY, _COPIED_KEYS, _COPIED_BYTES = 128, 16, 2**28  # of a cache
_LEAST_SHARING, _KEYS_TO_SHARE = 4, 1024  # a smaller step would not repay the two launches that find and read the pages


class Family(Protocol):
    """The `plan` module of a folder in `backends`. It has no opinion of the other families.

    One that also has `plan_jvp` and `plan_hvp` is offered the requests that have tangents.
    """

    __name__: str

    def unsupported_reason(self, problem: Problem, card: Any, request: Request) -> str | None:
        """Why its kernels cannot run the pass. This tests no batch size or length, so that few plans are traced."""

    def configure(self, problem: Problem, card: Any, request: Request) -> Kernels:
        """The main kernels, or none if the sizes fit no tile."""

    def plan_forward(self, program: Any, problem: Problem, forward: Forward, kernels: Kernels) -> None: ...

    def plan_backward(self, program: Any, problem: Problem, backward: Backward, kernels: Kernels) -> None: ...


class Rule(NamedTuple):
    name: str
    backend: str  # the value of the `backend` option that keeps this rule
    family: Family
    condition: str = "Every call."  # in words, for the manual
    holds: Callable[[Problem, Card, Request], bool] | None = None
    backward: bool | None = None  # None for both passes
    # A bfloat16 call that it takes on an H100, and one that it leaves: (batch, queries, keys, heads, key heads, d).
    shapes: tuple[tuple[int, ...], ...] = ()
    avoids_pairs: bool = False  # see `Request`
    is_opt_in: bool = False  # whether the `backend` option must name it

    @property
    def kernel(self) -> str:
        """The family's name."""
        return re.sub(r"\.\w*plan$", "", self.family.__name__).rpartition(".")[2]


class Choice(NamedTuple):
    rule: Rule
    kernels: Kernels
    refusals: tuple[tuple[str, str], ...] = ()  # each faster back end, and why it cannot run the pass
    rest: Choice | None = None  # for the packed sequences that are too long for these kernels
    fallback: Choice | None = None  # repeats the pass if `hardware.pairs` lose the digits of its float32 arrays


def _has_short_sequences(problem: Problem, card: Card, request: Request) -> bool:
    pairs = problem.sequences * problem.kv_heads
    if pairs < LEAST_PAIRS or not (kernels := short.configure(problem, card, request)):
        return False
    tile, width, (queries, _) = kernels[0].config.tile, kernels[0].config.width, mean_lengths(problem)
    # A group's heads run in turn, and so few large blocks fit that the last wave would be long.
    if tile * width > 64 * 128 and problem.group > 1 and pairs < _PAIRS_FOR_COSTLY_BLOCKS:
        return False
    if card.capability == HOPPER and tile > 32 and width == 128 and problem.group % 2 == 0:  # two heads fill its tile
        return False
    is_long = queries > tile and (problem.dtype.itemsize == 2 or width > 32)  # `mma` would pad narrow float32 to 64
    if (tile > 64 and tile * width > 80 * 64) or is_long:  # hopper is bound by memory with full tiles
        return False
    is_mostly_empty = tile >= 32 and 8 * queries <= tile and problem.group > 1
    return not (is_mostly_empty and _kernels_of(_FEW_FORWARD, problem, card, request))


def _has_short_sequences_backward(problem: Problem, card: Card, request: Request) -> bool:
    """This pass saves two kernels, so it needs fewer pairs, unless a block would have many queries."""
    pairs, queries = problem.sequences * problem.kv_heads, mean_lengths(problem)[0] * problem.group
    if pairs < LEAST_PAIRS and (pairs < _LEAST_BACKWARD_PAIRS or queries > _QUERIES_A_PAIR * pairs):
        return False
    if not (kernels := short.configure(problem, card, request)):
        return False
    if problem.bias is not None and pairs < _PAIRS_FOR_COSTLY_BLOCKS:  # each block adds up the bias's gradient
        return False
    is_mostly_empty = kernels[0].config.tile >= 64 and problem.n_q <= FEW_QUERIES
    return not (is_mostly_empty and _kernels_of(_FEW_BACKWARD, problem, card, request))


def _has_few_queries(problem: Problem, card: Card, request: Request) -> bool:
    is_packed = problem.cu_seqlens_q is not None
    if problem.cache is not None:
        return is_packed or problem.n_q <= FEW_QUERIES
    count, few = (problem.sequences, PACKED_QUERIES) if is_packed else (1, FEW_QUERIES)
    if problem.n_q > few * count:
        return False
    return problem.n_k >= _MANY_KEYS * count or (not is_packed and has_many_heads(problem, _MANY_HEADS))


def _may_share_pages(problem: Problem, card: Card, request: Request) -> bool:
    has_room = problem.n_k >= _KEYS_TO_SHARE and _LEAST_SHARING <= problem.sequences <= MOST_SHARING
    return has_room and _has_few_queries(problem, card, request)


def _has_too_little_work_for_copies(problem: Problem, card: Card, request: Request) -> bool:
    """Whether `helpers.copy_tokens` would take more time, or more memory, than the faster kernel repays."""
    is_float32 = problem.dtype.name == "float32"
    if not (is_float32 or (card.capability == HOPPER and reads_copies(problem))):
        return False
    queries, keys = mean_lengths(problem)
    rows, features, heads = queries * problem.group, problem.d + problem.d_v, problem.sequences * problem.kv_heads
    if problem.cache:  # with num_splits, the batch must not choose the kernel
        is_large = keys > _COPIED_KEYS * rows and heads * keys * features * problem.dtype.itemsize > _COPIED_BYTES
        if problem.cache.splits or is_large or rows < _ROWS_FOR_A_COPY:
            return True
    least = _REUSE // 2 if request.backward and features > 128 else _REUSE  # TF32's tile is then large
    return is_float32 and (rows * keys < least * (rows + keys) or heads * rows * keys * features < _WORK_FOR_PAIRS)


def _has_too_little_work_without_tf32(problem: Problem, card: Card, request: Request) -> bool:
    """Pairs are otherwise so much faster than `portable` that any call repays them."""
    queries, keys = mean_lengths(problem)
    decodes = why_not_tf32(problem, card) and queries <= FEW_QUERIES and keys > _COPIED_KEYS * queries * problem.group
    return bool(decodes or is_narrow_float32(problem)) and _has_too_little_work_for_copies(problem, card, request)


def _has_few_queries_backward(problem: Problem, card: Card, request: Request) -> bool:
    keys = next((keys for queries, keys in _BACKWARD_KEYS.items() if problem.n_q <= queries), None)
    return keys is not None and (problem.n_k >= keys or has_many_heads(problem, _MANY_HEADS))


_FEW_FORWARD = Rule(
    "few queries",
    "mma",
    few_queries,
    f"Up to {FEW_QUERIES} queries, with a KV cache, {_MANY_KEYS} keys or {_MANY_HEADS} heads. Packed sequences need a "
    f"KV cache, or on average up to {PACKED_QUERIES} queries and at least {_MANY_KEYS} keys.",
    _has_few_queries,
    backward=False,
    shapes=((1, 1, 8192, 32, 8, 128), (2, 16, 16, 24, 3, 256)),
)
_FEW_BACKWARD = Rule(
    "few queries",
    "mma",
    few_queries,
    f"Up to 64 queries in a whole group, with {_BACKWARD_KEYS[64]:,} keys or {_MANY_HEADS} heads. "
    f"With up to {FEW_QUERIES} queries a head, {_BACKWARD_KEYS[FEW_QUERIES]} keys are enough.",
    _has_few_queries_backward,
    backward=True,
    shapes=((292, 2, 133, 7, 7, 96), (292, 20, 133, 28, 7, 96)),
)
# The first rule that holds, and whose family can run the pass, chooses its kernels.
RULES = (
    Rule(
        "many short sequences",
        "mma",
        short,
        f"At least {LEAST_PAIRS} pairs, whose queries fit one tile, or are float32 with a head size up to 32. "
        "Over 64 keys, the head size must be at most 64, and over 80 keys at most 32. "
        f"Grouped heads need {_PAIRS_FOR_COSTLY_BLOCKS:,} pairs if the tile's keys times the head size pass 8,192. "
        "On Hopper, even groups with a head size of 65 to 128 may have only 32 keys. "
        "Grouped queries that fill at most an eighth of the tile go to the rule for few queries, if that takes them.",
        _has_short_sequences,
        backward=False,
        shapes=((4096, 49, 49, 6, 6, 32), (406, 1, 60, 8, 4, 128)),
    ),
    Rule(
        "many short sequences",
        "mma",
        short,
        f"At least {LEAST_PAIRS} pairs, or {_PAIRS_FOR_COSTLY_BLOCKS:,} with a bias. Without a bias it starts at "
        f"{_LEAST_BACKWARD_PAIRS} pairs, if pairs × {_QUERIES_A_PAIR} ≥ queries × heads in a group. "
        f"Up to {FEW_QUERIES} queries on over 32 keys go to the rule for few queries, if that takes them.",
        _has_short_sequences_backward,
        backward=True,
        shapes=((406, 60, 60, 8, 4, 128), (406, 1, 60, 8, 4, 128)),
    ),
    Rule(
        "shared pages",
        "mma",
        shared_pages,
        f"As the next rule, with a page table that has room for {_KEYS_TO_SHARE:,} keys in each of {_LEAST_SHARING} to "
        f'{MOST_SHARING:,} sequences. It needs `backend="mma"`.',
        _may_share_pages,
        backward=False,
        is_opt_in=True,  # a step that shares nothing would lose about 8 µs
    ),
    _FEW_FORWARD,
    _FEW_BACKWARD,
    Rule(
        "too little work for copies",
        "mma",
        mma,
        f"float32 with under {_WORK_FOR_PAIRS:,} scores × (d + d_v), or with rows × keys under "
        f"{_REUSE} × (rows + keys), which the backward pass halves if d + d_v > 128. A cache that `hopper` would copy, "
        f"with `num_splits`, under {_ROWS_FOR_A_COPY} rows, or room for over {_COPIED_KEYS} keys a row and over "
        f"{_COPIED_BYTES >> 20} MiB.",
        _has_too_little_work_for_copies,
        avoids_pairs=True,
    ),
    Rule(
        "too little work, and no TF32",
        "portable",
        portable,
        f"As the rule above, for float32 that TF32 cannot take: with d under 8, or up to {FEW_QUERIES} "
        f"queries and over {_COPIED_KEYS} keys a row.",
        _has_too_little_work_without_tf32,
    ),
    Rule("Hopper", "hopper", hopper),
    Rule("tensor cores", "mma", mma),
    Rule("any GPU", "portable", portable),
)
_TAKE_SOME = short, shared_pages, few_queries  # these may leave some packed sequences to a later rule
_ON_THE_HOST, _EMPTY = Rule("arrays on the host", "cpu", cpu), Rule("no query or no key", "empty", empty)
# With `key_indices`, these take the place of all the others.
_CHOSEN_RULES = Rule("chosen keys", "mma", chosen_keys), Rule("chosen keys on any GPU", "portable", portable_chosen)
_CHOSEN_ON_THE_HOST = Rule("chosen keys on the host", "cpu", cpu_chosen)


def choose(problem: Problem, card: Card | None, backend: str | None, request: Request) -> Choice:
    """The kernels of the first rule that takes the pass. `card` is None for arrays on the host."""
    if problem.chosen:
        _check_chosen_keys(card, backend, request)
    if card is None:
        if backend not in (None, "cpu"):
            raise ValueError(f"backend={backend!r} needs arrays on a GPU, but q is on the host; use cupy.asarray")
        rule = _CHOSEN_ON_THE_HOST if problem.chosen else _ON_THE_HOST
        return Choice(rule, rule.family.configure(problem, card, request))
    if backend == "cpu":
        raise ValueError(f"backend='cpu' needs NumPy arrays, but q is on {card.name}; use cupy.asnumpy")
    n_k = problem.n_k and problem.chosen.slots if problem.chosen else problem.n_k
    if not (problem.q.size and problem.k.size and n_k and problem.sequences):
        return Choice(_EMPTY, empty.configure(problem, card, request))
    choice = _first_choice(problem, card, backend, request)
    if (choice.rest or choice).kernels[0].has_pairs:
        return choice._replace(fallback=_first_choice(problem, card, None, request._replace(avoids_pairs=True)))
    return choice


def _first_choice(problem: Problem, card: Card, backend: str | None, request: Request) -> Choice:
    refusals: list[tuple[str, str]] = []
    for rule in _CHOSEN_RULES if problem.chosen else RULES:
        if backend != rule.backend and (backend or rule.is_opt_in):
            continue
        if kernels := _kernels_of(rule, problem, card, request):
            taken, rest = kernels[-1].division, None
            if rule.family in _TAKE_SOME and (0 < taken.decoded_up_to < problem.n_q or taken.short_up_to):
                others = request._replace(decoded_up_to=taken.decoded_up_to, short_up_to=taken.short_up_to)
                rest = _first_choice(problem, card, backend, others)
            return Choice(rule, kernels, tuple(refusals), rest)
        if rule.holds is None and (refusal := _refusal(rule, problem, card, request)):
            refusals.append((rule.backend, refusal))
    if backend is not None:
        reason = dict(refusals)[backend]
        raise ValueError(f"backend={backend!r} cannot run this call: {reason}. backend=None takes the fastest that can")
    reasons = "; ".join(f"{name}: {reason}" for name, reason in refusals)
    raise ValueError(f"no GPU back end can run this call ({reasons}). The CPU back end can, given NumPy arrays")


def _check_chosen_keys(card: Card | None, backend: str | None, request: Request) -> None:
    if request.has_tangents:
        raise ValueError("key_indices has no forward-mode or second derivatives; for those, pass the keys as a mask")
    if card and request.deterministic:
        raise ValueError(
            "deterministic=True cannot cover key_indices on a GPU, where gradients are added up in no fixed order; "
            "drop it (in PyTorch, torch.use_deterministic_algorithms too), or pass the chosen keys as a mask"
        )
    if card and backend == "hopper":
        raise ValueError("backend='hopper' takes no key_indices; 'mma' does, and uses wgmma for a latent on Hopper")


def _kernels_of(rule: Rule, problem: Problem, card: Card, request: Request) -> Kernels:
    """None unless the rule takes the pass."""
    request = request._replace(avoids_pairs=True) if rule.avoids_pairs else request
    if rule.backward not in (None, request.backward) or _refusal(rule, problem, card, request):
        return ()
    if rule.family in _TAKE_SOME and request.division.has_table:
        return ()
    if rule.holds and not rule.holds(problem, card, request):
        return ()
    return rule.family.configure(problem, card, request)


def _refusal(rule: Rule, problem: Problem, card: Card, request: Request) -> str | None:
    if request.has_tangents and not hasattr(rule.family, "plan_jvp"):
        return "it has no kernels for forward-mode and second derivatives"
    return rule.family.unsupported_reason(problem, card, request)


def warn_if_slow(choice: Choice, problem: Problem, card: Card | None) -> None:
    """Warns once if a call that could have expected tensor cores falls back to the portable back end."""
    if card and choice.rule.backend == "portable" and choice.refusals and expects_tensor_cores(problem, card):
        _warn_once(dict(choice.refusals)["mma"])


@functools.cache
def _warn_once(reason: str) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("fa_numba."):
        frame, level = frame.f_back, level + 1
    slow = "this call runs without tensor cores, many times slower, on the portable back end"
    advice = "backend='portable' silences this"
    warnings.warn(f"{slow}. The mma back end cannot run it: {reason}. {advice}", RuntimeWarning, stacklevel=level)
