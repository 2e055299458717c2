"""Solves a `FiredrakeProblem` many times, building its forms and solvers once."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from lightning_dlrom.errors import InputError, SolverError
from lightning_dlrom.problems.base import Solver, call_with
from lightning_dlrom.problems.firedrake.spaces import Layout, mesh_from_file
from lightning_dlrom.problems.forms import FiredrakeProblem, TimeDependentProblem
from lightning_dlrom.problems.lazy import fd
from lightning_dlrom.spaces import Array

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


class FiredrakeSolver(Solver):
    """The problem's forms, with Functions and Constants that each sample is written into."""

    def __init__(self, problem: FiredrakeProblem, mesh_file: Path | None) -> None:
        from ufl.algorithms import expand_derivatives

        mesh = problem.mesh() if mesh_file is None else mesh_from_file(mesh_file)
        if mesh.comm.size > 1:
            raise InputError("Each worker solves alone. Under MPI, build the mesh with comm=fd.COMM_SELF.")
        laws = problem.laws()
        self._layouts = {
            name: Layout(problem.input_space(mesh, name), problem.input_norm)
            for name in laws
            if laws[name].n_parameters != 1
        }
        self._inputs = {
            name: fd.Function(self._layouts[name].function_space) if name in self._layouts else fd.Constant(1.0)
            for name in laws
        }
        self.input_space = problem.assemble_input_space(lambda name: self._layouts[name].space)
        self._ends = np.cumsum([field.dofs.size for field in self.input_space.fields.values()])[:-1]

        space = problem.output_space(mesh)
        self._output = Layout(space, problem.norm)
        self.output_space = self._output.space
        self._u, v, self._t = fd.Function(space), fd.TestFunction(space), fd.Constant(0.0)
        form = call_with(problem.residual, (self._u, v), self._inputs, t=self._t)
        conditions = call_with(problem.boundary_conditions, (space,), self._inputs, t=self._t)
        conditions = list(conditions) if isinstance(conditions, list | tuple) else [conditions]

        self._timing = problem if isinstance(problem, TimeDependentProblem) else None
        if isinstance(problem, TimeDependentProblem):
            if problem.steps % problem.saved:
                raise InputError(f"saved = {problem.saved} must divide steps = {problem.steps}.")
            self._previous = fd.Function(space)
            rate = (self._u - self._previous) * fd.Constant(problem.steps / problem.end_time)
            form += call_with(problem.time_term, (rate, v), self._inputs, t=self._t)
            self._initial = call_with(problem.initial_condition, (space,), self._inputs)
            self.output_space = self.output_space.over(
                problem.end_time * np.arange(1, problem.saved + 1) / problem.saved
            )

        self.signature = form.signature()
        jacobian = expand_derivatives(fd.derivative(form, self._u))
        self._step: Callable[[bool], None]
        if problem.solver_parameters is None and self._u not in jacobian.coefficients():
            self._step = _Direct(form, jacobian, self._u, conditions, self._t)
        else:
            solver = fd.NonlinearVariationalSolver(
                fd.NonlinearVariationalProblem(form, self._u, bcs=conditions),
                solver_parameters=problem.solver_parameters or NEWTON,
            )
            self._step = lambda first: solver.solve()

    def __call__(self, mu: Array) -> Array:
        for (name, target), values in zip(self._inputs.items(), np.split(mu, self._ends), strict=True):
            if name in self._layouts:
                self._layouts[name].write(target, values)
            else:
                target.assign(values[0])
        # Every sample starts afresh, so that its solution does not depend on the one before.
        self._u.dat.zero()
        if self._timing is None:
            self._step(True)
            return self._output.read(self._u)

        if isinstance(self._initial, int | float):
            self._u.assign(self._initial)
        else:
            self._u.interpolate(self._initial)
        states, steps = [], self._timing.steps
        for step in range(1, steps + 1):
            self._u.dat.copy(self._previous.dat)
            self._t.assign(self._timing.end_time * step / steps)
            self._step(step == 1)
            if step % (steps // self._timing.saved) == 0:
                states.append(self._output.read(self._u))
        return np.concatenate(states)


class _Direct:
    """One Newton step, which is exact for a form that is affine in u.

    Cholesky is much the fastest (PETSc's own on small systems), but it needs symmetry. So each answer is
    checked against the matrix, and LU takes over for good once Cholesky has fallen short.
    """

    def __init__(self, form: Any, jacobian: Any, u: Any, conditions: list[Any], time: Any) -> None:
        from firedrake.assemble import get_assembler
        from ufl.algorithms.analysis import extract_type

        self.u = u
        self.conditions = [condition for condition in conditions if not _is_zero(condition)]
        self.zeros = [condition for condition in conditions if _is_zero(condition)]
        self.varies = any(constant is time for constant in extract_type(jacobian, type(time)))
        self.assemble_matrix = get_assembler(jacobian, bcs=conditions, mat_type="aij").assemble
        self.assemble_residual = get_assembler(form, bcs=conditions, zero_bc_nodes=True).assemble
        self.matrix, self.residual = self.assemble_matrix(), self.assemble_residual()
        self.step, self.defect = self.matrix.petscmat.createVecs()
        self.chosen, small = 0, self.step.size <= SMALL_SYSTEM
        self.solvers = [self._factor("cholesky", "petsc" if small else "mumps"), self._factor("lu", "mumps")]

    def _factor(self, kind: str, package: str) -> Any:
        factor = fd.PETSc.PC().create(self.u.comm)
        factor.setOperators(self.matrix.petscmat)
        factor.setType(kind)
        factor.setFactorSolverType(package)
        if package == "petsc":
            factor.setFactorOrdering("nd")
        return factor

    def __call__(self, first: bool) -> None:
        for condition in self.conditions:
            condition.apply(self.u)
        if first and any(dat.data_ro.any() for dat in self.u.dat):
            for condition in self.zeros:
                condition.apply(self.u)
        if first or self.varies:
            self.assemble_matrix(tensor=self.matrix)
        self.assemble_residual(tensor=self.residual)
        with self.residual.dat.vec_ro as residual, self.u.dat.vec as u:
            for factor in self.solvers[self.chosen :]:
                factor.apply(residual, self.step)
                self.matrix.petscmat.mult(self.step, self.defect)
                self.defect.axpy(-1.0, residual)
                if self.defect.norm() <= (1e-5 if self.chosen else 1e-8) * residual.norm():
                    u.axpy(-1.0, self.step)
                    return
                self.chosen = 1
        raise SolverError("The linear system is singular. Check the boundary conditions and the coefficients.")


def _is_zero(condition: Any) -> bool:
    """Whether a condition is the constant zero, which a step from zero keeps without being told."""
    from ufl.classes import Zero

    return isinstance(condition.function_arg, Zero)
