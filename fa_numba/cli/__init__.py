"""The `fa-numba` command."""

from fa_numba.cli.commands import app

__all__ = ["app"]
