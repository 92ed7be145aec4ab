"""The command `paper`."""

from pathlib import Path
from typing import Annotated

import typer

from fa_numba.cli.simulating.console import check_destination, reporting_errors, write_image


def paper(
    image: Annotated[Path, typer.Option("--output", "-o", help="A .png, .svg or .pdf.")] = Path("figure-2.png"),
) -> None:
    """Reconstruct Figure 2 of the FlashAttention paper, and say what does not reproduce."""
    from simulator.plots.paper import plot_figure_2
    from simulator.theory.paper import reconstruct

    with reporting_errors():
        check_destination(image)
        figure_2 = reconstruct()
        typer.echo(figure_2)
        write_image(plot_figure_2(figure_2), image)
