"""Solves a `FiredrakeProblem` many times, building its forms and solvers once."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import scipy.linalg as la
import scipy.sparse as sp

from lightning_dlrom.errors import InputError, SolverError
from lightning_dlrom.problems.firedrake import factor
from lightning_dlrom.problems.firedrake.clock import irksome
from lightning_dlrom.problems.firedrake.equations import Equations, JacobianMatrix
from lightning_dlrom.problems.firedrake.newton import Direct, Method, Newton, NoConvergence, Petsc
from lightning_dlrom.problems.firedrake.nullspace import KnownNullSpace, null_vectors
from lightning_dlrom.problems.firedrake.setting import Setting
from lightning_dlrom.problems.firedrake.singular import Examiner, NullSpace, SingularSystem
from lightning_dlrom.problems.firedrake.spaces import as_scipy, mass_matrix, set_values, values_of
from lightning_dlrom.problems.firedrake.statement import Equation, Evolution, hook
from lightning_dlrom.problems.lazy import fd
from lightning_dlrom.spaces import Array

# A system that stays singular at inputs and states of all these sizes and signs is so by its form.
# They reach past the thresholds at which a coefficient may switch on, and below strains that invert a cell.
TRIAL_INPUTS = (1.0, -1.0, 30.0, -30.0)
TRIAL_STATES = (1e-3, 1.0)
# A multiplier whose terms are below this share of the others in its equations is zero but for round-off.
ROUND_OFF = 1e-10


class FiredrakeSolver(Setting):
    """Solves the problem's residual: once if it is steady, and else for each time step.

    Attributes:
        equations: Those of the steady problem, or of a time step.
        method: How they are solved.
    """

    def __init__(self, problem: Equation, mesh_file: Path | None, timing: Evolution | None = None) -> None:
        super().__init__(problem, mesh_file, timing)
        space = self.layout.function_space
        v, self._timing = fd.TestFunction(space), timing
        form, conditions = self.call(problem.residual, self.u, v), self.call(problem.boundary_conditions, space)
        self._conditions = list(conditions) if isinstance(conditions, list | tuple) else [conditions]
        if self.clock is None or timing is None:
            self.equations, self._stages = Equations(form, self.u, self._conditions), 1
        else:
            form += self.call(timing.time_term, irksome().Dt(self.u), v)
            self.equations = self.clock.stage_equations(form, self.u, self._conditions)
            self._stages = len(self.clock.weights)
        self.signature = self.equations.form.signature()
        self.has_one_matrix = self.equations.is_affine and not self._jacobian_varies()

        self.inputs.write(_generic(self.input_space.size))
        set_values(self.equations.unknown, TRIAL_STATES[0] * _generic(self.equations.space.dim()))
        self.method = self._chosen_method()
        is_affordable = getattr(self.method, "is_direct", True) or self.layout.space.size <= factor.SMALL_SYSTEM
        self._examiner, self._can_be_regular = Examiner(self.layout, is_affordable), False

    def _jacobian_varies(self) -> bool:
        """Whether it depends on the time or on the state that a step starts from."""
        from ufl.algorithms.analysis import extract_type

        jacobian = self.equations.jacobian_form
        if self.clock is None:
            return False
        return self.u in jacobian.coefficients() or any(c is self.clock.t for c in extract_type(jacobian, fd.Constant))

    def _chosen_method(self) -> Method:
        options, equations = self.problem.solver_parameters, self.equations
        if options is not None or len(equations.dirichlet) < len(equations.conditions):
            return Petsc(equations, options, self._null_basis_of_stages())
        method = Direct(equations) if equations.is_affine else Newton(equations)
        method.factor  # noqa: B018 (it looks at the generic matrix, so that no sample decides for the later ones)
        return method

    def _null_basis(self) -> Any:
        named = hook(self.problem, "nullspace")
        return None if named is None else named(self.layout.function_space)

    def _null_basis_of_stages(self) -> Any:
        basis, space = self._null_basis(), self.equations.space
        if basis is None or self._stages == 1:
            return basis
        parts = enumerate((list(basis) if isinstance(basis, fd.MixedVectorSpaceBasis) else [basis]) * self._stages)
        bases = [part if isinstance(part, fd.VectorSpaceBasis) else space.sub(i) for i, part in parts]
        return fd.MixedVectorSpaceBasis(space, bases)

    def __call__(self, mu: Array) -> Array:
        try:
            states = [self.layout.from_firedrake @ state for state in self._saved_states(mu)]
        except (SingularSystem, NoConvergence) as error:
            null_space = error.null_space if isinstance(error, SingularSystem) else self._null_space_at_start(mu)
            if null_space is None:
                raise
            if self._is_always_singular(mu):
                # Newton's start shows more of it: a body that is strained no longer turns freely.
                null_space = self._null_space_at_start(mu) or null_space
                raise InputError(null_space.message("every input")) from None
            raise SingularSystem(null_space) from None
        return np.concatenate(states)

    def _saved_states(self, mu: Array) -> Iterator[Array]:
        self.write(mu)
        self._take_up_null_space()
        # Every sample starts afresh, so that its solution does not depend on the one before.
        state = self.first_state()
        if self.clock is None:
            yield self._without_round_off(self._solved(state))
            return
        rates = np.zeros(self.equations.space.dim())
        for step in range(self.clock.steps):
            if step in self.clock.saved:
                yield state
            self.set_time(mu, step)
            set_values(self.u, state)
            size = float(np.linalg.norm(state)) / self.clock.dt
            rates = self._without_round_off(self._solved(rates, size, self.has_one_matrix and step > 0))
            state = state + self.clock.weights @ rates.reshape(self._stages, -1)
        yield state

    def first_state(self) -> Array:
        """The initial condition with the boundary values of t = 0, or else the initial guess."""
        given = hook(self.problem, "initial_guess") if self._timing is None else self._timing.initial_condition
        start = 0.0 if given is None else self.call(given, self.layout.function_space)
        if isinstance(start, int | float) or (isinstance(start, fd.Constant) and not start.ufl_shape):
            set_values(self.u, np.full(self.layout.space.size, float(start)))
        else:
            self.u.interpolate(start)
        for condition in self._conditions if self._timing is not None else ():
            if isinstance(condition, fd.DirichletBC):
                condition.apply(self.u)
        return values_of(self.u)

    def _solved(self, start: Array, size: float = 0.0, same_matrix: bool = False) -> Array:
        w = self.method.solve(start, size, same_matrix)
        if not same_matrix and self.method.seems_singular() and (null_space := self._present_null_space()):
            raise SingularSystem(null_space)
        return w

    def _without_round_off(self, w: Array) -> Array:
        """Multipliers are often zero in theory. Their round-off would be learnt as a field of full weight."""
        if len(self.equations.reals) and not isinstance(self.method, Petsc):
            entries = abs(as_scipy(self.method.factor.matrix))
            terms = entries @ np.abs(w)
            for dof in self.equations.reals:
                own = entries[:, [dof]].toarray()[:, 0] * abs(w[dof])
                w[dof] *= own.max() > ROUND_OFF * terms[own > 0].max(initial=0.0)
        return w

    def _take_up_null_space(self) -> None:
        """Read and check the null space that the problem names: once, or for each shape if the mesh moves."""
        if hook(self.problem, "nullspace") is None or (self.method.null_space is not None and self.motion is None):
            return
        space = self.layout.function_space
        vectors = la.block_diag(*[null_vectors(self._null_basis(), space)] * self._stages)
        known = KnownNullSpace(vectors, sp.csr_array(sp.block_diag([mass_matrix(space)] * self._stages)))
        set_values(self.u, np.zeros(space.dim()))
        set_values(self.equations.unknown, np.zeros(len(vectors)))
        known.check(JacobianMatrix(self.equations).petsc)
        self.method.null_space = known

    def _present_null_space(self) -> NullSpace | None:
        """That of the Jacobian at what the Functions hold, beyond the one that the problem names."""
        matrix = JacobianMatrix(self.equations).petsc
        if self.method.null_space is not None:
            self.method.null_space.pin(matrix)
        return self._examiner.null_space(matrix)

    def _null_space_at_start(self, mu: Array) -> NullSpace | None:
        with suppress(SolverError):
            return self._null_space(mu, state=0.0)
        return None

    def _is_always_singular(self, mu: Array) -> bool:
        """Whether the system is singular at other inputs and states too, so that no sample can succeed."""
        noise = _generic(len(mu))
        inputs = [mu, *(size * noise * scale for size in TRIAL_INPUTS for scale in (1, np.abs(mu)))]
        for trial, state in product(inputs, TRIAL_STATES):
            with suppress(SolverError):  # A matrix that is not finite tells nothing.
                self._can_be_regular = self._can_be_regular or self._null_space(trial, state) is None
        return not self._can_be_regular

    def _null_space(self, mu: Array, state: float) -> NullSpace | None:
        """That of the Jacobian at an input, and at a solution of the given size."""
        self.write(mu)
        set_values(self.equations.unknown, np.zeros(self.equations.space.dim()))
        self.layout.write(self.u, state * _generic(self.layout.space.size))
        return self._present_null_space()


def _generic(size: int) -> Array:
    """Values near 1 with no pattern, the same in every worker."""
    return np.random.default_rng(0).uniform(0.5, 1.5, size)
