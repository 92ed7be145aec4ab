"""The command `search`."""

from pathlib import Path
from typing import Annotated

import typer

from fa_numba.cli.simulating import arguments
from fa_numba.cli.simulating.arguments import DEFAULT_GPU, one_value, values
from fa_numba.cli.simulating.console import check_destination, reporting_errors, write_image
from fa_numba.cli.simulating.sweep import sweep_and_print

_FORWARD = ["standard", "flash1", "flash2", "small-cache", "best"]
_BACKWARD = ["standard-backward", "flash2-backward", "atomic-backward", "two-pass-backward", "best-backward"]


def search(
    n: Annotated[str, typer.Option(help="Sequence length, such as 4096 or 4k.")] = "8192",
    d: Annotated[int, typer.Option(help="Head dimension.")] = 128,
    sram: Annotated[str, typer.Option(help="SRAM in words, in bytes or as a GPU; or a list or range.")] = DEFAULT_GPU,
    dtype: arguments.DtypeOption = "float16",
    n_k: arguments.KeysOption = None,
    d_v: arguments.ValueSizeOption = None,
    causal: arguments.CausalOption = False,
    window: arguments.WindowOption = None,
    backward: arguments.BackwardOption = False,
    top: Annotated[int, typer.Option(help="How many schedules to list.", min=1)] = 10,
    image: Annotated[Path | None, typer.Option("--plot", help="Draw the best against M: .png, .svg or .pdf.")] = None,
) -> None:
    """Find the schedules that move the fewest words. With several sizes of SRAM, show the best at each."""
    import simulator

    with reporting_errors():
        check_destination(image)
        options = {"n": one_value("n", n), "d": d, "sram": values("sram", sram, dtype)}
        options |= arguments.mask_and_keys(n_k, d_v, causal, window)
        if isinstance(options["sram"], list):
            table = sweep_and_print([*(_BACKWARD if backward else _FORWARD)], **options, dtype=dtype)
            if image is not None:
                write_image(simulator.plot(table), image)
        elif image is not None:
            raise ValueError("--plot needs several sizes of SRAM, such as --sram 256..4194304")
        else:
            typer.echo(simulator.search(**options, backward=backward)._report(top).text())
