"""Sparse symmetric factors: orderings, and the code that factors and solves."""
