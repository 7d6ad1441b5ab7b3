"""Solves (diag(mass) + L) x = mass · target on a grid with Laplacian L, storing no matrix.

The kernels see every grid as three axes: slabs, rows and columns. An image has one row a slab.
"""
