"""Runs schedules on the machine, one at a time or in a sweep."""
