"""Runs schedules on the machine, one at a time, in a sweep or in a search."""
