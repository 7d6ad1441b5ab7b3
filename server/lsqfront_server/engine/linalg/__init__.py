"""Factors, conjugate gradients, Lanczos bases and rank probes, for any method to use."""
