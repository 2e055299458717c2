"""What every Firedrake solver has, however it solves: mesh, inputs, solution, and what is derived from them."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lightning_dlrom.errors import InputError
from lightning_dlrom.problems.base import Solver, call_with
from lightning_dlrom.problems.firedrake.clock import Clock
from lightning_dlrom.problems.firedrake.derived import Derived
from lightning_dlrom.problems.firedrake.inputs import Inputs
from lightning_dlrom.problems.firedrake.motion import Motion
from lightning_dlrom.problems.firedrake.spaces import Layout, mesh_from_file
from lightning_dlrom.problems.firedrake.statement import Equation, Evolution, hook
from lightning_dlrom.problems.lazy import fd
from lightning_dlrom.spaces import POINTS, Array


class Setting(Solver):
    """Functions and Constants that each sample is written into.

    Args:
        problem: The equation.
        mesh_file: A mesh in place of the problem's own.
        timing: The time steps, if it depends on time.

    Attributes:
        u: The solution, or one state of it.
        layout: That of u.
    """

    takes_whole_processes = False

    def __init__(self, problem: Equation, mesh_file: Path | None, timing: Evolution | None = None) -> None:
        self.problem, self.clock = problem, None if timing is None else Clock(timing)
        mesh = problem.mesh() if mesh_file is None else mesh_from_file(mesh_file)
        if mesh.comm.size > 1:
            raise InputError("Each worker solves alone. Under MPI, build the mesh with comm=fd.COMM_SELF.")
        self.inputs = Inputs(problem, mesh, self.clock, self.takes_whole_processes)
        self.layout = Layout(problem.output_space(mesh), problem.norm)
        self.u = fd.Function(self.layout.function_space)
        self.input_space, self.output_space = self.inputs.space, self._over_time(self.layout.space)

        moves = hook(problem, "mesh_motion")
        self.motion = None if moves is None else Motion(mesh, self.call(moves, mesh))

    @cached_property
    def _derived(self) -> dict[str, Derived]:
        """Made on first use, on the reference mesh: no solve depends on them, or stops for a fault in them."""
        if self.motion is not None:
            self.motion.rest()
        derives = hook(self.problem, "derived")
        given = {} if derives is None else self.call(derives, self.u)
        if not isinstance(given, dict) or POINTS in given:
            raise InputError(f"derived must return a dict of UFL by name, and {POINTS!r} is kept for the moved mesh.")
        derived = {name: Derived(name, each, self.u) for name, each in given.items()}
        self.derived_spaces = {name: self._over_time(each.space) for name, each in derived.items()}
        self.derived_signature = " ".join(each.signature for each in derived.values())
        if self.motion is not None:
            self.derived_spaces[POINTS] = self.motion.layout.space
        return derived

    def _over_time(self, space: Any) -> Any:
        return space if self.clock is None else space.over(self.clock.times)

    def call(self, method: Any, *fixed: Any) -> Any:
        """Call one of the problem's methods with the inputs that it names."""
        time = fd.Constant(0.0) if self.clock is None else self.clock.t
        return call_with(method, fixed, self.inputs.symbols, t=time)

    def write(self, mu: Array, steps_taken: int = 0) -> None:
        """Take up an input, on its own mesh."""
        if self.clock is not None:
            self.clock.set(steps_taken)
        self.inputs.write(mu)
        if self.motion is not None:
            self.motion.move()

    def set_time(self, mu: Array, steps_taken: int) -> None:
        """Stand at the time after so many steps, if there is a time."""
        if self.clock is not None:
            self.clock.set(steps_taken)
            self.inputs.write(mu, only_processes=True)

    def derive(self, mu: Array, u: Array) -> dict[str, Array]:
        values: dict[str, list[Array]] = {name: [] for name in self._derived}
        saved = [0] if self.clock is None else self.clock.saved
        self.write(mu)
        for steps_taken, state in zip(saved, u.reshape(len(saved), -1), strict=True):
            self.set_time(mu, steps_taken)
            self.layout.write(self.u, state)
            for name, each in self._derived.items():
                values[name].append(each.evaluate())
        points = {} if self.motion is None else {POINTS: self.motion.layout.read(self.motion.coordinates)}
        return {**{name: np.concatenate(states) for name, states in values.items()}, **points}


class OwnSolve(Setting):
    """Solves by the problem's own method `solve`."""

    takes_whole_processes = True

    def __call__(self, mu: Array) -> Array:
        self.write(mu)
        space, count = self.layout.function_space, 1 if self.clock is None else len(self.clock.saved)
        result = self.call(hook(self.problem, "solve"), space)
        # Each state is read as it comes, so a generator may yield the same Function each time.
        states = [self._read(state) for state in ([result] if self.clock is None else result)]
        if len(states) != count:
            raise InputError(f"solve must yield one state for each of the {count} saved times, not {len(states)}.")
        if isinstance(result, list | tuple) and len(set(map(id, result))) < count:
            raise InputError("solve returned one Function for several times. Yield each state, or list copies.")
        return np.concatenate(states)

    def _read(self, state: Any) -> Array:
        if not isinstance(state, fd.Function) or state.function_space() != self.layout.function_space:
            raise InputError(f"solve(self, space, ...) must give a Function in that space, not {state!r}.")
        return self.layout.read(state)
