"""The parts of `lsqfront fit`."""
