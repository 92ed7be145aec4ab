"""Tools for working on fa-numba. They are not installed with it."""
