"""Nonlinear least squares: each step is a damped linear problem."""
