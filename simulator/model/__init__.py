"""The two-level memory that schedules program."""
