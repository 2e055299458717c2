"""A solver's discrete equations, for those who want more of it than solutions: tangents, and projections."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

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
    def changes(self, w: Array, directions: Array, state_changes: Array | None) -> tuple[Array, Array]:
        """What changes with the input while the free entries of w stay.

        Args:
            w: The present solution.
            directions: Changes of the input, one in each column.
            state_changes: Those of the state before the step.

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
        w = np.zeros(self.stages * len(state))
        for step in range(self.steps.saved[-1]):
            if step in self.steps.saved:
                yield state
            self.begin_step(step, state)
            w = solve_step(w, state, step)
            state = self.advanced(state, w)
        yield state

    def sample(self, states: Iterator[Array]) -> Array:
        """Saved states as one flat sample."""
        return np.concatenate([self.from_state @ state for state in states])


def differences(function: Callable[[Array], Array], count: int) -> Array:
    """The derivatives of a cheap, explicit function of `count` numbers at zero, one in each column.

    One step in a random direction shows whether it depends on them at all. The last call is at zero.
    """
    probe = function(DIFFERENCE_STEP * np.random.default_rng(0).standard_normal(count))
    at_zero = function(np.zeros(count))
    if np.array_equal(probe, at_zero):
        return np.zeros((len(at_zero), count))
    moved = np.column_stack([function(step) for step in DIFFERENCE_STEP * np.eye(count)])
    return (moved - function(np.zeros(count))[:, None]) / DIFFERENCE_STEP


class Differentiated(NamedTuple):
    """A solution, its tangents with one row for each direction, and the CPU seconds that those added."""

    solution: Array
    tangents: Array
    seconds: float


def differentiated(system: System, mu: Array, directions: Array, known: Array | None = None) -> Differentiated:
    """Solve, and differentiate the solution along each row of `directions`.

    Differentiating R(w; μ) = 0 gives (∂R/∂w) δw = −δR, so the solve's own factorisation serves every direction.

    Args:
        system: The equations.
        mu: A flat input.
        directions: Changes of it.
        known: Its solution, if that is stored. A steady one is then not solved for again.
    """
    began, columns = time.process_time(), directions.T
    state_changes = None
    if system.steps is not None:
        state_changes = differences(lambda shift: system.take_up(mu + columns @ shift), len(directions))
    seconds = time.process_time() - began

    def solve_step(start: Array, state: Array, step: int) -> Array:
        nonlocal state_changes, seconds
        is_known = known is not None and system.steps is None
        w = system.to_state @ known if is_known else system.solve_step(start, state, step)
        began = time.process_time()
        if is_known:
            system.residual(w)
            system.factorise()
        loads, on_boundary = system.changes(w, columns, state_changes)
        change = -system.divide(loads)
        change[system.fixed] = on_boundary
        state_changes = system.advanced(state_changes, change)  # type: ignore[arg-type]
        seconds += time.process_time() - began
        return w

    states, tangents = [], []
    for state in system.march(system.take_up(mu), solve_step):
        states.append(state)
        tangents.append(system.from_state @ state_changes)
    return Differentiated(system.sample(iter(states)), np.concatenate(tangents).T, seconds)
