"""The parts of attention that every kernel shares, each written once."""
