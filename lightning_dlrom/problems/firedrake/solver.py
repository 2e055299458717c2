"""Solves a `FiredrakeProblem` many times, building its forms and solvers once."""

from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np

from lightning_dlrom.errors import InputError, SolverError
from lightning_dlrom.problems.base import Solver, call_with
from lightning_dlrom.problems.firedrake.singular import NullSpace, SingularSystem
from lightning_dlrom.problems.firedrake.spaces import Layout, mesh_from_file
from lightning_dlrom.problems.firedrake.statement import Equation, Evolution
from lightning_dlrom.problems.firedrake.steps import DirectStep, NewtonStep
from lightning_dlrom.problems.lazy import fd
from lightning_dlrom.spaces import Array

# A system that stays singular at inputs and states of all these sizes and signs is so by its form.
# They reach past the thresholds at which a coefficient may switch on, and below strains that invert a cell.
TRIAL_INPUTS = (1.0, -1.0, 30.0, -30.0)
TRIAL_STATES = (1e-3, 1.0)


class FiredrakeSolver(Solver):
    """The problem's forms, with Functions and Constants that each sample is written into.

    Args:
        problem: The equation.
        mesh_file: A mesh in place of the problem's own.
        timing: The time steps, if it depends on time.
    """

    def __init__(self, problem: Equation, mesh_file: Path | None, timing: Evolution | None = None) -> None:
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

        self._timing = timing
        if timing is not None:
            if timing.steps % timing.saved:
                raise InputError(f"saved = {timing.saved} must divide steps = {timing.steps}.")
            self._previous = fd.Function(space)
            rate = (self._u - self._previous) * fd.Constant(timing.steps / timing.end_time)
            form += call_with(timing.time_term, (rate, v), self._inputs, t=self._t)
            self._initial = call_with(timing.initial_condition, (space,), self._inputs)
            self.output_space = self.output_space.over(timing.end_time * np.arange(1, timing.saved + 1) / timing.saved)

        self.signature = form.signature()
        jacobian = expand_derivatives(fd.derivative(form, self._u))
        self._step: DirectStep | NewtonStep
        self._write(_generic(self.input_space.size))
        if problem.solver_parameters is None and self._u not in jacobian.coefficients():
            self._step = DirectStep(form, jacobian, self._u, conditions, self._output, self._t)
        else:
            self._step = NewtonStep(form, jacobian, self._u, conditions, self._output, problem.solver_parameters)
        self._can_be_regular = False

    def __call__(self, mu: Array) -> Array:
        try:
            return self._solve(mu)
        except (SingularSystem, fd.ConvergenceError) as error:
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
        noise = _generic(len(mu))
        inputs = [mu, *(size * noise * scale for size in TRIAL_INPUTS for scale in (1, np.abs(mu)))]
        for trial, state in product(inputs, TRIAL_STATES):
            with suppress(SolverError):  # A matrix that is not finite tells nothing.
                self._can_be_regular = self._can_be_regular or self._null_space(trial, state) is None
        return not self._can_be_regular

    def _null_space(self, mu: Array, state: float) -> NullSpace | None:
        """That of the Jacobian at an input, and at a solution of the given size."""
        self._write(mu)
        self._output.write(self._u, state * _generic(self._output.space.size))
        return self._step.jacobian.null_space()

    def _write(self, mu: Array) -> None:
        for (name, target), values in zip(self._inputs.items(), np.split(mu, self._ends), strict=True):
            if name in self._layouts:
                self._layouts[name].write(target, values)
            else:
                target.assign(values[0])

    def _solve(self, mu: Array) -> Array:
        self._write(mu)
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


def _generic(size: int) -> Array:
    """Values near 1 with no pattern, the same in every worker."""
    return np.random.default_rng(0).uniform(0.5, 1.5, size)
