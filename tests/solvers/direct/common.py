import numpy as np
import scipy.sparse as sp

import lsqfront as lf

A0 = np.array([[1.0, 0], [1, 1], [1, 2], [1, 3]])
B0 = np.array([1.0, 3, 2, 5])


def fit(A, b=None, **constraints):
    return lf.Problem({"fit": lf.Term(A, b)}, constraints)


def smoothing(y, D):
    return lf.Problem({"fit": lf.Term(sp.eye_array(len(y)), y), "smooth": lf.Term(D)})


def differences(size, order=1):
    matrix = sp.eye_array(size, format="csr")
    for _ in range(order):
        matrix = matrix[1:] - matrix[:-1]
    return matrix


def grid_differences(side):
    line, identity = differences(side), sp.eye_array(side)
    return sp.vstack([sp.kron(line, identity), sp.kron(identity, line)], format="csr")


def assert_close(x, expected, tolerance=1e-10):
    """In the maximum norm, relative to the largest entry expected."""
    assert np.shape(x) == np.shape(expected)
    assert np.abs(x - np.asarray(expected)).max() <= tolerance * np.abs(expected).max()
