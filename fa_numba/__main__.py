"""`python -m fa_numba` is the `fa-numba` command."""

from .cli import app

if __name__ == "__main__":
    app(prog_name="fa-numba")
