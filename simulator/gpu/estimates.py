"""What a batch of attention costs on a GPU: bytes at each level of memory, FLOPs and time."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from simulator.display import Displayed, Report, with_prefix
from simulator.errors import TooLarge
from simulator.gpu.cards import Gpu
from simulator.gpu.kernels import Heads, Operands
from simulator.gpu.l2 import DramBytes
from simulator.gpu.off_grid import Split, decoding, fp8_is_not_modelled, our_operands, split_into_pairs, split_of
from simulator.gpu.tiling import Launch, launches
from simulator.gpu.timing import streaming_time
from simulator.model.problem import Problem, Window, check_mask, check_sizes, check_window, flag, pair, whole_number
from simulator.running.runs import DEFAULT_SPLITS
from simulator.schedules.catalogue import ScheduleLike, find_schedule, is_built_in

MAX_LENGTH = 2**22
_MOST_BLOCKS = 2**18
_WORD_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
_FP8 = "float8_e4m3fn"
_WIDEST_FUSED = 128  # with wider heads, dK and dV leave no registers for dQ


class KernelCost(NamedTuple):
    """The cost of one of the schedule's passes."""

    writes: str  # the names of the tensors
    blocks: tuple[int, int] | None
    flops: int
    l2_read_bytes: int
    l2_write_bytes: int
    dram_read_bytes: int
    dram_write_bytes: int
    seconds: float
    bound: str


@dataclass(frozen=True)
class Estimate(Displayed):
    """Totals over all kernels. `blocks` are those of the first that loops over scores, and `bound` the slowest's."""

    gpu: Gpu = field(repr=False)
    schedule: str
    setting: dict[str, Any] = field(repr=False)  # the sizes and masks that were asked for
    blocks: tuple[int, int]
    flops: int  # of the matrix products that are executed, masked parts of tiles included
    l2_read_bytes: int
    l2_write_bytes: int
    dram_read_bytes: int
    dram_write_bytes: int
    seconds: float
    bound: str
    kernels: tuple[KernelCost, ...] = field(repr=False)
    _launches: list[Launch] = field(repr=False, compare=False)

    @property
    def dram_is_uncertain(self) -> bool:
        """Whether a work tile streams more than the L2 cache holds. The model cannot tell how far such tiles drift."""
        return any(launch.kernel.longest_stream_bytes() > self.gpu.l2_bytes for launch in self._launches)

    def _report(self) -> Report:
        rows = [["kernel that writes", *COLUMNS], *([kernel.writes, *cells_of(kernel)] for kernel in self.kernels)]
        if len(self.kernels) > 1:
            rows.append(["total", *cells_of(self)])
        title = f"{self.schedule} on the {self.gpu.name}: {describe(self.setting)}"
        return Report(title, rows, caveats(self), names_first=True)


COLUMNS = ("blocks", "work", "L2 read", "L2 written", "DRAM read", "DRAM written", "time", "bound by")
_BYTES = ("l2_read_bytes", "l2_write_bytes", "dram_read_bytes", "dram_write_bytes")


def cells_of(cost: KernelCost | Estimate) -> list[str]:
    blocks = "{} x {}".format(*cost.blocks) if cost.blocks else "-"
    moved = [with_prefix(getattr(cost, name), "B") for name in _BYTES]
    return [
        blocks,
        with_prefix(cost.flops, "FLOP") if cost.flops else "-",
        *moved,
        with_prefix(cost.seconds, "s"),
        cost.bound,
    ]


def caveats(cost: Estimate) -> list[str]:
    notes = [] if cost.gpu.is_validated else ["The model was checked against hardware only for the H100 preset."]
    if cost.dram_is_uncertain:
        notes.append(
            "The model cannot tell DRAM's traffic where a work tile streams more than the L2 cache holds. "
            "An H100 has read about 2.5 times the estimate at worst."
        )
    return notes


