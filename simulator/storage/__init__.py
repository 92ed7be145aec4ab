"""A sweep's results, in memory and on disk."""
