"""Least squares within bounds, built on the methods for problems without them."""
