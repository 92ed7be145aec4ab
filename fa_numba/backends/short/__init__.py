"""Many short sequences, whose keys fit one tile. Such calls are bound by memory. The matmuls are mma.sync."""
