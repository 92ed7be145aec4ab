"""The simulator's commands: sweep, plot and verify."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fa_numba.cli.own_schedules import place_of, schedule_named

if TYPE_CHECKING:
    from simulator import Table

_DEFAULT_SCHEDULES = "standard, flash1, flash2, tall, small-cache"
_DEFAULT_SRAM_RANGE = "64..16777216"
_DEFAULT_GPU = "H100"
_IMAGE_SUFFIXES = (".png", ".svg")


class Kind(StrEnum):
    TRAFFIC = "traffic"
    TENSORS = "tensors"
    TILES = "tiles"


KindOption = Annotated[Kind, typer.Option(help="Traffic along the sweep, traffic by tensor, or the order of tiles.")]
AtOption = Annotated[str | None, typer.Option(help="The swept value for tensors or tiles.", show_default="the middle")]
DtypeOption = Annotated[str, typer.Option(help="The type of a word, for sizes given in bytes or as a GPU.")]
BlocksOption = Annotated[str, typer.Option(help="fit, paper, or query rows x key rows such as 128x64.")]


def sweep(
    schedules: Annotated[
        list[str] | None,
        typer.Option("--schedule", "-s", help="Names, or file.py:function.", show_default=_DEFAULT_SCHEDULES),
    ] = None,
    n: Annotated[str, typer.Option(help="Sequence length.")] = "65536",
    d: Annotated[str, typer.Option(help="Head dimension.")] = "64",
    sram: Annotated[
        str | None,
        typer.Option(
            help="SRAM in words, in bytes such as 228KiB, or as a GPU such as A100.",
            show_default=f"{_DEFAULT_SRAM_RANGE}, or {_DEFAULT_GPU} if something else varies",
        ),
    ] = None,
    density: Annotated[str, typer.Option(help="The share of live blocks in a block-sparse mask.")] = "1",
    dtype: DtypeOption = "float16",
    n_k: Annotated[int | None, typer.Option(help="Number of keys.", show_default="n")] = None,
    d_v: Annotated[int | None, typer.Option(help="Dimension of a value.", show_default="d")] = None,
    causal: Annotated[bool, typer.Option("--causal", help="Mask keys after the query.")] = False,
    window: Annotated[str | None, typer.Option(help="LEFT,RIGHT; leave a side empty to open it.")] = None,
    splits: Annotated[int, typer.Option(help="Splits of the keys, for split-kv.")] = 4,
    blocks: BlocksOption = "fit",
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save the counts as .csv or .json.")] = None,
    image: Annotated[Path | None, typer.Option("--plot", help="Draw a .png or .svg.")] = None,
    kind: KindOption = Kind.TRAFFIC,
    at: AtOption = None,
) -> None:
    """Count HBM traffic as SRAM, N, d or sparsity varies.

    Give one of --sram, --n, --d and --density several values:
    a list (1024,4096), a range that doubles (1024..65536),
    or a range with a number of points (1024..65536:20).
    """
    import simulator
    from simulator.running.block_rules import rule_from_name
    from simulator.storage.files import SUFFIXES

    with _reporting_errors():
        _check_destination(output, SUFFIXES)
        _check_destination(image, _IMAGE_SUFFIXES)
        if image is None and (kind is not Kind.TRAFFIC or at is not None):
            raise ValueError("--kind and --at choose a picture: name its file with --plot")
        axes = {name: _values(name, text, dtype) for name, text in (("n", n), ("d", d), ("density", density))}
        default_sram = _DEFAULT_GPU if any(isinstance(value, list) for value in axes.values()) else _DEFAULT_SRAM_RANGE
        axes["sram"] = _values("sram", default_sram if sram is None else sram, dtype)
        names = [name.strip() for listed in schedules or [_DEFAULT_SCHEDULES] for name in listed.split(",")]
        chosen = [schedule_named(name) for name in names]
        table = _sweep_and_print(
            chosen,
            **axes,
            n_k=n_k,
            d_v=d_v,
            causal=causal,
            window=_window(window),
            splits=splits,
            blocks=rule_from_name(blocks),
        )
        if output is not None:
            simulator.save(table, output)
            typer.echo(f"Wrote {output}")
        if image is not None:
            _draw(table, image, kind, at, dtype, chosen)


def plot(
    results: Annotated[Path, typer.Argument(help="A sweep saved as CSV or JSON.")],
    image: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .png or .svg.", show_default="beside the sweep, as .png")
    ] = None,
    kind: KindOption = Kind.TRAFFIC,
    at: AtOption = None,
    dtype: DtypeOption = "float16",
) -> None:
    """Print a saved sweep and draw it again."""
    import simulator

    with _reporting_errors():
        table = simulator.load(results)
        image = image or results.with_suffix(".png")
        _check_destination(image, _IMAGE_SUFFIXES)
        typer.echo(table)
        _draw(table, image, kind, at, dtype)


def verify(
    schedule: Annotated[
        str | None, typer.Option("--schedule", "-s", help="Test only this one: a name, or file.py:function.")
    ] = None,
    blocks: BlocksOption = "fit",
    band: Annotated[tuple[float, float] | None, typer.Option(help="The least and greatest constant allowed.")] = None,
) -> None:
    """Test that FlashAttention moves Theta(N^2 d^2 / M) words. Exits with 1 if a check fails."""
    import simulator
    from simulator.running.block_rules import rule_from_name

    with _reporting_errors():
        chosen = None if schedule is None else schedule_named(schedule)
        verdict = simulator.verify(chosen, blocks=rule_from_name(blocks), band=band)
    typer.echo(verdict)
    if not verdict:
        raise typer.Exit(1)


def demo_sweep(image: Path = Path("traffic.png")) -> None:
    """The end of `fa-numba demo`: a small sweep, its table and its plot."""
    with _reporting_errors():
        _check_destination(image, _IMAGE_SUFFIXES)
        sizes = [2**power for power in range(12, 24)]
        _draw(_sweep_and_print(["standard", "flash1", "flash2"], n=65_536, d=64, sram=sizes), image)


@contextmanager
def _reporting_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if place := place_of(error):
            reason = f"{place}: {type(error).__name__}: {error}"
        elif isinstance(error, OSError) and error.filename:
            reason = f"{error.filename}: {error.strerror}"
        elif isinstance(error, ValueError | OSError):
            reason = str(error)
        else:
            raise
        typer.echo(f"Error: {reason}", err=True)
        raise typer.Exit(2) from None


def _sweep_and_print(schedules: list[Any], **options: Any) -> "Table":
    from rich.console import Console
    from rich.progress import Progress

    import simulator
    from simulator.plots.canvas import require_counts

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Counting", total=None)
        table = simulator.sweep(
            schedules, **options, progress=lambda done, total: bar.update(task, completed=done, total=total)
        )
    require_counts(table)
    typer.echo(table)
    for point in table:
        if point.note and point.least_sram is None:
            typer.echo(f"{point.schedule} at {table.varies} = {getattr(point, table.varies)}: {point.note}")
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

    value = None if at is None else _value(table.varies, at, dtype)
    if kind is Kind.TENSORS:
        figure = simulator.plot_tensors(table, value)
    elif kind is Kind.TILES:
        figure = simulator.plot_tiles(*(run_again(point, schedules) for point in points_at(table, value)))
    elif at is not None:
        raise ValueError("--at goes with --kind tensors or --kind tiles")
    else:
        figure = simulator.plot(table)
    figure.savefig(image)
    typer.echo(f"Wrote {image}")


def _check_destination(path: Path | None, suffixes: tuple[str, ...]) -> None:
    """Before the work, so that none is lost to a mistyped name."""
    if path is not None and path.suffix.lower() not in suffixes:
        raise ValueError(f"{path} must end in {' or '.join(suffixes)}")
    if path is not None and not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {path.parent}")


def _window(text: str | None) -> tuple[int | None, int | None] | None:
    if text is None:
        return None
    sides = re.fullmatch(r"\s*(\d*)\s*,\s*(\d*)\s*", text)
    if not sides:
        raise ValueError(f"--window takes LEFT,RIGHT, such as 256,0, with neither negative; got {text!r}")
    left, right = (int(side) if side else None for side in sides.groups())
    return left, right


def _values(name: str, text: str, dtype: str) -> Any:
    """One value, or a list for a list or range."""
    if re.search(r",0\d", text):
        raise ValueError(f"--{name} {text}: commas separate values, so write numbers without them")
    if "," not in text and ".." not in text:
        return _value(name, text, dtype)
    if name in ("n", "sram") and re.fullmatch(r"\d{1,3}(,\d{3})+", text):  # as tables print one number
        typer.echo(f"Note: --{name} {text} is a list. For one value, write {text.replace(',', '')}.", err=True)
    return [value for part in text.split(",") for value in _expand(name, part, dtype)]


def _expand(name: str, text: str, dtype: str) -> list[float]:
    from simulator.running.sweeps import MAX_POINTS

    ends = re.fullmatch(r"(.+?)\.\.(.+?)(?::(\d+))?", text)
    if not ends:
        return [_value(name, text, dtype)]
    low, high = _value(name, ends[1], dtype), _value(name, ends[2], dtype)
    if not 0 < low <= high:
        raise ValueError(f"--{name} {text}: a range rises from a value above 0")
    if ends[3] is None:
        values = [low]
        while 2 * values[-1] < high:
            values.append(2 * values[-1])
        return [*values, high]
    count = int(ends[3])
    if not 2 <= count <= MAX_POINTS:
        raise ValueError(f"--{name} {text}: a range has 2 to {MAX_POINTS:,} points")
    spaced = [low * (high / low) ** (step / (count - 1)) for step in range(count)]
    return [float(f"{value:.4g}") if name == "density" else round(value) for value in spaced]


def _value(name: str, text: str, dtype: str) -> float:
    import simulator
    from simulator.model.problem import whole_number

    if name == "density":
        if not re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)([eE]-?\d{1,2})?\s*", text):
            raise ValueError(f"--density takes numbers above 0 and at most 1, got {text!r}")
        return float(text)
    if name != "sram" and not re.fullmatch(r"\s*-?\d+(_\d+)*\s*", text):
        raise ValueError(f"--{name} takes whole numbers, got {text!r}")
    return whole_number(name, simulator.words(text, dtype) if name == "sram" else int(text))
