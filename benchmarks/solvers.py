"""A solve on one core by each route, generation with one worker and with two, and the recipes beside plain loops."""

import argparse
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.common import configured, seconds_of, show
from lightning_dlrom import ProblemDataModule
from lightning_dlrom.fields import draw
from lightning_dlrom.problems import TimeDependentProblem, fd
from lightning_dlrom.problems.firedrake.clock import irksome
from lightning_dlrom.spaces import Array
from recipes.darcy import Darcy

# Each recipe with its options, and the number of samples that are timed.
RECIPES = {"flow": 20, "flow --preset cavity": 20, "beam": 20, "beam --preset 3d": 4, "wave": 4, "helmholtz": 20}
MOST_LOAD_STEPS = 16


def plain_loop(inputs: np.ndarray):
    """Firedrake's `solve` called afresh for each sample, as a first script would."""
    space = fd.FunctionSpace(Darcy().mesh(), "CG", 1)
    mu, u, trial, test = fd.Function(space), fd.Function(space), fd.TrialFunction(space), fd.TestFunction(space)
    form, conditions = Darcy().residual(trial, test, mu), Darcy().boundary_conditions(space)
    equation = fd.lhs(form) == fd.rhs(form)

    def loop() -> None:
        for row in inputs:
            mu.dat.data[:] = row
            fd.solve(equation, u, bcs=conditions)

    return loop


def generation_seconds(backend: str, workers: int) -> tuple[float, float]:
    """To generate and store 5000 snapshots: with starting the workers, and without."""
    with tempfile.TemporaryDirectory() as cache:
        data, start = ProblemDataModule(Darcy(), 5000, cache, backend, workers), time.perf_counter()
        with data.solver() as pool:
            pool(np.zeros((64, pool.input_space.size)))
            ready = time.perf_counter()
            data.generate()
            done = time.perf_counter()
        return done - start, done - ready


def plain_solve(problem: Any, steps: int) -> Callable[[Array], Array]:
    """A steady problem by Firedrake's `solve` with its default options, from zero and in equal steps of the load."""
    setting = problem.solver("firedrake")  # Only to write inputs and read solutions.
    u, space = setting.u, setting.layout.function_space
    form = setting.call(problem.residual, u, fd.TestFunction(space))
    conditions = setting.call(problem.boundary_conditions, space)
    nullspace = problem.nullspace(space) if getattr(problem, "nullspace", None) else None

    def solve(mu: Array) -> Array:
        setting.write(mu)
        u.zero()
        for step in range(1, steps + 1):
            if steps > 1:
                setting.inputs.symbols["load"].assign(mu[setting.input_space.field("load").dofs].item() * step / steps)
            fd.solve(form == 0, u, bcs=conditions, nullspace=nullspace)
        return setting.layout.read(u)

    return solve


def plain_steps(problem: Any) -> Callable[[Array], Array]:
    """The wave by Irksome's `TimeStepper`, which is built once and told that the equations are linear."""
    setting = problem.solver("firedrake")
    u, space, clock = setting.u, setting.layout.function_space, setting.clock
    v, linear = fd.TestFunction(space), {"snes_type": "ksponly"}
    form = problem.time_term(irksome().Dt(u), v) + setting.call(problem.residual, u, v)
    conditions, scheme = problem.boundary_conditions(space), irksome().GaussLegendre(2)
    stepper = irksome().TimeStepper(
        form, scheme, clock.t, fd.Constant(clock.dt), u, bcs=conditions, solver_parameters=linear
    )

    def solve(mu: Array) -> Array:
        setting.write(mu)
        u.zero()
        states = [setting.layout.read(u)]
        for step in range(clock.steps):
            setting.set_time(mu, step)
            stepper.advance()
            states.append(setting.layout.read(u))
        return np.concatenate(states)

    return solve


def timed(solve: Callable[[Array], Array], inputs: Array) -> tuple[float, Array]:
    """The processor's milliseconds for a solve, once its kernels are compiled, and the solutions."""
    solve(inputs[0])
    start = time.process_time()
    solutions = np.array([solve(mu) for mu in inputs])
    return 1e3 * (time.process_time() - start) / len(inputs), solutions


def timed_plain(problem: Any, inputs: Array) -> tuple[int, float, Array]:
    """The fewest load steps with which a plain loop solves all inputs, and then what `timed` gives."""
    if isinstance(problem, TimeDependentProblem):
        return 1, *timed(plain_steps(problem), inputs)
    for steps in range(1, MOST_LOAD_STEPS):
        with suppress(fd.ConvergenceError):
            return steps, *timed(plain_solve(problem, steps), inputs)
    return MOST_LOAD_STEPS, *timed(plain_solve(problem, MOST_LOAD_STEPS), inputs)


def recipes() -> None:
    """Each recipe by our path and by a plain loop."""
    rows = []
    for line, count in RECIPES.items():
        problem = configured(line)[1].problem
        solver = problem.solver("firedrake")
        inputs = draw(problem.joint_law().sampler(solver.input_space), 0, range(count))
        with threadpool_limits(1):
            (steps, theirs, expected), (ours, found) = timed_plain(problem, inputs), timed(solver, inputs)
        # The first field alone, since the level of a cavity's pressure is free.
        dofs = solver.output_space.field().dofs
        difference = np.abs(found - expected)[:, dofs].max() / np.abs(expected[:, dofs]).max()
        rows.append([line, solver.layout.space.size, steps, theirs, ours, theirs / ours, difference])
    show("recipes", ["", "dofs", "load steps", "plain loop ms", "ours ms", "times faster", "difference"], rows)


def darcy() -> None:
    """Darcy by each route, and with one worker and with two."""
    solvers = {name: Darcy().solver(name) for name in ("firedrake", "embedded")}
    inputs = draw(Darcy().law().sampler(solvers["embedded"].input_space), 0, range(50))
    with threadpool_limits(1):
        times = {"solve() in a loop": seconds_of(plain_loop(inputs), 3) / 50}
        times |= {
            name: seconds_of(lambda s=solver: [s(mu) for mu in inputs], 2) / 50 for name, solver in solvers.items()
        }
    show(
        "solvers",
        ["", "ms", "times faster"],
        [[name, 1e3 * t, times["solve() in a loop"] / t] for name, t in times.items()],
    )
    rows = []
    for backend in solvers:
        one, two = (np.median([generation_seconds(backend, workers) for _ in range(3)], axis=0) for workers in (1, 2))
        rows.append([backend, one[1], two[1], one[1] / two[1], one[0] / two[0]])
    show("workers", ["", "1 worker s", "2 workers s", "ratio", "with start-up"], rows)


if __name__ == "__main__":
    parts = {"darcy": darcy, "recipes": recipes}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="by default both")
    chosen = parser.parse_args().part
    for name in [chosen] if chosen else parts:
        parts[name]()
