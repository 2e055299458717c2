"""The equations of a `FiredrakeProblem`, and how they are solved."""

from functools import cached_property
from typing import Any

import numpy as np
import scipy.linalg as la
import scipy.sparse as sp

from lightning_dlrom.problems.firedrake.clock import irksome
from lightning_dlrom.problems.firedrake.equations import Equations, JacobianMatrix
from lightning_dlrom.problems.firedrake.factor import SMALL_SYSTEM
from lightning_dlrom.problems.firedrake.newton import Direct, Method, Newton, Petsc
from lightning_dlrom.problems.firedrake.nullspace import KnownNullSpace, null_vectors, repeated
from lightning_dlrom.problems.firedrake.partials import Partials
from lightning_dlrom.problems.firedrake.setting import Setting
from lightning_dlrom.problems.firedrake.singular import Examiner, NullSpace, SingularSystem
from lightning_dlrom.problems.firedrake.spaces import as_scipy, mass_matrix, set_values, values_of
from lightning_dlrom.problems.firedrake.statement import Evolution, hook
from lightning_dlrom.problems.lazy import fd
from lightning_dlrom.problems.system import Steps, System, differences
from lightning_dlrom.spaces import Array

# The size of a solution that shows a Jacobian's symmetry or its lack, and inverts no cell.
SMALL_STATE = 1e-3
# A multiplier whose terms are below this share of the others in its equations is zero but for round-off.
ROUND_OFF = 1e-10


def generic(size: int) -> Array:
    """Values near 1 with no pattern, the same in every worker."""
    return np.random.default_rng(0).uniform(0.5, 1.5, size)


