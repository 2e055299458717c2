"""A solver's discrete equations, for those who want more of it than solutions: tangents, and projections."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, cast

import numpy as np
import scipy.sparse as sp

from lightning_dlrom.errors import SolverError
from lightning_dlrom.spaces import Array, Indices

# The step of a difference quotient along a direction, whose own length is one standard deviation of the law.
DIFFERENCE_STEP = 1e-7

StepSolver = Callable[[Array, Array, int], Array]
"""Gives w from a start for it, the state before the step, and the step's number."""


class Steps(NamedTuple):
    """How a trajectory is made: each step solves for the rates w = (k₁..kₛ), and adds Σᵢ weightsᵢ kᵢ to the state.

    Attributes:
        saved: The numbers of steps after which a state is kept. The last is the number of all steps.
    """

    weights: Array
    saved: range


class System(ABC):
    """Equations R(w; μ) = 0. If they are steady, w is the solution; if not, they are those of one time step.

    A state holds the dofs of the solution at one time, in the solver's own order.

    Attributes:
        to_state: The matrix from a flat sample of one time to a state.
        from_state: Its inverse.
        fixed: The entries of w that boundary conditions prescribe.
        steps: None if the equations are steady.
        is_affine: Whether R is affine in w.
        has_one_matrix: Whether ∂R/∂w is also the same in every step.
    """

    to_state: sp.csr_array
    from_state: sp.csr_array
    fixed: Indices
    steps: Steps | None = None
    is_affine = has_one_matrix = False

    @abstractmethod
    def take_up(self, mu: Array) -> Array:
        """Make μ the present input. Returns the initial state, or the solver's own first guess."""

    def begin_step(self, step: int, state: Array) -> None:  # noqa: B027 (steady equations have none)
        """Make the equations those of a time step from a state."""

    @abstractmethod
    def boundary_values(self) -> Array:
        """w at the fixed entries."""

    @abstractmethod
    def residual(self, w: Array) -> Array:
        """R(w), with zeros at the fixed entries."""

    @abstractmethod
    def jacobian(self) -> sp.csr_array:
        """∂R/∂w at the w of the last residual, with the identity's rows and columns at the fixed entries."""

    @abstractmethod
    def solve_step(self, start: Array, state: Array, step: int) -> Array:
        """The true solver, as a `StepSolver`. It leaves a factorisation of the Jacobian for `divide`."""

    @abstractmethod
    def factorise(self) -> None:
        """Leave that at the w of the last residual."""

    @abstractmethod
    def divide(self, loads: Array, transposed: bool = False) -> Array:
        """(∂R/∂w)⁻¹ times each column, by the last factorisation."""

    @abstractmethod
    def changes(self, w: Array, directions: Array, state_changes: Array) -> tuple[Array, Array]:
        """What changes with the input while the free entries of w stay.

        Args:
            w: The present solution.
            directions: Changes of the input, one in each column.
            state_changes: Those of the state before the step, if there are steps.

        Returns:
            The changes of R and of the boundary values, with a column for each direction.
        """

    @property
    def stages(self) -> int:
        """How many states w is as long as."""
        return 1 if self.steps is None else len(self.steps.weights)

    def advanced(self, state: Array, w: Array) -> Array:
        """The state after a step. Both may have a column for each direction."""
        if self.steps is None:
            return w
        return state + np.tensordot(self.steps.weights, w.reshape(self.stages, *state.shape), 1)

    def march(self, state: Array, solve_step: StepSolver) -> Iterator[Array]:
        """The saved states of the present input, from its first one."""
        if self.steps is None:
            yield solve_step(state, state, 0)
            return
        w: Array = np.zeros(self.stages * len(state))
        for step in range(self.steps.saved[-1]):
            if step in self.steps.saved:
                yield state
            self.begin_step(step, state)
            w = solve_step(w, state, step)
            state = self.advanced(state, w)
        yield state

    def sample(self, states: Iterable[Array]) -> Array:
        """Saved states as one flat sample."""
        return np.concatenate([self.from_state @ state for state in states])


