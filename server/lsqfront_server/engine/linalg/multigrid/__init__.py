"""Solves (diag(mass) + L) x = mass · target + source for a grid's Laplacian L, with no matrix.

The kernels see every grid as three axes: slabs, rows and columns. An image has one row a slab.
"""
