"""Tells singular matrices from badly scaled ones, and names what they leave undetermined.

A small residual proves nothing: with compatible data, a singular system is solved to round-off, plus an arbitrary
null vector. So the factorisation F of A is tried on a system whose answer z is known. Its error is Ez, with
E = I − F⁻¹A. If A is singular, E has an eigenvalue near or above 1, whose eigenvector is the null vector. If not,
all are about ε times the condition number. Unlike pivots and norms, they do not depend on the units of the fields.
"""

from collections.abc import Iterator
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from lightning_dlrom.errors import SolverError
from lightning_dlrom.problems.firedrake.spaces import Layout, as_scipy
from lightning_dlrom.problems.lazy import fd
from lightning_dlrom.spaces import Array, Field

EPSILON = float(np.finfo(float).eps)
# A solve is taken as exact if half of float64's digits are right.
ACCURATE = 1e-8
# The eigenvalue of E from which a matrix counts as singular: round-off may then decide the second digit.
# Singular systems gave 1 to 200, and a cavity with a pressure penalty of 1e-12 gave 4e-4.
SINGULAR = 1e-2
# Power iterations on E. The first half settle the units, and the second half give the eigenvalue.
POWER_STEPS = 4
# How nearly the terms of Av cancel, if v is a null vector: assembly leaves a few ε in each.
CANCELLED = 100 * EPSILON
# In a computed null vector, fields that take no part in it stay below this share.
TAKES_PART = 1e-4


def factorisation(matrix: Any, kind: str = "lu", package: str = "mumps") -> Any:
    """A PETSc preconditioner that solves directly, and factorises again when the matrix has changed."""
    factor = fd.PETSc.PC().create(matrix.comm)
    factor.setOperators(matrix)
    factor.setType(kind)
    factor.setFactorSolverType(package)
    if package == "petsc":
        factor.setFactorOrdering("nd")
    else:
        # Pivoting on saddle points outgrows MUMPS's workspace. 200% more is Firedrake's own default.
        factor.setFactorSetUpSolverType()
        factor.getFactorMatrix().setMumpsIcntl(14, 200)
    return factor