def imbalance(system: System, mu: Array, u: Array) -> float:
    """How far a flat sample is from solving steady equations: |R(u)| / |R(g)|, with g its boundary values alone.

    It is also at least the share by which u misses those values.
    """
    system.take_up(mu)
    w, boundary = system.to_state @ u, np.zeros(len(u))
    boundary[system.fixed] = system.boundary_values()
    pairs = (system.residual(w), system.residual(boundary)), ((w - boundary)[system.fixed], w)
    return max(float(np.linalg.norm(part) / (np.linalg.norm(whole) or np.nan)) for part, whole in pairs)


def differences(function: Callable[[Array], Array], count: int) -> Array:
    """The derivatives of a cheap, explicit function of `count` numbers at zero, one in each column.

    One step in a random direction shows whether it depends on them at all. The last call is at zero.
    """
    at_zero = function(np.zeros(count))
    try:
        if np.array_equal(function(DIFFERENCE_STEP * np.random.default_rng(0).standard_normal(count)), at_zero):
            return np.zeros((len(at_zero), count))
        return np.column_stack([function(step) - at_zero for step in DIFFERENCE_STEP * np.eye(count)]) / DIFFERENCE_STEP
    finally:
        function(np.zeros(count))


class Tangents(NamedTuple):
    """The changes of a solution along some directions.

    Attributes:
        values: One row for each direction.
        seconds: The CPU time that they added to the solve.
        failure: Why there are none, if so.
    """

    values: Array
    seconds: float
    failure: str | None = None


class _Differentiating:
    """A `StepSolver` that carries the changes of the state along. Whatever goes wrong with those, it still solves."""

    def __init__(self, system: System, mu: Array, directions: Array, known: Array | None) -> None:
        self._system, self._columns, self._known = system, directions.T, known if system.steps is None else None
        self.seconds, self.failure = 0.0, cast(str | None, None)
        self.state_changes = np.zeros((system.to_state.shape[0], len(directions)))
        if system.steps is not None:
            with self._attempt():
                self.state_changes = differences(lambda shift: system.take_up(mu + shift @ directions), len(directions))

    def __call__(self, start: Array, state: Array, step: int) -> Array:
        system = self._system
        w = system.solve_step(start, state, step) if self._known is None else system.to_state @ self._known
        if self.failure is None:
            with self._attempt():
                if self._known is not None:
                    system.residual(w)
                    system.factorise()
                loads, on_boundary = system.changes(w, self._columns, self.state_changes)
                change = -system.divide(loads)
                change[system.fixed] = on_boundary
                self.state_changes = system.advanced(self.state_changes, change)
                if not np.isfinite(change).all():
                    raise SolverError("its derivative is not finite")
        return w

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        began = time.thread_time()
        try:
            yield
        except Exception as error:  # UFL raises errors of many kinds for what it cannot differentiate.
            self.failure = f"the form could not be differentiated ({' '.join(str(error).split())[:120]})"
        self.seconds += time.thread_time() - began


def differentiated(system: System, mu: Array, directions: Array, known: Array | None = None) -> tuple[Array, Tangents]:
    """Solve, and differentiate the solution along each row of `directions`.

    Differentiating R(w; μ) = 0 gives (∂R/∂w) δw = −δR, so the solve's own factorisation serves every direction.

    Args:
        system: The equations.
        mu: A flat input.
        directions: Changes of it.
        known: Its solution, if that is stored. A steady one is then not solved for again.

    Returns:
        The flat solution, and its tangents.
    """
    solve_step, states, changes = _Differentiating(system, mu, directions, known), [], []
    for state in system.march(system.take_up(mu), solve_step):
        states.append(state)
        changes.append(system.from_state @ solve_step.state_changes)
    values = np.empty((0, 0)) if solve_step.failure else np.concatenate(changes).T
    return system.sample(states), Tangents(values, solve_step.seconds, solve_step.failure)
