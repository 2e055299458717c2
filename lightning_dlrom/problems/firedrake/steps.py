"""The two ways to solve F(u) = 0 in place: one direct solve, or PETSc's nonlinear solver."""

from functools import partial
from typing import Any

import numpy as np

from lightning_dlrom.problems.firedrake.singular import ACCURATE, Jacobian, KnownAnswer, SingularSystem, factorisation
from lightning_dlrom.problems.firedrake.spaces import Layout, as_scipy
from lightning_dlrom.problems.lazy import fd

# Up to this many dofs, PETSc's own Cholesky is faster than that of MUMPS, and an extra LU costs under a few seconds.
SMALL_SYSTEM = 20_000
NEWTON = {
    "snes_linesearch_type": "bt",
    "snes_rtol": 1e-11,
    "snes_atol": 0.0,
    "snes_stol": 1e-12,
    "snes_max_it": 100,
    "mat_type": "aij",
    "ksp_type": "preonly",
    "pc_type": "lu",
    "pc_factor_mat_solver_type": "mumps",
}


class DirectStep:
    """One Newton step, which is exact for a form that is affine in u.

    Cholesky is much the fastest, but it needs symmetry. So each of its answers is checked, and LU takes over
    for a sample where it falls short. Cholesky is not tried if the inputs at construction show that it cannot work.

    Attributes:
        jacobian: For naming a null space.
    """

    def __init__(self, form: Any, jacobian: Any, u: Any, conditions: list[Any], layout: Layout, time: Any) -> None:
        from firedrake.assemble import get_assembler
        from ufl.algorithms.analysis import extract_type

        self.u, self.jacobian = u, Jacobian(jacobian, conditions, layout, factorise=True)
        self.conditions = [condition for condition in conditions if not _is_zero(condition)]
        self.zeros = [condition for condition in conditions if _is_zero(condition)]
        self.varies = any(constant is time for constant in extract_type(jacobian, type(time)))
        self.assemble_matrix = get_assembler(jacobian, bcs=conditions, mat_type="aij").assemble
        self.assemble_residual = get_assembler(form, bcs=conditions, zero_bc_nodes=True).assemble
        self.matrix, self.residual = self.assemble_matrix(), self.assemble_residual()
        matrix = self.matrix.petscmat
        self.step, self.defect = matrix.createVecs()
        self.known = KnownAnswer(matrix)
        package = "petsc" if self.step.size <= SMALL_SYSTEM else "mumps"
        self.new_cholesky = partial(factorisation, matrix, "cholesky", package)
        self.cholesky = None if _rules_out_cholesky(matrix, package) else self.new_cholesky()
        self.lu = factorisation(matrix)
        self.factor = self.lu

    def __call__(self, first: bool) -> None:
        for condition in self.conditions:
            condition.apply(self.u)
        if first and any(dat.data_ro.any() for dat in self.u.dat):
            for condition in self.zeros:
                condition.apply(self.u)
        if first or self.varies:
            self.assemble_matrix(tensor=self.matrix)
            works = self.cholesky is not None and self.known.is_accurate(self.cholesky)
            self.factor = self.cholesky if works else self._checked_lu()
        self.assemble_residual(tensor=self.residual)
        with self.residual.dat.vec_ro as residual, self.u.dat.vec as u:
            if not self._solve(residual) and self.factor is self.cholesky:
                self.factor = self._checked_lu()
                self._solve(residual)
            u.axpy(-1.0, self.step)

    def _solve(self, residual: Any) -> bool:
        """Find the step, and say whether its defect is small. If not, it is refined once."""
        self.factor.apply(residual, self.step)
        self.matrix.petscmat.mult(self.step, self.defect)
        self.defect.axpy(-1.0, residual)
        if self.defect.norm() <= ACCURATE * residual.norm():
            return True
        correction = self.step.duplicate()
        self.factor.apply(self.defect, correction)
        self.step.axpy(-1.0, correction)
        return False

    def _checked_lu(self) -> Any:
        """LU, unless the matrix is singular. Factorisations that broke down are not kept for the next sample."""
        if self.cholesky is not None and self.cholesky.getFailedReason():
            self.cholesky = self.new_cholesky()
        if self.known.null_vector(self.lu) is None:
            return self.lu
        self.lu = factorisation(self.matrix.petscmat)
        _refuse_singular(self.jacobian)
        return self.lu


class NewtonStep:
    """PETSc's nonlinear solver, with the default options or the user's.

    After a direct solver, its last factorisation shows whether the Jacobian is singular. An iterative solver has
    none, so its first Jacobian alone is examined, apart from it.

    Attributes:
        jacobian: For naming a null space.
    """

    def __init__(
        self, form: Any, jacobian: Any, u: Any, conditions: list[Any], layout: Layout, options: dict[str, Any] | None
    ) -> None:
        self.problem, self.options = fd.NonlinearVariationalProblem(form, u, bcs=conditions), options or NEWTON
        self._start_afresh()
        ksp = self.solver.snes.ksp
        self.is_direct = ksp.getType() == "preonly" and ksp.pc.getType() in ("lu", "cholesky")
        self.jacobian = Jacobian(jacobian, conditions, layout, self.is_direct or layout.space.size <= SMALL_SYSTEM)
        self.examined = False

    def _start_afresh(self) -> None:
        self.solver = fd.NonlinearVariationalSolver(self.problem, solver_parameters=self.options)
        self.known: KnownAnswer | None = None

    def __call__(self, first: bool) -> None:
        try:
            self._solve()
        except Exception:
            self._start_afresh()  # A factorisation that broke down would fail every later sample.
            raise

    def _solve(self) -> None:
        self.solver.solve()
        snes = self.solver.snes
        if self.is_direct and snes.getIterationNumber():
            self.known = self.known or KnownAnswer(snes.ksp.getOperators()[1])
            if self.known.null_vector(snes.ksp.pc) is not None:
                _refuse_singular(self.jacobian)
        elif snes.getIterationNumber() and not self.examined:
            _refuse_singular(self.jacobian)
            self.examined = True


def _refuse_singular(jacobian: Jacobian) -> None:
    if null_space := jacobian.null_space():
        raise SingularSystem(null_space)


def _rules_out_cholesky(matrix: Any, package: str) -> bool:
    """Whether a matrix is unsymmetric, or has zeros on its diagonal that only MUMPS would pivot round."""
    entries = as_scipy(matrix)
    with np.errstate(invalid="ignore"):
        unsymmetric = abs(entries - entries.T).max() > ACCURATE * abs(entries).max()
    return bool(unsymmetric or (package == "petsc" and not entries.diagonal().all()))


def _is_zero(condition: Any) -> bool:
    """Whether a condition is the constant zero, which a step from zero keeps without being told."""
    from ufl.classes import Zero

    return isinstance(condition.function_arg, Zero)
