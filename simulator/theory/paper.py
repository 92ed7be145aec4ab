"""Reconstructs Figure 2 of FlashAttention (arXiv 2205.14135) by executing the paper's algorithms.

The paper gives no dtype, block size or counting method for it, so this is no validation: see ASSUMPTIONS.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from simulator.display import Report
from simulator.gpu.cards import Gpu
from simulator.model.machine import Machine
from simulator.running.runs import Run, simulate

_N, _D, _ALL_HEADS, _WORD_BYTES = 1024, 64, 64 * 16, 2  # GPT-2 medium: a batch of 64, with 16 heads
_SRAM = 192 * 1024 // _WORD_BYTES
_AMPLE_SRAM = 2**22  # so that each matrix product reads its operands once, as the paper counts them
_SPARSE_N, _SPARSE_BLOCKS = 4096, (64, 256)
_A100 = Gpu.named("A100")

ASSUMPTIONS = """Assumptions
- GPT-2 medium: N = 1,024, d = 64, 16 heads, batch 64. Words have 2 bytes, and a GB is 10^9 bytes.
- Standard attention is Algorithms 0 and 3, and each matrix product reads its operands once.
- Its mask and dropout are unfused: one pass for the mask, and one each way for dropout, whose mask has 1 byte a score.
  These passes were chosen knowing the paper's figure. They are plausible, and not confirmed.
- FlashAttention is Algorithms 1 and 4 with the paper's blocks for 192 KiB of SRAM, 64 x 384. Zeroing O and the
  gradients counts. Other assumptions give other figures near the paper's, so a match identifies none of them.
- The least time is that of the traffic at an A100's 1,555 GB/s, or of the FLOPs at its 312 TFLOP/s if that is longer.
- The right panel keeps the left's batch and heads, with blocks of 64 x 256."""


class Cost(NamedTuple):
    gflops: float
    gigabytes: float
    milliseconds: float


PUBLISHED = {"standard": Cost(66.6, 40.3, 41.7), "FlashAttention": Cost(75.2, 4.4, 7.3)}


@dataclass(frozen=True)
class Figure2:
    """Our counts. The times are the least that an A100 could take."""

    left: dict[str, Cost]  # forward and backward, with PUBLISHED's keys
    as_printed: Cost  # standard attention without a mask or dropout
    by_key_rows: dict[int, Cost]
    by_density: dict[float, Cost]

    def left_rows(self) -> list[list[str]]:
        rows = [["", *(f"{name}, {whose}" for name in PUBLISHED for whose in ("paper", "ours"))]]
        for place, label in enumerate(("GFLOPs", "HBM R/W (GB)", "runtime (ms)")):
            costs = [(PUBLISHED[name][place], self.left[name][place]) for name in PUBLISHED]
            rows.append(
                [label, *(cell for paper, ours in costs for cell in (f"{paper}", ">= " * (place == 2) + f"{ours:.1f}"))]
            )
        return rows

    def __str__(self) -> str:
        def panel(title: str, axis: str, costs: dict[Any, Cost], paper: str) -> str:
            rows = [[f"{x:g}", f"{cost.gigabytes:.2f}", f"{cost.milliseconds:.2f}"] for x, cost in costs.items()]
            return Report(title, [[axis, "HBM R/W (GB)", "least time (ms)"], *rows], [f"The paper: {paper}"]).text()

        left = Report("Left: forward and backward", self.left_rows(), names_first=True).text()
        middle = "accesses fall as blocks grow, on an axis marked up to 6 GB. Runtime stops falling beyond 256."
        panels = [
            left,
            panel("Middle: forward, against the block size", "key rows", self.by_key_rows, middle),
            panel(
                "Right: block-sparse, N = 4,096",
                "live blocks",
                self.by_density,
                "runtime is proportional to this share.",
            ),
        ]
        return "\n\n".join([*panels, ASSUMPTIONS, self._failures()])

    def _failures(self) -> str:
        standard, flash = (self.left[name].gflops / PUBLISHED[name].gflops for name in PUBLISHED)
        return f"""What does not reproduce
- The GFLOPs: the matrix products alone are {standard:.1f} and {flash:.1f} times the paper's figures.
- Standard attention's traffic, from the algorithms as printed: they move {self.as_printed.gigabytes:.1f} GB.
- The runtimes: ours are lower bounds, and in the middle panel ours still falls from 256 to 512.
- Proportion in the right panel: ours is a line above the origin, since the inputs and results move at any sparsity."""


def reconstruct() -> Figure2:
    def runs(*schedules: Any, n: int = _N, sram: int = _AMPLE_SRAM, **options: Any) -> list[Run]:
        return [simulate(schedule, n=n, d=_D, sram=sram, **options) for schedule in schedules]

    standard, flash = runs("standard", "standard-backward"), ("flash1", "flash1-backward")
    return Figure2(
        left={
            "standard": _cost(standard + runs(_mask_and_dropout)),
            "FlashAttention": _cost(runs(*flash, sram=_SRAM, blocks="paper")),
        },
        as_printed=_cost(standard),
        by_key_rows={rows: _cost(runs("flash1", blocks=(_D, rows))) for rows in (64, 128, 256, 512)},
        by_density={
            density: _cost(runs(*flash, n=_SPARSE_N, blocks=_SPARSE_BLOCKS, density=density))
            for density in (0.125, 0.25, 0.5, 0.75, 1.0)
        },
    )


def _mask_and_dropout(machine: Machine) -> None:
    """The transfers of three elementwise kernels: the mask, dropout, and dropout's backward pass."""
    S, P, dP, kept = (machine.allocate(name, machine.n, machine.n_k) for name in ("scores", "probs", "dprobs", "kept"))
    for loaded, stored in (([S], [S]), ([P], [P, kept]), ([dP, kept], [dP])):
        for i in machine.query_blocks(rows=1):
            row, *_ = [machine.load(tensor, i) for tensor in loaded]
            for tensor in stored:
                machine.store(row, tensor, i)


def _cost(runs: list[Run]) -> Cost:
    flops = _ALL_HEADS * sum(run.matmul_flops for run in runs)
    moved = _ALL_HEADS * sum(
        sum(run.in_bytes(_WORD_BYTES, **dict.fromkeys({"kept"} & run.by_tensor.keys(), 1))) for run in runs
    )
    return Cost(flops / 1e9, moved / 1e9, 1e3 * max(moved / _A100.dram_bytes_per_second, flops / _A100.tensor_flops))
