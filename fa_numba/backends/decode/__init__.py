"""The forward pass for few queries and many keys, on mma.sync. Read `forward.py` first."""