def describe(setting: dict[str, Any]) -> str:
    """The setting as text, without the values that are defaults."""
    defaults = {"kv_heads": setting.get("heads"), "n_k": setting.get("n"), "d_v": setting.get("d")}
    defaults |= {"causal": False, "window": (None, None), "dtype": "bfloat16", "kv_dtype": setting.get("dtype")}
    shown = {name: value for name, value in setting.items() if value != defaults.get(name)}
    return ", ".join(name if value is True else f"{name} = {value}" for name, value in shown.items())


def estimate(
    *,
    gpu: str | Gpu = "H100",
    n: int,
    d: int,
    batch: int = 1,
    heads: int = 1,
    kv_heads: int | None = None,
    n_k: int | None = None,
    d_v: int | None = None,
    causal: bool = False,
    window: Window | None = None,
    dtype: str = "bfloat16",
    kv_dtype: str | None = None,
    backward: bool = False,
    schedule: ScheduleLike | None = None,
    blocks: tuple[int, int] | None = None,
) -> Estimate:
    """Executes a schedule for one head, and plays its work tiles for all heads on a model of the GPU.

    By default the schedule is the one that fa_numba's kernels use, and the blocks are the fastest that fit the GPU.
    It then raises `ValueError` for a call whose kernels the model does not cover.
    """
    if not isinstance(gpu, str | Gpu):
        raise TypeError(f"gpu must be a name such as 'H100' or a simulator.Gpu, got {gpu!r}")
    card = Gpu.named(gpu) if isinstance(gpu, str) else gpu
    if dtype not in [*_WORD_BYTES]:
        raise ValueError(f"dtype must be one of {', '.join(_WORD_BYTES)}, got {dtype!r}; kv_dtype takes {_FP8}")
    if kv_dtype not in (None, dtype, _FP8):
        raise ValueError(f"kv_dtype must be {dtype} like dtype, or {_FP8}, got {kv_dtype!r}")
    word_bytes, is_fp8 = _WORD_BYTES[dtype], kv_dtype == _FP8
    all_heads = _check_heads(batch, heads, heads if kv_heads is None else kv_heads)
    n, n_k, d, d_v = check_sizes({"n": n, "n_k": n_k, "d": d, "d_v": d_v}, None)
    if max(n, n_k) > MAX_LENGTH:
        raise TooLarge(f"{'n' if n >= n_k else 'n_k'} is {max(n, n_k):,}, and the limit is {MAX_LENGTH:,}")
    mask = check_mask(n, n_k, causal, window, None, 1)
    problem = Problem(n, n_k, d, d_v, card.shared_bytes // word_bytes, DEFAULT_SPLITS, mask)
    if blocks is not None:
        query_rows, key_rows = pair("blocks", blocks, "(query rows, key rows)")
        blocks = whole_number("blocks' query rows", query_rows), whole_number("blocks' key rows", key_rows)
        if min(blocks) * _MOST_BLOCKS < max(n, n_k):
            raise TooLarge(
                f"blocks of {blocks[0]} x {blocks[1]} are too small: the limit is {_MOST_BLOCKS:,} along a side"
            )
    takes_two_passes = max(d, d_v) > _WIDEST_FUSED or dtype == "float32"
    found = find_schedule(_schedule_for(schedule, flag("backward", backward), takes_two_passes))

    name, are_our_kernels = found.name, schedule is None
    may_decode = are_our_kernels and not backward and blocks is None
    if may_decode and (step := decoding(problem, all_heads, word_bytes, 1 if is_fp8 else word_bytes)):
        reads, writes = map(round, step.moved)
        time, name, planned = streaming_time(step.moved, card), "decoding", []
        kernels = [KernelCost("out, lse", (step.rows, step.keys), step.flops, reads, writes, reads, writes, *time)]
    elif is_fp8:
        raise fp8_is_not_modelled()
    else:
        operands = our_operands(problem, all_heads, word_bytes) if are_our_kernels else Operands(word_bytes, 1)
        planned = launches(found, problem, all_heads, operands, card, blocks, are_our_kernels)
        if backward and not any("dout" in launch.kernel.trace.uses for launch in planned):
            raise ValueError(f"backward is True, but {found.name} never loads dout")
        kernels = [
            cost for one in planned for cost in _costs(one, card, split_of(one, card) if are_our_kernels else None)
        ]
        if are_our_kernels and dtype == "float32":
            kernels.insert(
                0, _streaming("pairs of float16", split_into_pairs(problem, all_heads, operands, backward), card)
            )
    sizes = {"n": n, "n_k": n_k, "d": d, "d_v": d_v, "causal": bool(causal), "window": check_window(window)}
    dtypes = {"dtype": dtype, "kv_dtype": kv_dtype or dtype}
    return Estimate(
        gpu=card,
        schedule=name,
        setting=dict(zip(("batch", "heads", "kv_heads"), all_heads, strict=True)) | sizes | dtypes,
        blocks=next(kernel.blocks for kernel in kernels if kernel.blocks),
        bound=max(kernels, key=lambda kernel: kernel.seconds).bound,
        kernels=tuple(kernels),
        _launches=planned,
        **{name: sum(getattr(kernel, name) for kernel in kernels) for name in ("flops", *_BYTES, "seconds")},
    )


def _check_heads(batch: Any, heads: Any, kv_heads: Any) -> Heads:
    checked = Heads(whole_number("batch", batch), whole_number("heads", heads), whole_number("kv_heads", kv_heads))
    if checked.query_heads % checked.kv_heads:
        raise ValueError(f"heads must be a multiple of kv_heads, got {heads} and {kv_heads}")
    whole_number("batch * heads", checked.batch * checked.query_heads)
    return checked


def _schedule_for(schedule: ScheduleLike | None, backward: bool, takes_two_passes: bool) -> ScheduleLike:
    """With `backward`, a built-in forward schedule stands for its backward pass."""
    if schedule is None:
        return "flash2" if not backward else "two-pass-backward" if takes_two_passes else "atomic-backward"
    found = find_schedule(schedule)
    if backward and is_built_in(found) and not found.name.endswith("backward"):
        if found.name not in ("standard", "flash1", "flash2"):
            raise ValueError(f"{found.name} is a forward schedule, and has no backward pass")
        return f"{found.name}-backward"
    return found


def _costs(launch: Launch, gpu: Gpu, split: Split | None) -> list[KernelCost]:
    """The launch's cost, and that of the kernel which merges its splits or adds its parts of dK and dV."""
    kernel, one = launch.kernel, launch.kernel.trace
    written = ", ".join(name for name, use in one.uses.items() if use.actions != {"load"})
    blocks = one.band and ((one.band.size, one.size) if kernel.by_keys else (one.size, one.band.size))
    flops, l2_reads, l2_writes = (
        kernel.units * round(per_tile.sum())
        for per_tile in (kernel.count("matmul_flops"), kernel.l2_bytes("reads"), kernel.l2_bytes("writes"))
    )
    reads, writes = map(round, launch.dram)
    cost = KernelCost(written, blocks, flops, l2_reads, l2_writes, reads, writes, *launch.time)
    name, parts = "sums of parts", DramBytes(*kernel.summed_parts_bytes())
    if split:
        name, parts = (
            f"merge of {split.splits} splits",
            DramBytes(split.partial_bytes, parts.writes or split.result_bytes),
        )
        more = split.partial_bytes - split.result_bytes
        moved = l2_reads + split.reread_bytes, l2_writes + more, reads, writes + more
        cost = KernelCost(written, blocks, flops, *moved, *split.time)
    return [cost, _streaming(name, parts, gpu)] if any(parts) else [cost]


def _streaming(name: str, moved: DramBytes, gpu: Gpu) -> KernelCost:
    reads, writes = map(round, moved)
    return KernelCost(name, None, 0, reads, writes, reads, writes, *streaming_time(moved, gpu))
