"""Builders of common problems. Each returns a `Problem` and holds no solver."""
