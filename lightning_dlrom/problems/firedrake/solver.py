"""Solves a `FiredrakeProblem` many times, building its forms and solvers once."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path

import numpy as np

from lightning_dlrom.errors import InputError, SolverError
from lightning_dlrom.problems.firedrake.newton import NoConvergence
from lightning_dlrom.problems.firedrake.setting import Setting
from lightning_dlrom.problems.firedrake.singular import NullSpace, SingularSystem
from lightning_dlrom.problems.firedrake.statement import Equation, Evolution
from lightning_dlrom.problems.firedrake.system import SMALL_STATE, FormSystem, generic
from lightning_dlrom.problems.system import Tangents
from lightning_dlrom.spaces import Array

# A system that stays singular at inputs and states of all these sizes and signs is so by its form.
# They reach past the thresholds at which a coefficient may switch on, and below strains that invert a cell.
TRIAL_INPUTS = (1.0, -1.0, 30.0, -30.0)
TRIAL_STATES = (SMALL_STATE, 1.0)
# Tangents need a factorisation. Above so many dofs, a user who chose an iterative solver may lack the memory for one.
FACTORISABLE = 200_000


class FiredrakeSolver(Setting):
    """Solves the problem's residual, and tells a singular form from a singular input."""

    def __init__(self, problem: Equation, mesh_file: Path | None, timing: Evolution | None = None) -> None:
        super().__init__(problem, mesh_file, timing)
        self._system, self._can_be_regular = FormSystem(self, timing), False
        equations = self._system.equations
        self.signature = equations.form.signature()
        is_affordable = self._system.is_direct or equations.space.dim() <= FACTORISABLE
        if is_affordable and len(equations.dirichlet) == len(equations.conditions):
            self.system = self._system

    def __call__(self, mu: Array) -> Array:
        with self._explaining_singularity(mu):
            # Every sample starts afresh, so that its solution does not depend on the one before.
            return self._system.sample(self._system.march(self._system.take_up(mu), self._system.solve_step))

    def differentiated(self, mu: Array, directions: Array, known: Array | None = None) -> tuple[Array, Tangents]:
        with self._explaining_singularity(mu):
            return super().differentiated(mu, directions, known)

    @contextmanager
    def _explaining_singularity(self, mu: Array) -> Iterator[None]:
        try:
            yield
        except (SingularSystem, NoConvergence) as error:
            null_space = error.null_space if isinstance(error, SingularSystem) else self._null_space_at_start(mu)
            if null_space is None:
                raise
            if self._is_always_singular(mu):
                # Newton's start shows more of it: a body that is strained no longer turns freely.
                null_space = self._null_space_at_start(mu) or null_space
                raise InputError(null_space.message("every input")) from None
            raise SingularSystem(null_space) from None

    def _null_space_at_start(self, mu: Array) -> NullSpace | None:
        with suppress(SolverError):
            return self._null_space(mu, state=0.0)
        return None

    def _is_always_singular(self, mu: Array) -> bool:
        """Whether the system is singular at other inputs and states too, so that no sample can succeed."""
        noise = generic(len(mu))
        inputs = [mu, *(size * noise * scale for size in TRIAL_INPUTS for scale in (1, np.abs(mu)))]
        for trial, state in product(inputs, TRIAL_STATES):
            with suppress(SolverError):  # A matrix that is not finite tells nothing.
                self._can_be_regular = self._can_be_regular or self._null_space(trial, state) is None
        return not self._can_be_regular

    def _null_space(self, mu: Array, state: float) -> NullSpace | None:
        """That of the Jacobian at an input, and at a solution of the given size."""
        self.write(mu)
        self._system.rest_at(self._system.to_state @ (state * generic(self.layout.space.size)))
        return self._system.null_space()
