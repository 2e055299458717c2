"""Solves R(w) = 0 by Newton's method, and by continuation where that fails."""

from abc import ABC, abstractmethod
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from lightning_dlrom.errors import SolverError
from lightning_dlrom.problems.firedrake.equations import Equations
from lightning_dlrom.problems.firedrake.factor import Factor
from lightning_dlrom.problems.firedrake.nullspace import KnownNullSpace
from lightning_dlrom.problems.firedrake.singular import KnownAnswer
from lightning_dlrom.problems.firedrake.spaces import set_values, values_of
from lightning_dlrom.problems.lazy import fd
from lightning_dlrom.spaces import Array

# Firedrake's own limits, so that we converge wherever it does.
TOLERANCE, MAX_ITERATIONS = 1e-8, 50
# Further steps with the last factorisation cost little, and go on to this share of the first residual.
POLISHED = 1e-12
# A damped step is halved at most so often.
MAX_HALVINGS = 30
# Continuation's first and least increment of the load, and the iterations that it allows for each.
FIRST_INCREMENT, LEAST_INCREMENT, ITERATIONS_EACH = 1 / 4, 1 / 4096, 12


class NoConvergence(SolverError):
    """Newton's method did not find a solution."""


class Method(ABC):
    """A way to solve some equations many times.

    Attributes:
        factor: The Jacobian's, made only where it is used.
    """

    def __init__(self, equations: Equations) -> None:
        self.equations = equations
        self.null_space: KnownNullSpace | None = None

    @cached_property
    def factor(self) -> Factor:
        return Factor(self.equations)

    @abstractmethod
    def solve(self, start: Array, size: float = 0.0, same_matrix: bool = False) -> Array:
        """The solution.

        Args:
            start: Where to start, whatever it holds on the boundary.
            size: A norm of w beside which a step counts as negligible, even if w itself is smaller.
            same_matrix: Whether the Jacobian is that of the last solve.
        """

    def seems_singular(self) -> bool:
        """Whether the last solve's matrix is to be examined."""
        return self.factor.seems_singular()

    def refactorise(self) -> None:
        """Bring `factor` to the w of the last residual."""
        self.factor.null_space = self.null_space
        self.factor.update()

    def _on_boundary(self, w: Array) -> Array:
        w = w.copy()
        w[self.equations.fixed] = self.equations.boundary_values()
        return w


class Direct(Method):
    """One Newton step, which is exact for a form that is affine in w."""

    def solve(self, start: Array, size: float = 0.0, same_matrix: bool = False) -> Array:
        w = self._on_boundary(np.zeros_like(start))
        residual = self.equations.residual(w)
        if not same_matrix:
            self.refactorise()
        return w - self.factor.solve(residual)


class Continued(Method):
    """An iteration from the start; if that fails, a path of easier problems that leads to this one.

    The path is R(w) = (1 − λ) R(w₀) for λ from 0 to 1, with boundary values that move from those of the start w₀ to
    the true ones. At λ = 0 the start solves it. For a body at rest it is loading in steps, and for a flow it raises
    the speed, without knowing which term is the load.
    """

    @abstractmethod
    def _iterate(self, w: Array, shift: Array | float, size: float, limit: int) -> Array:
        """The solution of R = shift with the boundary values of w. Raises `NoConvergence`."""

    def solve(self, start: Array, size: float = 0.0, same_matrix: bool = False) -> Array:
        with suppress(NoConvergence):
            return self._iterate(self._on_boundary(start), 0.0, size, MAX_ITERATIONS)
        return self._continue(start, size)

    def _continue(self, start: Array, size: float) -> Array:
        fixed, goal, imbalance = self.equations.fixed, self._on_boundary(start), self.equations.residual(start)
        w, slope, reached, increment = start, np.zeros_like(start), 0.0, FIRST_INCREMENT
        while reached < 1:
            load = min(reached + increment, 1.0)
            guess = w + (load - reached) * slope
            guess[fixed] = ((1 - load) * start + load * goal)[fixed]
            try:
                found = self._iterate(guess, (1 - load) * imbalance, size, ITERATIONS_EACH)
            except NoConvergence:
                increment = (load - reached) / 4
                if increment < LEAST_INCREMENT:
                    raise NoConvergence(
                        f"Newton's method did not converge, and continuation stopped at {reached:.0%} of the load. "
                        "There may be no solution beyond it; if there is one, give an `initial_guess` near it."
                    ) from None
                continue
            w, slope, reached, increment = found, (found - w) / (load - reached), load, 2 * increment
        return w


