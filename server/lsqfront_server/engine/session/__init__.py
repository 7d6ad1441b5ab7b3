"""Requests, prepared problems and their cache, and the choice of a weight."""
