"""Solves systems whose null space the user has named.

With the null vectors in the columns of N, the mass matrix M and C = MN, the system that is solved is

    A x + C λ = r,   Cᵀx = 0.

So x has zero mean where N is a constant, and λ takes up whatever part of r no solution can give. To keep the
sparsity of A, it is made regular by adding to a few entries of its diagonal, the pins. A solution with zeros at
the pins does not notice them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg as la
import scipy.sparse as sp

from lightning_dlrom.errors import InputError
from lightning_dlrom.problems.firedrake.singular import ACCURATE
from lightning_dlrom.problems.firedrake.spaces import as_scipy, values_of
from lightning_dlrom.problems.lazy import fd
from lightning_dlrom.spaces import Array


def null_vectors(basis: Any, space: Any) -> Array:
    """The vectors of a Firedrake `VectorSpaceBasis` or `MixedVectorSpaceBasis`, one in each column."""
    if isinstance(basis, fd.MixedVectorSpaceBasis):
        return la.block_diag(*(null_vectors(part, piece) for part, piece in zip(basis, space, strict=True)))
    if basis == space:  # How a mixed basis says that a part has none.
        return np.empty((space.dim(), 0))
    if not isinstance(basis, fd.VectorSpaceBasis):
        raise InputError(f"nullspace must return a VectorSpaceBasis or a MixedVectorSpaceBasis, not {basis!r}.")
    constants = [np.ones(space.dim())] if basis._constant else []
    return np.column_stack([*map(values_of, basis._vecs), *constants])


def repeated(basis: Any, space: Any, stages: int) -> Any:
    """A basis, or None, for the space that has a copy of its own for each stage of a time step."""
    if basis is None or stages == 1:
        return basis
    parts = enumerate((list(basis) if isinstance(basis, fd.MixedVectorSpaceBasis) else [basis]) * stages)
    bases = [part if isinstance(part, fd.VectorSpaceBasis) else space.sub(i) for i, part in parts]
    return fd.MixedVectorSpaceBasis(space, bases)


class KnownNullSpace:
    """N, with what solving around it takes.

    Args:
        vectors: N.
        mass: M.
    """

    def __init__(self, vectors: Array, mass: sp.csr_array) -> None:
        self._vectors, self._loads = vectors, la.orth(mass @ vectors)
        # The dofs that tell the null vectors apart best.
        self._pins = la.qr(vectors.T, pivoting=True, mode="r")[1][: vectors.shape[1]]

    def check(self, matrix: Any) -> None:
        """Refuse vectors that the matrix does not send to zero. Removing those would change the solution."""
        entries = as_scipy(matrix)
        if np.abs(entries @ self._vectors).max() > ACCURATE * (abs(entries) @ np.abs(self._vectors)).max():
            raise InputError(
                "The vectors of `nullspace` are not in the null space: the form or a boundary condition already "
                "fixes them. Remove the method, or that condition."
            )

    def pin(self, matrix: Any) -> None:
        """Make a matrix regular that has just been assembled."""
        sizes = [np.abs(matrix.getRow(pin)[1]).max() for pin in self._pins]
        for pin, size in zip(self._pins, sizes, strict=True):
            matrix.setValue(pin, pin, size, addv=True)
        matrix.assemble()

    def solve(self, solve_pinned: Callable[[Array], Array], loads: Array) -> Array:
        """x for each column of r, given a solver of the pinned matrix."""
        x, responses = np.split(solve_pinned(np.hstack([loads, self._loads])), [loads.shape[1]], axis=1)
        multipliers = np.linalg.solve(responses[self._pins], x[self._pins])
        return self.removed_from(x - responses @ multipliers)

    def removed_from(self, x: Array) -> Array:
        """x plus the null vector that makes Cᵀx = 0."""
        return x - self._vectors @ np.linalg.solve(self._loads.T @ self._vectors, self._loads.T @ x)

    def reachable(self, residual: Array) -> Array:
        """A residual without its part Cλ."""
        return residual - self._loads @ (self._loads.T @ residual)
