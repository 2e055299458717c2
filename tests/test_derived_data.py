"""Derived outputs as data: from the problem's hook to the snapshots."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from lightning_dlrom import ProblemDataModule
from lightning_dlrom.errors import InputError, SolverError
from lightning_dlrom.fields import Uniform
from lightning_dlrom.problems import PythonProblem
from lightning_dlrom.spaces import Space
from tests.helpers import InProcess, command

X = np.linspace(0, 1, 21)


class Rod(PythonProblem):
    """−k u″ = f with u = 0 at both ends."""

    def law(self):
        return {"k": Uniform(1.0, 2.0), "f": Uniform(1.0, 3.0)}

    def output_space(self):
        return Space.grid(len(X))

    def solve(self, k, f):
        return f / (2 * k) * X * (1 - X)


class RodWithFlux(Rod):
    def derived(self, u, k):
        return {"peak": u.max(), "flux": (-k * np.diff(u) / np.diff(X), Space.finite_volumes(len(X) - 1))}


def data_of(problem, count=40, **options):
    return ProblemDataModule(problem, count, "cache", **{"workers": InProcess(), **options})


def with_derived(function, **members):
    return type("Rod", (Rod,), {"__module__": __name__, "derived": function, **members})()


def test_derived_outputs_are_those_of_the_exact_solution():
    snapshots = data_of(RodWithFlux()).load()
    rows = np.arange(40)
    k, f = snapshots.inputs.take(rows).T
    assert np.allclose(snapshots.derived["peak"].take(rows)[:, 0], f / (8 * k))
    assert np.allclose(snapshots.derived["flux"].take(rows), np.outer(f, (X[1:] + X[:-1]) / 2 - 0.5))
    assert [side.space.element for side in snapshots.derived.values()] == ["parameters", "DG0"]
    assert data_of(Rod()).load().derived == {}


def test_adding_and_editing_derived_costs_no_solves():
    first = data_of(Rod())
    first.load()
    for factor, function in ((1, lambda self, u: {"peak": u.max()}), (2, lambda self, u: {"peak": 2 * u.max()})):
        data = data_of(with_derived(function))
        snapshots = data.load()
        assert (data.n_solves, snapshots.origin["id"]) == (0, first.load().origin["id"])
        assert np.allclose(snapshots.derived["peak"].rows[:, 0], factor * snapshots.outputs.rows.max(axis=1))


def test_derived_outputs_follow_new_splits_screening_and_pickling():
    def solve(self, k, f):
        return Rod.solve(self, k, f) * (1e12 if k > 1.97 else 1)

    snapshots = data_of(with_derived(RodWithFlux.derived, solve=solve), 100, skip_failed=True).load()
    assert snapshots.origin["n_failed"] > 0
    fewer = snapshots.with_splits(train=snapshots.inputs.splits["train"][:5])
    for each in (snapshots, fewer, pickle.loads(pickle.dumps(fewer))):
        peaks, solutions = (next(side.blocks("train")) for side in (each.derived["peak"], each.outputs))
        assert np.array_equal(peaks[:, 0], solutions.max(axis=1))


def test_a_number_for_each_time_is_a_trajectory():
    times = np.array([0.0, 0.5, 2.0])
    problem = with_derived(
        lambda self, u: {"peak": u.max(axis=1)},
        output_space=lambda self: Space.grid(len(X)).over(times),
        solve=lambda self, k, f: np.outer(times, Rod.solve(self, k, f)),
    )
    space = data_of(problem).load().derived["peak"].space
    assert (space.shape, list(space.times), list(space.fields)) == ((3, 1), list(times), ["peak"])


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda self, u: u.max(), InputError, "must return a dict"),
        (lambda self, u: {"slope": np.diff(u)}, InputError, r"shape \(20,\) for 'slope'.*\(array, Space\)"),
        (lambda self, u: {"slope": (np.diff(u), Space.grid(21))}, InputError, "space's shape"),
        (lambda self, u, k: {"q": np.nan if k > 1.5 else k}, SolverError, "'q' is NaN"),
        (lambda self, u, k: {"high" if k > 1.5 else "low": k}, SolverError, "same names"),
        (lambda self, u: {"q": u[99]}, SolverError, "raised IndexError.*no solves"),
    ],
)
def test_a_faulty_hook_is_named(function, error, message):
    with pytest.raises(error, match=message):
        data_of(with_derived(function)).load()


def _doubled(solver, rows, labels):
    return os.getpid(), 2 * rows, labels, solver.output_space.size


def test_apply_spreads_rows_over_the_workers_in_order(monkeypatch):
    rows = np.arange(22.0).reshape(11, 2)
    with data_of(Rod(), workers=2).solver() as pool:
        assert [len(block[1]) for block in pool.apply(_doubled, rows, np.arange(11))] == [6, 5]
        monkeypatch.setattr("lightning_dlrom.problems.pool.APPLY_VALUES", 6)
        workers, doubled, labels, sizes = zip(*pool.apply(_doubled, rows, np.arange(11)), strict=True)
        assert pool.n_solves == 0
    assert np.array_equal(np.concatenate(doubled), 2 * rows)
    assert np.array_equal(np.concatenate(labels), np.arange(11))
    assert (len(workers), len(set(workers) - {os.getpid()}), set(sizes)) == (6, 2, {21})


SCRIPT = """
import functools
import numpy as np
from lightning_dlrom import ProblemDataModule
from lightning_dlrom.fields import Uniform
from lightning_dlrom.problems import PythonProblem
from lightning_dlrom.spaces import Space

grid = functools.cache(np.linspace)

@functools.cache
def power(n):
    return 1.0 if n == 0 else grid(0, 1, 4) * power(n - 1)

@functools.cache
def stream():
    return (x for x in ())  # No pickle takes it.

class Line(PythonProblem):
    def law(self):
        return Uniform(1, 2)

    @functools.lru_cache(maxsize=1)
    def output_space(self):
        return Space.grid(4)

    @functools.cached_property
    def shape(self):
        return power(2)

    def solve(self, mu):
        return mu * self.shape + len(list(stream()))

    def derived(self, u):
        return {"end": u @ power(1)}

if __name__ == "__main__":
    stream(), power(3)
    snapshots = ProblemDataModule(Line(), 20, "cache", workers=1).load()
    print(*np.unique((snapshots.derived["end"].rows / snapshots.inputs.rows).round(9)))
"""


def test_a_script_may_cache_functions_methods_and_properties():
    Path("line.py").write_text(SCRIPT)
    assert float(command("line.py").stdout) == pytest.approx(4 / 3)
