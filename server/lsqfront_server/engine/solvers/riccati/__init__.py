"""The parts of the Riccati method, which solves problems with linear dynamics."""
