"""Lets the points of a sweep, and many right-hand sides, share their work."""
