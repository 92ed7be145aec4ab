"""Checks a call's arguments, chooses a back end, and keeps the plan."""
