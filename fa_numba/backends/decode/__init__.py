"""The forward pass for few queries, on mma.sync. Read `forward.py` first."""
