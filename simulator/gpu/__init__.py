"""A model of a whole GPU: multiprocessors that share an L2 cache, executing a schedule's work tiles."""
