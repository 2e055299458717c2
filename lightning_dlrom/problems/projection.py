"""Solves a system's equations within a few modes. It runs in the workers.

The unknown is w = g + Va, where g holds the boundary values and V the modes. The equations that are kept are
WᵀR(w) = 0. Galerkin's choice is W = V. Saddle points and resonances can make that unstable, and the other choice,
W = J⁻ᵀMV with the Jacobian J at a typical solution, asks that Newton's correction have no part in the modes.
"""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.linalg as la
import scipy.sparse as sp

from lightning_dlrom.errors import SolverError
from lightning_dlrom.problems.base import Solver
from lightning_dlrom.problems.system import System
from lightning_dlrom.spaces import Array
from lightning_dlrom.spectra import RESOLVED_BY_FEW

# Newton's method ends at a step of this share of the solution, and gives up after so many residuals.
TOLERANCE, MAX_ITERATIONS = 1e-7, 60
# The Jacobian is kept for as long as each step is at most this share of the one before.
CONTRACTION = 0.5


@dataclass(frozen=True)
class Projection:
    """All that a worker needs to project.

    Attributes:
        modes: One flat sample of one time in each column.
        gram: The inner product M of such samples.
        is_galerkin: Whether W = V.
        typical: A flat input and its solution.
    """

    modes: Array
    gram: sp.csr_array
    is_galerkin: bool
    typical: tuple[Array, Array]


class Projected(NamedTuple):
    """Solutions, NaN where there is none; how much of each residual is left; and the CPU seconds for each."""

    solutions: Array
    residuals: Array
    seconds: Array


def project(projection: Projection, solver: Solver, inputs: Array, guesses: Array) -> Projected:
    """Solve for each row of inputs, starting from coefficients of the modes."""
    assert solver.system is not None
    count = len(inputs)
    found = Projected(np.full((count, solver.output_space.size), np.nan), np.full(count, np.inf), np.zeros(count))
    # The user's methods and PETSc may raise anything for an input, and a fit can do without its label.
    with suppress(Exception), np.errstate(all="ignore"):
        reduced = _Reduced(solver.system, projection)
        for row, (mu, guess) in enumerate(zip(inputs, guesses, strict=True)):
            began = time.thread_time()
            with suppress(Exception):
                found.solutions[row], found.residuals[row] = reduced.solution(mu, guess), reduced.share_left
            found.seconds[row] = time.thread_time() - began
    return found


class _Reduced:
    """The projected equations.

    Attributes:
        share_left: |R(w)| / |R(g)| in the last step solved. It is large where the projection has gone wrong.
    """

    def __init__(self, system: System, projection: Projection) -> None:
        self._system, self.share_left = system, 0.0
        first = system.take_up(projection.typical[0])
        gram = sp.csr_array(system.from_state.T @ projection.gram @ system.from_state)
        modes = system.to_state @ projection.modes
        self._is_free = ~np.isin(np.arange(len(first)), system.fixed)
        spanning = modes if system.steps is None else np.column_stack([modes, first / (np.abs(first).max() or 1.0)])
        self._modes = _orthonormal(self._is_free[:, None] * spanning, gram)
        self._analysis = (gram @ self._modes).T
        self._from_guess = self._analysis @ (self._is_free[:, None] * modes)
        self._trial = self._test = la.block_diag(*[self._modes] * system.stages)
        if not projection.is_galerkin:
            self._linearise_at(system.to_state @ projection.typical[1][-len(first) :])
            loads = la.block_diag(*[self._is_free[:, None] * self._analysis.T] * system.stages)
            self._test = system.divide(loads, transposed=True)

    def _linearise_at(self, state: Array) -> None:
        system = self._system
        if system.steps is not None:
            system.begin_step(0, state)
        system.residual(state if system.steps is None else np.zeros(system.stages * len(state)))
        system.factorise()

    def solution(self, mu: Array, guess: Array) -> Array:
        """The flat sample for an input."""
        system = self._system
        state = system.take_up(mu)
        if system.steps is None:
            self._a = self._from_guess @ guess
        else:
            self._a = np.zeros(self._trial.shape[1])
            state = np.where(self._is_free, self._modes @ (self._analysis @ (self._is_free * state)), state)
        return system.sample(system.march(state, self._solve_step))

    def _solve_step(self, start: Array, state: Array, step: int) -> Array:
        system, boundary = self._system, np.zeros(len(start))
        boundary[system.fixed] = system.boundary_values()
        if system.is_affine:
            residual = system.residual(boundary)
            if step == 0 or not system.has_one_matrix:
                self._factorise()
            self._a = -self._divide(residual)
        else:
            residual = None
            self._iterate(boundary, is_stale=step > 0)
        w = boundary + self._trial @ self._a
        if system.steps is None or step + 1 == system.steps.saved[-1]:
            whole = system.residual(boundary) if residual is None else residual
            self.share_left = float(np.linalg.norm(system.residual(w)) / np.linalg.norm(whole))
        return w

    def _iterate(self, boundary: Array, is_stale: bool) -> None:
        """Newton's method. A Jacobian serves for as long as it converges quickly, with Anderson's acceleration."""
        iterates, steps, accepted = list[Array](), list[Array](), np.zeros_like(self._a)
        needs_jacobian = not is_stale
        for _ in range(MAX_ITERATIONS):
            residual = self._system.residual(boundary + self._trial @ self._a)
            if not np.isfinite(residual).all():  # As where a cell has turned inside out.
                self._a, needs_jacobian = (self._a + accepted) / 2, True
                continue
            step = None if needs_jacobian else -self._divide(residual)
            if step is None or (len(steps) > 1 and np.linalg.norm(step) > CONTRACTION**2 * np.linalg.norm(steps[-2])):
                self._factorise()
                iterates, steps, step, needs_jacobian = [], [], -self._divide(residual), False
            iterates.append(accepted := self._a)
            steps.append(step)
            self._a = _extrapolated(iterates, steps)
            if np.linalg.norm(step) <= TOLERANCE * np.linalg.norm(self._a):
                return
        raise SolverError("The projected equations did not converge.")

    def _factorise(self) -> None:
        self._factor = la.lu_factor(self._test.T @ (self._system.jacobian() @ self._trial), check_finite=False)

    def _divide(self, residual: Array) -> Array:
        return la.lu_solve(self._factor, residual @ self._test, check_finite=False)


def _extrapolated(iterates: list[Array], steps: list[Array]) -> Array:
    """Anderson's next iterate: the mixture of the earlier ones whose step is least, plus that step."""
    a, f = np.array(iterates).T, np.array(steps).T
    mixture = np.linalg.lstsq(np.diff(f), f[:, -1])[0]
    return (a + f)[:, -1] - np.diff(a + f) @ mixture


def _orthonormal(columns: Array, gram: sp.csr_array) -> Array:
    values, vectors = np.linalg.eigh(columns.T @ (gram @ columns))
    keep = values > RESOLVED_BY_FEW * values[-1]
    return columns @ (vectors[:, keep] / np.sqrt(values[keep]))
