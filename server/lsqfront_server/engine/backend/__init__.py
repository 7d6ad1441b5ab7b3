"""Vectors, threads, extended precision and compiling; the limits on time and memory."""
