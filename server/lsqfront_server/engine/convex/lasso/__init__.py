"""Coordinate descent, for squared terms with an l1 term on single unknowns."""
