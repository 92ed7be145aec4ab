"""The class of the figures. Importing this module imports Matplotlib."""

import io
from os import PathLike
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from simulator.storage.atomic import replace_file


class SimulatorFigure(Figure):
    """A figure that a notebook shows without pyplot, and that replaces a file atomically."""

    def savefig(self, fname: Any, **options: Any) -> None:
        if not isinstance(fname, str | PathLike) or not Path(fname).suffix or Path(fname).is_char_device():
            return super().savefig(fname, **options)
        image = io.BytesIO()
        options["format"] = options.get("format") or Path(fname).suffix[1:].lower()
        super().savefig(image, **options)
        return replace_file(fname, image.getvalue())

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()
