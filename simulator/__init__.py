"""A two-level memory that runs attention schedules and counts what they move. See docs/simulator.md."""

from .errors import ScheduleError, SramTooSmall, TooLarge
from .files import load, save
from .formulas import closed_form
from .machine import Machine
from .plots.tensors import plot_tensors
from .plots.tiles import plot_tiles
from .plots.traffic import plot
from .runs import Run, simulate
from .schedules import SCHEDULES
from .sweeps import sweep
from .table import Table
from .units import GPUS, words
from .verification import Verdict, verify

__all__ = [
    "GPUS",
    "SCHEDULES",
    "Machine",
    "Run",
    "ScheduleError",
    "SramTooSmall",
    "Table",
    "TooLarge",
    "Verdict",
    "closed_form",
    "load",
    "plot",
    "plot_tensors",
    "plot_tiles",
    "save",
    "simulate",
    "sweep",
    "verify",
    "words",
]
