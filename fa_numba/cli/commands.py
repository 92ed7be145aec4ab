"""The `fa-numba` command. Each command imports what it needs when it runs, so that `--help` is quick."""

from typing import Annotated

import typer

from fa_numba import __version__
from fa_numba.cli import demo, doctor
from fa_numba.cli.simulating import estimate, paper, search, sweep, verify

app = typer.Typer(
    help="FlashAttention in Python, and a simulator of its memory traffic.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"fa-numba {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    """Those that go before a command."""


app.command()(demo.demo)
app.command()(doctor.doctor)
app.command()(sweep.sweep)
app.command()(sweep.plot)
app.command()(verify.verify)
app.command()(estimate.estimate)
app.command()(search.search)
app.command()(paper.paper)
