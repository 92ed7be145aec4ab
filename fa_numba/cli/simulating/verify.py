"""The command `verify`."""

from typing import Annotated

import typer

from fa_numba.cli.simulating.arguments import DtypeOption, one_value, values
from fa_numba.cli.simulating.console import progress_bar, reporting_errors
from fa_numba.cli.simulating.own_schedules import schedule_named


def verify(
    schedule: Annotated[
        str | None, typer.Option("--schedule", "-s", help="Test only this one: a name, or file.py:function.")
    ] = None,
    blocks: Annotated[str, typer.Option(help="fit, paper, or query rows x key rows such as 128x64.")] = "fit",
    band: Annotated[tuple[float, float] | None, typer.Option(help="The least and greatest constant allowed.")] = None,
    n: Annotated[str | None, typer.Option(help="Also measure the law at this sequence length, or these.")] = None,
    d: Annotated[str | None, typer.Option(help="Likewise, the head dimension.")] = None,
    sram: Annotated[str | None, typer.Option(help="Likewise, the SRAM: words, bytes or a GPU.")] = None,
    dtype: DtypeOption = "float16",
) -> None:
    """Test that FlashAttention is right, and moves Theta(N^2 d^2 / M) words. Exits with 1 if a check fails."""
    import simulator

    with reporting_errors(), progress_bar("Verifying") as progress:
        chosen = None if schedule is None else schedule_named(schedule)
        given = {"n": n, "d": d, "sram": sram}
        sizes = {name: values(name, text, dtype) for name, text in given.items() if text is not None}
        verdict = simulator.verify(chosen, blocks=one_value("blocks", blocks), band=band, **sizes, progress=progress)
    typer.echo(verdict)
    if not verdict:
        raise typer.Exit(1)
