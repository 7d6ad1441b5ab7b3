"""Solves (diag(mass) + L) x = mass · target + source for a grid's Laplacian L, with no matrix.

The kernels see every grid as three axes: slabs, rows and columns. An image has one row a slab.

A model's terms become a `field`, beside its `constraints`. `solver` then picks one of three ways:
`iteration`, which is CG with a `cycle`; `strip`, which eliminates a thin grid as a `band`; or
`bordered`, which is CG under constraints that join cells.
"""
