"""The active-set method for bounds alone, which suits dense, grid and matrix-free operators."""
