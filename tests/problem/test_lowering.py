"""A lowered problem takes new data and keeps its model."""

import numpy as np

import lsqfront as lf
from lsqfront.ops import Differences, Identity
from lsqfront_server.engine.problem.lowering import Lowered


def smoothing(b):
    return lf.Problem({"fit": lf.Term(Identity(5), b), "smooth": lf.Term(Differences(5))})


def test_new_data_share_the_model_and_leave_the_old_data_alone():
    b = np.array([1.0, -2.0, 3.0, 0.0, -1.0])
    old = Lowered(smoothing(b), 1 << 30)
    assert len(old.rhs) == 1
    new = old.with_data(smoothing(np.column_stack([2 * b, 1j * b])))
    assert new.model is old.model
    assert new.x_shape == (5, 2)
    np.testing.assert_array_equal([rhs.terms[0] for rhs in new.rhs], [2 * b, 0 * b, 0 * b, b])
    np.testing.assert_array_equal(old.rhs[0].terms[0], b)
