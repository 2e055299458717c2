"""One Darcy solve on one core by each route, and generation with one worker and with two."""

import tempfile
import time

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.common import seconds_of, show
from lightning_dlrom import ProblemDataModule
from lightning_dlrom.fields import draw
from lightning_dlrom.problems import fd
from recipes.darcy import Darcy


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


if __name__ == "__main__":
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