class KnownAnswer:
    """Tries factorisations of one PETSc matrix on Ax = Az, for a fixed random z."""

    def __init__(self, matrix: Any) -> None:
        self.matrix = matrix
        self.answer, self.load = matrix.createVecs()
        self.error = self.answer.duplicate()
        self.answer.array[:] = np.random.default_rng(0).uniform(1, 2, self.answer.size)
        self._tolerance = ACCURATE * self.answer.norm()

    def is_accurate(self, factor: Any) -> bool:
        """Whether z is found again. That takes one substitution, and clears nearly all regular matrices."""
        self.matrix.mult(self.answer, self.load)
        factor.apply(self.load, self.error)
        self.error.axpy(-1.0, self.answer)
        return bool(self.error.norm() <= self._tolerance)

    def null_vector(self, factor: Any) -> Array | None:
        """None if the matrix is regular. Otherwise a null vector, or NaN if the factorisation broke down."""
        if self.is_accurate(factor):
            return None
        matrix, vector, growths = as_scipy(self.matrix), self.answer.array_r.copy(), []
        magnitudes = abs(matrix)
        for _ in range(POWER_STEPS):
            # Assembly's own round-off is in A already, and no solve would show it. So as much is added again.
            self.load.array[:] = matrix @ vector + EPSILON * np.sign(vector) * (magnitudes @ np.abs(vector))
            factor.apply(self.load, self.error)
            vector = vector - self.error.array_r
            growths.append(np.abs(vector).max())
            if growths[-1] == 0:
                return None
            if not np.isfinite(growths[-1]):
                return np.full_like(vector, np.nan)
            vector /= growths[-1]
        eigenvalue = np.exp(np.log(growths[POWER_STEPS // 2 :]).mean())
        return vector if eigenvalue >= SINGULAR else None


class NullSpace(NamedTuple):
    """What a singular system leaves undetermined, and what to do about it, in words."""

    kind: str
    remedy: str

    def message(self, inputs: str) -> str:
        """The error's text, given for which inputs the system is singular."""
        return f"The system is singular for {inputs}: its null space holds {self.kind}. {self.remedy}."


class SingularSystem(SolverError):
    """A system that does not determine its solution, for one input at least."""

    def __init__(self, null_space: NullSpace) -> None:
        super().__init__(null_space)
        self.null_space = null_space

    def __str__(self) -> str:
        return self.null_space.message("this input")


class Examiner:
    """Names the null space of a Jacobian.

    Args:
        layout: Of the solution.
        factorise: Whether LU is affordable. Without it, only constants and rigid motions are found.
    """

    def __init__(self, layout: Layout, factorise: bool) -> None:
        self.layout, self.factorise = layout, factorise

    def null_space(self, assembled: Any) -> NullSpace | None:
        """That of a PETSc matrix, or None if it is regular.

        Raises:
            SolverError: If the matrix is not finite, so that it is neither.
        """
        matrix = as_scipy(assembled)
        if not np.isfinite(matrix.data).all():
            raise SolverError("The matrix is not finite. Check the coefficients for overflow and invalid values.")
        vector = KnownAnswer(assembled).null_vector(factorisation(assembled)) if self.factorise else None
        if self.factorise and vector is None:
            return None
        # A time step has one copy of the dofs for each stage. What they share shows in the sum over the stages.
        stages = matrix.shape[0] // self.layout.space.size
        to_dofs = sp.vstack([self.layout.to_firedrake] * stages)
        named = self._named(sp.csr_array(to_dofs.T @ matrix @ to_dofs))
        if named or vector is None:
            return named
        return self._unnamed(self.layout.from_firedrake @ np.abs(vector).reshape(stages, -1).max(axis=0))

    def _named(self, matrix: sp.csr_array) -> NullSpace | None:
        """The usual null spaces: a field that the form lacks, constants and rigid motions."""
        fields = self.layout.space.fields

        def is_null(vector: Array) -> bool:
            # Nonlinear diffusion and convection lose constants among the test functions, that is in Aᵀ.
            for side in (matrix, matrix.T):
                sums, terms = np.abs(side @ vector), abs(side) @ np.abs(vector)
                if all(sums[f.dofs].max() <= CANCELLED * terms[f.dofs].max() for f in fields.values()):
                    return True
            return False

        for name, field in fields.items():
            dofs = field.dofs.ravel()
            if not (matrix[dofs].count_nonzero() and matrix[:, dofs].count_nonzero()):
                return NullSpace(f"all of {name!r}", "Use that field and its test function in the residual")
            motions = {kind for kind, vector in _rigid_motions(field, matrix.shape[0]) if is_null(vector)}
            if motions == {"constants"}:
                return NullSpace(
                    f"the constants in {name!r}",
                    "Fix the level by a Dirichlet condition, or choose zero mean by a method nullspace(self, space) "
                    "that returns fd.VectorSpaceBasis(constant=True), within a MixedVectorSpaceBasis if need be",
                )
            if motions:
                return NullSpace(
                    f"rigid motions ({' and '.join(sorted(motions))}) of {name!r}",
                    "Hold the body by Dirichlet conditions, or return those motions as a fd.VectorSpaceBasis from "
                    "a method nullspace(self, space)",
                )
        return None

    def _unnamed(self, vector: Array) -> NullSpace:
        fields = self.layout.space.fields
        names = [name for name, field in fields.items() if np.abs(vector[field.dofs]).max() > TAKES_PART]
        return NullSpace(
            f"a mode of {' and '.join(map(repr, names or fields))} that is neither constant nor rigid",
            "Check for coefficients that vanish, parts of the mesh without a boundary condition, a resonance, "
            "and mixed elements that are not inf-sup stable",
        )


def _rigid_motions(field: Field, size: int) -> Iterator[tuple[str, Array]]:
    """Each constant or translation, and each rotation, of one field, as a flat sample."""
    components = field.dofs[0]
    is_vector = len(components) == field.nodes.shape[1] > 1
    for dofs in components:
        vector = np.zeros(size)
        vector[dofs] = 1
        yield "translations" if is_vector else "constants", vector
    arms = field.nodes - field.nodes.mean(axis=0)
    for i, j in combinations(range(len(components)), 2) if is_vector else ():
        vector = np.zeros(size)
        vector[components[i]], vector[components[j]] = -arms[:, j], arms[:, i]
        yield "rotations", vector
