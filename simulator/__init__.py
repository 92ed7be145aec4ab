"""A two-level memory that runs attention schedules and counts what they move. See docs/simulator.md."""

from simulator.errors import ScheduleError, SramTooSmall, TooLarge
from simulator.model.machine import Machine
from simulator.plots.tensors import plot_tensors
from simulator.plots.tiles import plot_tiles
from simulator.plots.traffic import plot
from simulator.running.runs import Run, simulate
from simulator.running.sweeps import sweep
from simulator.schedules.catalogue import SCHEDULES
from simulator.storage.files import load, save
from simulator.storage.table import Table
from simulator.theory.formulas import closed_form
from simulator.theory.verification import Verdict, verify
from simulator.units import GPUS, words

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
