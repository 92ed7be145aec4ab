"""Errors, progress bars and output files, for all of the simulator's commands."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from fa_numba.cli.simulating.own_schedules import place_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

IMAGE_SUFFIXES = (".png", ".svg", ".pdf")


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Turns a bad request, or an error in the user's own schedule, into one line and exit status 2."""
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


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of (done, total). The bar shows only on a terminal."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def check_destination(path: Path | None, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> None:
    """Checks an output's name. Call it before the work, so that none is lost to a mistyped name."""
    if path is not None and path.suffix.lower() not in suffixes:
        raise ValueError(f"{path} must end in {' or '.join(suffixes)}")
    if path is not None and not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {path.parent}")


def write_image(figure: "Figure", path: Path) -> None:
    figure.savefig(path)
    typer.echo(f"Wrote {path}")
