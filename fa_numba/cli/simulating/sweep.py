"""The commands `sweep` and `plot`."""

from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fa_numba.cli.simulating import arguments
from fa_numba.cli.simulating.arguments import DEFAULT_GPU, one_value, values
from fa_numba.cli.simulating.console import check_destination, progress_bar, reporting_errors, write_image
from fa_numba.cli.simulating.own_schedules import schedules_named

if TYPE_CHECKING:
    from simulator import Table

_DEFAULT_SCHEDULES = "standard, flash1, flash2, tall, small-cache"
_DEFAULT_SRAM_RANGE = "64..16777216"


class Kind(StrEnum):
    TRAFFIC = "traffic"
    TENSORS = "tensors"
    TILES = "tiles"


KindOption = Annotated[Kind, typer.Option(help="Traffic along the sweep, traffic by tensor, or the order of tiles.")]
AtOption = Annotated[str | None, typer.Option(help="The swept value for tensors or tiles.", show_default="the middle")]


def sweep(
    schedules: Annotated[
        list[str] | None,
        typer.Option("--schedule", "-s", help="Names, best, or file.py:function.", show_default=_DEFAULT_SCHEDULES),
    ] = None,
    n: Annotated[str, typer.Option(help="Sequence length, such as 4096 or 4k.")] = "65536",
    d: Annotated[str, typer.Option(help="Head dimension.")] = "64",
    sram: Annotated[
        str | None,
        typer.Option(
            help="SRAM in words, in bytes such as 228KiB, or as a GPU such as A100.",
            show_default=f"{_DEFAULT_SRAM_RANGE}, or {DEFAULT_GPU} if something else varies",
        ),
    ] = None,
    density: Annotated[str, typer.Option(help="The share of live blocks in a block-sparse mask.")] = "1",
    blocks: Annotated[str, typer.Option(help="fit, paper, or query rows x key rows: 128x64, 32..256x64.")] = "fit",
    n_k: arguments.KeysOption = None,
    d_v: arguments.ValueSizeOption = None,
    causal: arguments.CausalOption = False,
    window: arguments.WindowOption = None,
    splits: Annotated[int, typer.Option(help="Splits of the keys, for split-kv.")] = 4,
    batch: arguments.BatchOption = 1,
    heads: arguments.HeadsOption = 1,
    dtype: arguments.DtypeOption = "float16",
    in_bytes: Annotated[bool, typer.Option("--bytes", help="Show traffic in bytes of --dtype, not in words.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save the counts as .csv or .json.")] = None,
    image: Annotated[Path | None, typer.Option("--plot", help="Draw a .png, .svg or .pdf.")] = None,
    kind: KindOption = Kind.TRAFFIC,
    at: AtOption = None,
) -> None:
    """Count HBM traffic as SRAM, N, d, sparsity or the blocks vary.

    Give one of --sram, --n, --d, --density and --blocks several values:
    a list (1024,4096), a range that doubles (1k..64k),
    or a range with a number of points (1k..64k:20).
    """
    import simulator
    from simulator.storage.files import SUFFIXES

    with reporting_errors():
        check_destination(output, SUFFIXES)
        check_destination(image)
        if image is None and (kind is not Kind.TRAFFIC or at is not None):
            raise ValueError("--kind and --at choose a picture: name its file with --plot")
        axes = {
            name: values(name, text) for name, text in {"n": n, "d": d, "density": density, "blocks": blocks}.items()
        }
        default_sram = DEFAULT_GPU if any(isinstance(value, list) for value in axes.values()) else _DEFAULT_SRAM_RANGE
        axes["sram"] = values("sram", default_sram if sram is None else sram, dtype)
        chosen = schedules_named(schedules or [_DEFAULT_SCHEDULES])
        shown = {"batch": batch, "heads": heads, "dtype": dtype, "unit": "bytes" if in_bytes else "words"}
        options = arguments.mask_and_keys(n_k, d_v, causal, window) | axes | shown
        table = sweep_and_print(chosen, **options, splits=splits)
        if output is not None:
            simulator.save(table, output)
            typer.echo(f"Wrote {output}")
        if image is not None:
            _draw(table, image, kind, at, dtype, chosen)


def plot(
    results: Annotated[Path, typer.Argument(help="A sweep saved as CSV or JSON.")],
    image: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A .png, .svg or .pdf.", show_default="beside the sweep, as .png"),
    ] = None,
    kind: KindOption = Kind.TRAFFIC,
    at: AtOption = None,
    dtype: Annotated[str | None, typer.Option(help="The type of a word, for --at.", show_default="the sweep's")] = None,
) -> None:
    """Print a saved sweep and draw it again."""
    import simulator

    with reporting_errors():
        table = simulator.load(results)
        image = image or results.with_suffix(".png")
        check_destination(image)
        typer.echo(table)
        _draw(table, image, kind, at, dtype or table.points[0].dtype)


def demo_sweep(image: Path = Path("traffic.png")) -> None:
    """The end of `fa-numba demo`: a small sweep, its table and its plot."""
    import simulator

    with reporting_errors():
        check_destination(image)
        sizes = [2**power for power in range(12, 24)]
        table = simulator.sweep(["standard", "flash1", "flash2"], n=65_536, d=64, sram=sizes)
        typer.echo("\nThe simulator counts the traffic between a GPU's main memory (HBM) and its chip.")
        typer.echo("standard is plain attention. flash1 and flash2 are FlashAttention and FlashAttention-2.")
        _draw(table, image)
        typer.echo(f"\n{table}")


def sweep_and_print(schedules: list[Any], **options: Any) -> "Table":
    import simulator
    from simulator.plots.canvas import require_counts

    with progress_bar("Counting") as progress:
        table = simulator.sweep(schedules, **options, progress=progress)
    require_counts(table)
    typer.echo(table)
    return table


def _draw(
    table: "Table",
    image: Path,
    kind: Kind = Kind.TRAFFIC,
    at: str | None = None,
    dtype: str = "",
    schedules: Sequence[Any] = (),
) -> None:
    import simulator
    from simulator.plots.tensors import points_at
    from simulator.running.sweeps import run_again

    value = at if at is None or table.varies == "block_rule" else one_value(table.varies, at, dtype)
    if kind is Kind.TENSORS:
        figure = simulator.plot_tensors(table, value)
    elif kind is Kind.TILES:
        figure = simulator.plot_tiles(*(run_again(point, schedules) for point in points_at(table, value)))
    elif at is not None:
        raise ValueError("--at goes with --kind tensors or --kind tiles")
    else:
        figure = simulator.plot(table)
    write_image(figure, image)
