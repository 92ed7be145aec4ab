"""`python -m fa_numba` is the `fa-numba` command."""

from fa_numba.cli.commands import app

if __name__ == "__main__":
    app(prog_name="fa-numba")