class Newton(Continued):
    """Full steps with a direct solver, as Firedrake takes by default. Damped steps are the last resort."""

    def solve(self, start: Array, size: float = 0.0, same_matrix: bool = False) -> Array:
        try:
            return super().solve(start, size)
        except NoConvergence:
            with suppress(NoConvergence):
                return self._iterate(self._on_boundary(start), 0.0, size, 2 * MAX_ITERATIONS, is_damped=True)
            raise

    def _iterate(self, w: Array, shift: Array | float, size: float, limit: int, is_damped: bool = False) -> Array:
        residual = self._residual(w, shift)
        first = _norm(residual)
        for _ in range(limit):
            if not np.isfinite(_norm(residual)):
                break
            self.refactorise()
            step = self.factor.solve(residual)
            is_negligible = _norm(step) <= TOLERANCE * max(_norm(w), size)
            before, residual = _norm(residual), self._residual(w - step, shift)
            for _ in range(MAX_HALVINGS if is_damped and not is_negligible else 0):
                if _norm(residual) < before:
                    break
                step /= 2
                residual = self._residual(w - step, shift)
            w = w - step
            if _norm(residual) <= TOLERANCE * first < np.inf or (is_negligible and np.isfinite(_norm(residual))):
                return self._polished(w, residual, shift, POLISHED * first)
        raise NoConvergence

    def _polished(self, w: Array, residual: Array, shift: Array | float, goal: float) -> Array:
        """w after steps with the last factorisation, for as long as each gains a digit."""
        while _norm(residual) > goal:
            better = w - self.factor.solve(residual)
            before, residual = _norm(residual), self._residual(better, shift)
            if not _norm(residual) < before / 10:
                break
            w = better
        return w

    def _residual(self, w: Array, shift: Array | float) -> Array:
        residual = self.equations.residual(w) - shift
        return residual if self.null_space is None else self.null_space.reachable(residual)


class Petsc(Continued):
    """PETSc's nonlinear solver, with the user's options.

    After a direct solver, its last factorisation shows whether the Jacobian is singular. An iterative solver has
    none, so its first Jacobian alone is examined, apart from it.

    Args:
        equations: What to solve.
        options: Firedrake's `solver_parameters`.
        basis: The null space, as Firedrake takes it.
    """

    def __init__(self, equations: Equations, options: dict[str, Any] | None, basis: Any) -> None:
        super().__init__(equations)
        # Continuation sets the boundary values, so the conditions take them from a Function.
        self._held, self._shift = fd.Function(equations.space), np.zeros(equations.space.dim())
        conditions = [
            each.reconstruct(g=_part_of(self._held, each)) if each in equations.dirichlet else each
            for each in equations.conditions
        ]
        self._problem = fd.NonlinearVariationalProblem(equations.form, equations.unknown, bcs=conditions)
        self._options, self._basis, self._is_examined = options, basis, basis is not None
        self._start_afresh()

    def _start_afresh(self) -> None:
        def shifted(_: Any, residual: Any) -> None:
            residual.array[:] -= self._shift

        self._solver = fd.NonlinearVariationalSolver(
            self._problem, solver_parameters=self._options, nullspace=self._basis, post_function_callback=shifted
        )
        ksp = self._solver.snes.ksp
        self.is_direct = ksp.getType() == "preonly" and ksp.pc.getType() in ("lu", "cholesky")

    def solve(self, start: Array, size: float = 0.0, same_matrix: bool = False) -> Array:
        if self.equations.is_affine:  # A smaller load is no easier.
            w = self._iterate(self._on_boundary(start), 0.0, size, MAX_ITERATIONS)
        else:
            w = super().solve(start, size)
        return w if self.null_space is None else self.null_space.removed_from(w)

    def _iterate(self, w: Array, shift: Array | float, size: float, limit: int) -> Array:
        set_values(self._held, w)
        set_values(self.equations.unknown, w)
        self._shift[:] = shift
        try:
            self._solver.solve()
        except fd.ConvergenceError as error:
            self._start_afresh()  # A factorisation that broke down would fail every later sample.
            raise NoConvergence(str(error)) from error
        return values_of(self.equations.unknown)

    def seems_singular(self) -> bool:
        snes = self._solver.snes
        if self._basis is None and self.is_direct and snes.getIterationNumber():
            return KnownAnswer(snes.ksp.getOperators()[1]).null_vector(snes.ksp.pc) is not None
        was_examined, self._is_examined = self._is_examined, self._is_examined or snes.getIterationNumber() > 0
        return self._is_examined and not was_examined


def _part_of(function: Any, condition: Any) -> Any:
    """The part of a mixed or vector Function that a boundary condition is on."""
    for index in condition._indices:
        function = function.sub(index)
    return function


def _norm(vector: Array) -> float:
    with np.errstate(over="ignore", invalid="ignore"):
        return float(np.linalg.norm(vector))
