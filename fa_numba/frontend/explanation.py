"""What `explain` returns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from fa_numba.frontend.binding import Call, arguments_of
from fa_numba.frontend.checks import problem_of
from fa_numba.frontend.dispatch import Choice, choose
from fa_numba.frontend.index_checks import check_indices, limits_of
from fa_numba.frontend.results import backward_of, forward_of, with_saved_results
from fa_numba.frontend.tile_counts import TileCounts, tile_counts
from fa_numba.frontend.visible_scores import visible_scores
from fa_numba.runtime.program import Program


@dataclass(frozen=True)
class Pass:
    """The forward or the backward pass. Bytes are of global memory, and None where the back end predicts none."""

    query_tile: int
    key_tile: int
    flops: int  # of the matrix products, over visible scores; only the window, lengths and block mask count
    bytes_read: int | None
    bytes_written: int | None
    workspace_bytes: int | None
    copies: tuple[str, ...]  # each array that is copied, and why
    tiles: TileCounts | None = None  # None for the kernels of a few queries, and for masks that have only a shape
    short: bool = False  # whether mma's kernel for many short sequences takes the pass
    few_queries: bool = False  # whether its kernel for a few queries does


@dataclass(frozen=True)
class Explanation:
    backend: str
    device: str
    refusals: tuple[tuple[str, str], ...]  # each faster back end, and why it does not take the call
    forward: Pass
    backward: Pass
    decodes: bool = False  # whether the decoding kernel takes the forward pass

    def __str__(self) -> str:
        heading, rows, copies = self._parts()
        return "\n".join([*heading, *("{:21}{:>14}{:>14}".format(*row) for row in rows), *copies])

    def _repr_html_(self) -> str:
        from simulator.display import Report  # only a notebook needs it

        (title, *reasons), rows, copies = self._parts()
        return Report(title, rows, [*reasons, *copies]).html()

    def _parts(self) -> tuple[list[str], list[tuple[str, str, str]], list[str]]:
        """The lines above the table, its rows, and the lines below it."""
        cells: dict[str, Callable[[Pass], str]] = {
            "tile (queries x keys)": lambda one: f"{one.query_tile} x {one.key_tile}",
            "work": lambda one: _amount(one.flops, "FLOP"),
            "read": lambda one: _amount(one.bytes_read, "B"),
            "written": lambda one: _amount(one.bytes_written, "B"),
            "workspace": lambda one: _amount(one.workspace_bytes, "B"),
            **{f"{state} tiles": partial(_tiles, state) for state in TileCounts._fields},
        }
        lines = [f"{self.backend} on {self.device}", *(f"not {name}: {reason}" for name, reason in self.refusals)]
        lines += ["few queries: the forward pass runs on mma's decoding kernel"] * self.decodes
        lines += ["few queries: the backward pass runs on mma's kernel for them"] * self.backward.few_queries
        rows = [(label, cell(self.forward), cell(self.backward)) for label, cell in cells.items()]
        passes = {"forward": self.forward, "backward": self.backward}
        short = "many short sequences: the {} pass runs on mma's short kernel"
        lines += [short.format(name) for name, one in passes.items() if one.short]
        copies = [f"{name} copies {copy}" for name, one in passes.items() for copy in one.copies]
        return lines, [("", "forward", "backward"), *rows], copies or ["no copies"]


def explanation_of(call: Call) -> Explanation:
    """Plans both passes. The backward pass is planned for a compact `dout`."""
    arguments, card = arguments_of(call.kind, call.numbers, call.device), call.device.card
    problem, layout = problem_of(arguments)
    first, second = (choose(problem, card, arguments.get("backend"), backward=back) for back in (False, True))
    if limits := limits_of(problem, arguments):
        check_indices(call, limits, synchronise=True)
    forward, _ = forward_of(arguments, problem, layout)
    backward, _ = backward_of(with_saved_results(arguments, problem, layout), problem, layout)
    scores = visible_scores(problem, call)
    uploads = [f"{name}: uploaded from the host" for name in call.on_host if card]

    def described(choice: Choice, plan: Callable[..., None], results: Any, flops_a_score: int) -> Pass:
        report = choice.backend.describe(
            problem, card, backward=results is backward, deterministic=backward.deterministic
        )
        workspace, copies = None, uploads
        if card:
            plan(program := Program(card), problem, results)
            workspace, copies = program.workspace_bytes, uploads + program.copies
        traffic = report.bytes_read, report.bytes_written
        tile = report.query_tile, report.key_tile
        short, few_queries = choice.name == "short", choice.name == "decode"
        tiles = None if few_queries else tile_counts(problem, call, tile)
        return Pass(*tile, scores * flops_a_score, *traffic, workspace, tuple(copies), tiles, short, few_queries)

    d, d_v = problem.d, problem.d_v
    return Explanation(
        "mma" if second.name in ("short", "decode") else second.name,
        card.name if card else "the host",
        tuple(dict.fromkeys(first.refusals + second.refusals)),
        described(first, first.plan_forward, forward, 2 * (d + d_v)),  # S and O
        described(second, second.plan_backward, backward, 2 * (3 * d + 2 * d_v)),  # S, dQ, dK; dP, dV
        first.name == "decode",
    )


def _tiles(state: str, one: Pass) -> str:
    return "-" if one.tiles is None else f"{getattr(one.tiles, state):,}"


def _amount(count: int | None, unit: str) -> str:
    if count is None:
        return "-"
    power = min((len(str(count)) - 1) // 3, 5)
    return f"{count / 1000**power:.4g} {' kMGTP'[power].strip()}{unit}"
