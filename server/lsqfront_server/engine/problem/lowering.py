"""Restates a problem as one real model with a list of flat, real right-hand sides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, changed
from lsqfront.errors import ProblemError
from lsqfront.limits import NormLimit
from lsqfront.ops import Differences, External, Matrix, Operator
from lsqfront.problem import Problem
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Limit, Model, RightHandSide
from lsqfront_server.engine.problem.offset import find_offset
from lsqfront_server.engine.problem.shifting import shifted_model


class Lowered:
    """A problem's model and targets, and the way back from the model's vectors.

    Complex data on real operators and squares is two right-hand sides. Otherwise x is a real
    vector of twice the length, which holds each real part beside its imaginary part. Where
    an operator takes only real x, just the rows that are complex are doubled.

    Every operator is put in canonical form, which leaves its rows and so its costs unchanged.

    `model` and `rhs` state the problem in x − x₀, where x₀ is the data's `offset` or else
    zero. `given_model` and `given_rhs` state it in x.
    """

    def __init__(self, problem: Problem, memory_bytes: int) -> None:
        self.width, self.heights = _doubling(problem)
        self.given_model = self._model_of(problem, memory_bytes)
        self._take_data(problem)

    def with_data(self, problem: Problem) -> Lowered:
        """The same `given_model` object with the b and d of `problem`, in any number of columns.

        The caller vouches that its operators, row weights, bounds and blocks are the same.
        `model` is shared too, unless there are both bounds and an offset.
        """
        if not self.takes_data_of(problem):
            raise ProblemError("The new data must be complex where the old are, and only there.")
        other = changed(self)
        other._take_data(problem)
        return other

    def takes_data_of(self, problem: Problem) -> bool:
        """Whether its complex numbers lead to the same real model."""
        return _doubling(problem) == (self.width, self.heights)

    def _model_of(self, problem: Problem, memory_bytes: int) -> Model:
        terms, constraints, bounds = problem.terms, problem.equalities, problem.bounds
        parts = [
            WeightedOperator(name, t.A, t.row_weights, loss=t.other_loss)
            for name, t in terms.items()
        ]
        parts += [
            WeightedOperator(name, c.C, None, c.multipliers) for name, c in constraints.items()
        ]
        # With bounds, projected CG on the matrices finds the active set more surely.
        keeps_matrices = (
            bounds is not None or bool(problem.limits) or not _is_structured(parts[: len(terms)])
        )
        parts = [_canonical(p, keeps_matrices or k >= len(terms)) for k, p in enumerate(parts)]
        parts = [self._real(*pair) for pair in zip(parts, self.heights, strict=True)]
        return Model(
            size=self.width * problem.size,
            terms=tuple(parts[: len(terms)]),
            constraints=tuple(parts[len(terms) :]),
            bounds=bounds and (_filled(bounds[0], problem.size), _filled(bounds[1], problem.size)),
            blocks=tuple(
                slice(self.width * block.span.start, self.width * block.span.stop)
                for block in problem.blocks.values()
            ),
            memory_bytes=memory_bytes,
            limits=tuple(
                Limit(
                    WeightedOperator(name, limit.operator, None, limit.multipliers),
                    limit.labels() if isinstance(limit, NormLimit) else None,
                )
                for name, limit in problem.limits.items()
            ),
            block_names=tuple(problem.blocks),
        )

    def _take_data(self, problem: Problem) -> None:
        for stale in ("rhs", "given_rhs"):
            vars(self).pop(stale, None)
        self._is_complex, self._columns = problem.is_complex, problem.columns
        self.x_shape, model = problem.x_shape, self.given_model
        self.count = (self._columns or 1) * (2 if self._is_complex and self.width == 1 else 1)
        pairs = zip(_given(problem), self.heights, strict=True)
        self.given_sides = [self.as_columns(b, height) for (_, b), height in pairs]
        """Each term's b and then each constraint's d, with a real column for each target."""
        self._limits = tuple(limit.right_hand_side for limit in problem.limits.values())
        self.offset = offset = find_offset(model, self.given_sides)
        self.model = model if offset is None else shifted_model(model, offset.origin[:, 0])
        self.sides = self.given_sides if offset is None else offset.sides

    @cached_property
    def rhs(self) -> list[RightHandSide]:
        return self.given_rhs if self.offset is None else self.as_rhs(self.sides)

    @cached_property
    def given_rhs(self) -> list[RightHandSide]:
        return self.as_rhs(self.given_sides)

    def as_rhs(self, sides: Sequence[Array | None]) -> list[RightHandSide]:
        terms = len(self.model.terms)
        columns = zip(*map(self.split, sides), strict=True) if sides else [()]
        return [RightHandSide(each[:terms], each[terms:], self._limits) for each in columns]

    def as_columns(self, values: Array | None, height: int | None = None) -> Array | None:
        """A vector, or a column for each right-hand side, as a real column for each target.

        `height` is for the rows of a term or constraint; without it the values are unknowns.
        """
        if values is None:
            return None
        height = height or self.width
        columns = values if values.ndim == 2 else values[:, None]
        if self._columns:
            columns = np.broadcast_to(columns, (len(values), self._columns))
        if height == 1 and not self._is_complex:
            return columns.real
        parts = np.stack([columns.real, columns.imag], axis=1 if height == 2 else 2)
        return parts.reshape(height * len(values), self.count)

    def split(self, columns: Array | None) -> Sequence[Array | None]:
        """A contiguous vector for each target."""
        return [None] * self.count if columns is None else list(np.ascontiguousarray(columns.T))

    def restored(self, columns: Array, height: int | None = None) -> Array:
        """Undoes `as_columns`."""
        if (height or self.width) == 2:
            columns = columns[::2] + 1j * columns[1::2]
        elif self._is_complex:
            columns = columns[:, ::2] + 1j * columns[:, 1::2]
        return np.ascontiguousarray(columns if self._columns else columns[:, 0])

    def _real(self, part: WeightedOperator, height: int) -> WeightedOperator:
        if height == 1:
            return part
        doubled = None if part.row_weights is None else np.repeat(part.row_weights, 2)
        loss = part.loss and replace(part.loss, groups=np.repeat(part.loss.labels(part.rows), 2))
        operator = _real_form(part.operator, self.width)
        return replace(part, operator=operator, row_weights=doubled, loss=loss)


def _given(problem: Problem) -> list[tuple[Operator, Array | None]]:
    terms, constraints = problem.terms.values(), problem.equalities.values()
    return [(t.A, t.b) for t in terms] + [(c.C, c.d) for c in constraints]


def _doubling(problem: Problem) -> tuple[int, list[int]]:
    """The model's unknowns for each of the problem's, and its rows for each row of each part."""
    given = _given(problem)
    if problem.is_complex:
        width = 1 + (problem.has_losses or any(A.is_complex for A, _ in given))
        return width, [width] * len(given)
    return 1, [1 + (A.is_complex or (b is not None and np.iscomplexobj(b))) for A, b in given]


def _is_structured(terms: Sequence[WeightedOperator]) -> bool:
    """Whether a structured method could use the tags of the sparse matrices among them."""
    joining = [term for term in terms if not term.acts_on_single_unknowns]
    if not any(term.is_sparse_matrix for term in joining):
        return bool(joining) and not any(isinstance(t.tags.core, Matrix) for t in joining)
    return len(terms) > len(joining) == 1 and isinstance(joining[0].tags.core, Differences)


def _canonical(part: WeightedOperator, keeps_matrices: bool) -> WeightedOperator:
    """Among general matrices a stored one stays as it is, since their methods want its entries."""
    operator = part.operator
    if part.tags.core is operator or (keeps_matrices and part.is_sparse_matrix):
        return part
    return replace(part, operator=part.tags.operator())


def _filled(bound: Array, size: int) -> Array:
    return np.broadcast_to(bound, size).copy()


def _real_form(operator: Operator, width: int) -> Operator:
    """With two rows for each of its own, and `width` columns."""
    same, turn = np.eye(2)[:, :width], np.array([[0.0, -1.0], [1.0, 0.0]])[:, :width]
    if isinstance(operator, Matrix) and operator.is_dense:
        values = operator.values
        return Matrix(np.kron(values.real, same) + np.kron(values.imag, turn))
    if operator.entries < np.inf and operator.is_complex_linear:
        matrix = operator.to_sparse()
        return Matrix(sp.kron(matrix.real, same, "csr") + sp.kron(matrix.imag, turn, "csr"))

    def forward(x: Array) -> Array:
        given = x.flatten().view(complex) if width == 2 else x.ravel()
        return operator.apply(given).astype(complex).view(float)

    def backward(y: Array) -> Array:
        image = operator.adjoint(y.flatten().view(complex))
        return image.astype(complex).view(float) if width == 2 else image.real

    from scipy.sparse.linalg import LinearOperator

    rows, columns = operator.shape
    # Its parts have passed their tests at their own precision, which may be single.
    return External(LinearOperator((2 * rows, width * columns), forward, backward, dtype="f4"))