class FormSystem(System):
    """A problem's residual, with its time term and boundary conditions.

    Args:
        setting: The problem on its mesh.
        timing: Its time steps, if it depends on time.

    Attributes:
        equations: Those of the steady problem, or of a time step.
        is_direct: Whether they are solved by factorisation.
    """

    def __init__(self, setting: Setting, timing: Evolution | None) -> None:
        self._setting, self._timing = setting, timing
        problem, layout, u, clock = setting.problem, setting.layout, setting.u, setting.clock
        v = fd.TestFunction(layout.function_space)
        form, given = (
            setting.call(problem.residual, u, v),
            setting.call(problem.boundary_conditions, u.function_space()),
        )
        self._conditions = list(given) if isinstance(given, list | tuple) else [given]
        if clock is None or timing is None:
            self.equations = Equations(form, u, self._conditions)
        else:
            form += setting.call(timing.time_term, irksome().Dt(u), v)
            self.equations = clock.stage_equations(form, u, self._conditions)
            self.steps = Steps(clock.weights, clock.saved)
        self.to_state, self.from_state, self.fixed = layout.to_firedrake, layout.from_firedrake, self.equations.fixed
        self.is_affine = self.equations.is_affine
        self.has_one_matrix = self.is_affine and not self._jacobian_varies()

        self._mu, self._state, self._step = generic(setting.input_space.size), values_of(u), 0
        setting.inputs.write(self._mu)
        set_values(self.equations.unknown, SMALL_STATE * generic(self.equations.space.dim()))
        self._method = self._chosen_method()
        self.is_direct = getattr(self._method, "is_direct", True)
        self._examiner = Examiner(layout, self.is_direct or layout.space.size <= SMALL_SYSTEM)
        self._partials, self._is_factorised = Partials(self.equations), False

    def _jacobian_varies(self) -> bool:
        """Whether it depends on the time or on the state that a step starts from."""
        from ufl.algorithms.analysis import extract_type

        jacobian, clock = self.equations.jacobian_form, self._setting.clock
        if clock is None:
            return False
        has_time = any(constant is clock.t for constant in extract_type(jacobian, fd.Constant))
        return has_time or self._setting.u in jacobian.coefficients()

    def _chosen_method(self) -> Method:
        options, equations = self._setting.problem.solver_parameters, self.equations
        if options is not None or len(equations.dirichlet) < len(equations.conditions):
            return Petsc(equations, options, repeated(self._null_basis(), equations.space, self.stages))
        method = Direct(equations) if equations.is_affine else Newton(equations)
        method.factor  # noqa: B018 (it looks at the generic matrix, so that no sample decides for the later ones)
        return method

    def _null_basis(self) -> Any:
        named = hook(self._setting.problem, "nullspace")
        return None if named is None else named(self._setting.layout.function_space)

    def take_up(self, mu: Array) -> Array:
        self._mu = mu
        self._setting.write(mu)
        if self._method.null_space is None or self._setting.motion is not None:
            self._take_up_null_space()
        return self._first_state()

    def _take_up_null_space(self) -> None:
        """Read and check the null space that the problem names, on the present shape of the mesh."""
        if (basis := self._null_basis()) is None:
            return
        space = self._setting.layout.function_space
        vectors = la.block_diag(*[null_vectors(basis, space)] * self.stages)
        known = KnownNullSpace(vectors, sp.csr_array(sp.block_diag([mass_matrix(space)] * self.stages)))
        self.rest_at(np.zeros(space.dim()))
        known.check(JacobianMatrix(self.equations).petsc)
        self._method.null_space = known

    def _first_state(self) -> Array:
        """The initial condition with the boundary values of t = 0, or else the initial guess."""
        setting, timing, space = self._setting, self._timing, self._setting.layout.function_space
        given = hook(setting.problem, "initial_guess") if timing is None else timing.initial_condition
        start = 0.0 if given is None else setting.call(given, space)
        if isinstance(start, int | float) or (isinstance(start, fd.Constant) and not start.ufl_shape):
            set_values(setting.u, np.full(space.dim(), float(start)))
        else:
            setting.u.interpolate(start)
        for condition in self._conditions if timing is not None else ():
            if isinstance(condition, fd.DirichletBC):
                condition.apply(setting.u)
        return values_of(setting.u)

    def rest_at(self, state: Array) -> None:
        """Make the solution this state, with no rates."""
        set_values(self.equations.unknown, np.zeros(self.equations.space.dim()))
        set_values(self._setting.u, state)

    def begin_step(self, step: int, state: Array) -> None:
        self._step, self._state = step, state
        self._setting.set_time(self._mu, step)
        set_values(self._setting.u, state)

    def boundary_values(self) -> Array:
        return self.equations.boundary_values()

    def residual(self, w: Array) -> Array:
        return self.equations.residual(w)

    @cached_property
    def _jacobian(self) -> JacobianMatrix:
        return JacobianMatrix(self.equations)

    def jacobian(self) -> sp.csr_array:
        self._jacobian.update()
        return as_scipy(self._jacobian.petsc)

    def solve_step(self, start: Array, state: Array, step: int) -> Array:
        same_matrix = self.has_one_matrix and step > 0
        # Near a steady state the rates vanish, and only their effect on the state says when they are right.
        size = 0.0 if self.steps is None else float(np.linalg.norm(state) / self.steps.weights.sum())
        w = self._method.solve(start, size, same_matrix)
        self._is_factorised = (self._is_factorised and same_matrix) or not isinstance(self._method, Petsc)
        if not same_matrix and self._method.seems_singular() and (null_space := self.null_space()):
            raise SingularSystem(null_space)
        return self._without_round_off(w) if len(self.equations.reals) else w

    def _without_round_off(self, w: Array) -> Array:
        """Multipliers are often zero in theory. Their round-off would be learnt as a field of full weight."""
        entries = abs(as_scipy(self._method.factor.matrix))
        terms = entries @ np.abs(w)
        for dof in self.equations.reals:
            own = entries[:, [dof]].toarray()[:, 0] * abs(w[dof])
            w[dof] *= own.max() > ROUND_OFF * terms[own > 0].max(initial=0.0)
        return w

    def null_space(self) -> NullSpace | None:
        """That of the Jacobian at what the Functions hold, beyond the one that the problem names."""
        matrix = JacobianMatrix(self.equations).petsc
        if self._method.null_space is not None:
            self._method.null_space.pin(matrix)
        return self._examiner.null_space(matrix)

    def factorise(self) -> None:
        self._method.refactorise()
        self._is_factorised = True

    def divide(self, loads: Array, transposed: bool = False) -> Array:
        if not self._is_factorised:  # PETSc's solver keeps its own to itself.
            self.factorise()
        return self._method.factor.solve_transposed(loads) if transposed else self._method.factor.solve(loads)

    def changes(self, w: Array, directions: Array, state_changes: Array) -> tuple[Array, Array]:
        setting, count = self._setting, directions.shape[1]

        def explicit(shift: Array) -> Array:
            """The boundary values and the mesh's points, which are formulas of the input and need no solve."""
            setting.write(self._mu + directions @ shift, self._step)
            if self.steps is not None:
                set_values(setting.u, self._state + state_changes @ shift)
            points = [] if setting.motion is None else [values_of(setting.motion.coordinates)]
            return np.concatenate([self.boundary_values(), *points])

        varies = setting.motion is not None or not self.equations.is_homogeneous
        moves = differences(explicit, count) if varies else np.zeros((len(self.fixed), count))
        on_boundary, of_points = np.split(moves, [len(self.fixed)])
        of_unknown = np.zeros((len(w), count))
        of_unknown[self.fixed] = on_boundary
        changes = [*setting.inputs.changes(directions), (self.equations.unknown, of_unknown)]
        changes += [] if self.steps is None else [(setting.u, state_changes)]
        changes += [] if setting.motion is None else [(setting.motion.coordinates, of_points)]
        set_values(self.equations.unknown, w)
        loads = self._partials.total(changes)
        loads[self.fixed] = 0
        return loads, on_boundary
