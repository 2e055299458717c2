"""The Jacobian, factorised by the fastest direct method that proves accurate on it."""

from functools import partial
from typing import Any

import numpy as np

from lightning_dlrom.problems.firedrake.equations import Equations, JacobianMatrix
from lightning_dlrom.problems.firedrake.nullspace import KnownNullSpace
from lightning_dlrom.problems.firedrake.singular import ACCURATE, KnownAnswer, factorisation
from lightning_dlrom.problems.firedrake.spaces import as_scipy
from lightning_dlrom.problems.lazy import fd
from lightning_dlrom.spaces import Array

# Up to this many dofs, PETSc's own Cholesky is faster than that of MUMPS, and an extra LU costs under a few seconds.
SMALL_SYSTEM = 20_000
# In three dimensions factors are denser, and MUMPS leads from this share of that size on.
SHARE_IN_3D = 0.1


class Factor:
    """Solves with ∂R/∂w, as it was at the last `update`.

    Cholesky is much the fastest, but it needs symmetry. So it is checked on each matrix, and LU takes over where it
    falls short. Cholesky is not tried if the matrix at construction shows that it cannot work.

    Attributes:
        null_space: The one that the user has named, if any.
    """

    def __init__(self, equations: Equations) -> None:
        self.null_space: KnownNullSpace | None = None
        self._jacobian = JacobianMatrix(equations)
        self.matrix = matrix = self._jacobian.petsc
        self._step, self._load = matrix.createVecs()
        self._defect, self._known = self._load.duplicate(), KnownAnswer(matrix)
        is_3d = equations.space[0].mesh().topological_dimension == 3
        package = "petsc" if self._step.size <= SMALL_SYSTEM * (SHARE_IN_3D if is_3d else 1) else "mumps"
        self._new_cholesky = partial(factorisation, matrix, "cholesky", package)
        self._cholesky = None if _rules_out_cholesky(matrix, package) else self._new_cholesky()
        self._lu = self._chosen = factorisation(matrix)

    def update(self) -> None:
        """Assemble at what the unknown and the coefficients now hold."""
        self._jacobian.update()
        if self.null_space is not None:
            self.null_space.pin(self.matrix)
        # A factorisation that broke down would fail every later sample.
        if self._lu.getFailedReason():
            self._lu = factorisation(self.matrix)
        if self._cholesky is not None and self._cholesky.getFailedReason():
            self._cholesky = self._new_cholesky()
        works = self._cholesky is not None and self._known.is_accurate(self._cholesky)
        self._chosen = self._cholesky if works else self._lu

    def seems_singular(self) -> bool:
        """Whether the solutions are not to be trusted."""
        return self._chosen is self._lu and self._known.null_vector(self._lu) is not None

    def solve(self, loads: Array) -> Array:
        """The solution for a vector, or for each column of a matrix."""
        columns = loads.reshape(len(loads), -1)
        solved = self._solve(columns) if self.null_space is None else self.null_space.solve(self._solve, columns)
        return solved.reshape(loads.shape)

    def solve_transposed(self, loads: Array) -> Array:
        """The solution of the transposed system for each column. A named null space stays pinned."""
        if self._chosen is self._cholesky:
            return self._solve(loads)
        solutions = np.empty_like(loads)
        for load, solution in zip(loads.T, solutions.T, strict=True):
            self._load.array[:] = load
            self._lu.applyTranspose(self._load, self._step)
            solution[:] = self._step.array_r
        return solutions

    def _solve(self, columns: Array) -> Array:
        if columns.shape[1] == 1:
            return self._refined(columns[:, 0])[:, None]
        loads = fd.PETSc.Mat().createDense(columns.shape, array=np.asfortranarray(columns), comm=self.matrix.comm)
        solutions = loads.duplicate()
        self._chosen.matApply(loads, solutions)
        return np.array(solutions.getDenseArray())

    def _refined(self, load: Array) -> Array:
        """One solution, improved once if its defect is not small."""
        self._load.array[:] = load
        self._chosen.apply(self._load, self._step)
        solution = self._step.array_r.copy()
        self.matrix.mult(self._step, self._defect)
        self._defect.axpy(-1.0, self._load)
        if self._defect.norm() > ACCURATE * self._load.norm():
            self._chosen.apply(self._defect, self._step)
            solution -= self._step.array_r
        return solution


def _rules_out_cholesky(matrix: Any, package: str) -> bool:
    """Whether a matrix is unsymmetric, or has zeros on its diagonal that only MUMPS would pivot round."""
    entries = as_scipy(matrix)
    with np.errstate(invalid="ignore"):
        unsymmetric = abs(entries - entries.T).max() > ACCURATE * abs(entries).max()
    return bool(unsymmetric or (package == "petsc" and not entries.diagonal().all()))
