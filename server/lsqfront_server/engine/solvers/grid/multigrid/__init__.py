"""Solves (diag(mass) + L) x = mass · target + source for a grid's Laplacian L.

The kernels see every grid as three axes: slabs, rows and columns. An image has one row a slab.

`method` turns a model's terms into that `equation`, beside its `constraints`. With equal weights on
the edges no matrix is stored, and `solver` picks one of three ways: `iteration`, which is CG with a
geometric `cycle`; `strip`, which eliminates a thin grid as a `band`; or `bordered`, which is CG
under constraints that join cells. Other weights go to `weighted`, which uses `aggregation`.
"""
