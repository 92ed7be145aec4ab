"""The `fa-numba` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import typer

from . import demo, doctor, simulate

app = typer.Typer(
    help="FlashAttention in Python, and a simulator of its memory traffic.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(demo.demo)
app.command()(doctor.doctor)
app.command()(simulate.sweep)
app.command()(simulate.plot)
app.command()(simulate.verify)
