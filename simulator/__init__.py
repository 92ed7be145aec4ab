"""A two-level memory that runs attention schedules and counts what they move. See docs/simulator.md."""

from simulator.errors import ScheduleError, SramTooSmall, TooLarge
from simulator.gpu.cards import Gpu
from simulator.gpu.estimates import Estimate, estimate
from simulator.model.machine import Machine
from simulator.plots.levels import plot_estimates
from simulator.plots.tensors import plot_tensors
from simulator.plots.tiles import plot_tiles
from simulator.plots.traffic import plot
from simulator.running.runs import Run, simulate
from simulator.running.search import search
from simulator.running.sweeps import sweep
from simulator.schedules.catalogue import SCHEDULES
from simulator.storage.files import load, save
from simulator.storage.table import Table
from simulator.theory.formulas import closed_form
from simulator.theory.verdict import Verdict
from simulator.theory.verification import verify
from simulator.units import GPUS, words

__all__ = [
    "GPUS",
    "SCHEDULES",
    "Estimate",
    "Gpu",
    "Machine",
    "Run",
    "ScheduleError",
    "SramTooSmall",
    "Table",
    "TooLarge",
    "Verdict",
    "closed_form",
    "estimate",
    "load",
    "plot",
    "plot_estimates",
    "plot_tensors",
    "plot_tiles",
    "save",
    "search",
    "simulate",
    "sweep",
    "verify",
    "words",
]
