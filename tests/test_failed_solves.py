"""Solves that exit, crash or hang are failed samples, and take no others with them."""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from lightning_dlrom import ArrayDataModule, ProblemDataModule
from lightning_dlrom.errors import SolverError
from lightning_dlrom.executors import LocalWorkers, Workers
from lightning_dlrom.fields import Uniform, draw
from lightning_dlrom.problems import PythonProblem, patience
from lightning_dlrom.spaces import Space
from tests.helpers import InProcess


def troubled(troubles):
    """A problem that misbehaves on given inputs. It is a local class, so workers need not import this module."""

    class Troubled(PythonProblem):
        def law(self):
            return {"a": Uniform(0, 1)}

        def output_space(self):
            return Space.grid(3)

        def solve(self, a):
            with Path("solves.log").open("a") as log:
                log.write(f"{a}\n")
            trouble = troubles.get(a, troubles.get("always"))
            actions = {
                "exit": sys.exit,
                "_exit": lambda: os._exit(0),
                "segfault": lambda: signal.raise_signal(signal.SIGSEGV),
                "killed": lambda: signal.raise_signal(signal.SIGKILL),
                "hang": lambda: time.sleep(1000),
                "none": lambda: None,
                "masked": lambda: np.ma.masked_less(np.arange(3.0), 1),
            }
            return actions[trouble]() if trouble else np.full(3, a)

    return Troubled()


INPUTS = draw(Uniform(0, 1).sampler(Space.parameters(["a"])), 0, range(128))[:, 0].tolist()


def solves():
    """The samples solved since the last call."""
    log = Path("solves.log")
    found = sorted(INPUTS.index(float(a)) for a in log.read_text().split()) if log.exists() else []
    log.unlink(missing_ok=True)
    return found


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(patience, "LONGEST_PAUSE", 1.5)
    monkeypatch.setattr(patience, "SHORTEST_PAUSE", 1.5)
    monkeypatch.setattr(patience, "TRIAL_SECONDS", (1.5, 3.0, 6.0))


def test_each_kind_of_failure_is_named_recorded_and_blamed_on_its_own_sample(impatient):
    kinds = {10: "exit", 20: "segfault", 21: "_exit", 30: "hang", 40: "killed", 50: "none", 55: "masked"}
    problem = troubled({INPUTS[index]: kind for index, kind in kinds.items()})
    data = ProblemDataModule(problem, 60, "cache", workers=2)
    with pytest.raises(SolverError, match="7 of 60 solves") as error:
        data.generate()
    assert (solves(), data.n_solves) == (list(range(60)), 60)
    for index, words in {10: "sys.exit()", 20: "SIGSEGV", 21: "exit status 0", 30: "hang", 40: "memory"}.items():
        (line,) = [
            line for line in str(error.value).splitlines() if f"Sample {index} (a = {INPUTS[index]:.6g})" in line
        ]
        assert words in line

    (folder,) = Path("cache").glob("*/set.h5")
    with pytest.raises(SolverError, match="7 of 60 solves"):
        ArrayDataModule(snapshots=folder).load()
    snapshots = ProblemDataModule(problem, 60, "cache", workers=1, skip_failed=True).load()
    assert solves() == [40]
    assert snapshots.failed_inputs[:, 0].tolist() == [INPUTS[index] for index in kinds]
    assert snapshots.outputs.rows[:, 0].tolist() == [INPUTS[index] for index in range(60) if index not in kinds]


def test_a_hang_in_the_very_first_solve_is_found(impatient):
    data = ProblemDataModule(troubled({INPUTS[0]: "hang"}), 10, "cache", workers=1, skip_failed=True)
    store = data.generate()
    assert {index: failure.kind for index, failure in store.failures().items()} == {0: "hang"}
    assert store.indices.tolist() == list(range(1, 10))


def test_solves_outside_a_set_survive_crashes_and_obey_a_given_limit():
    data = ProblemDataModule(troubled({0.25: "segfault", 0.75: "hang"}), workers=1, solve_timeout=1.0)
    with data.solver() as pool:
        outputs, failures = pool.attempt(np.array([[0.1], [0.2], [0.25], [0.5], [0.75], [0.9]]))
    assert np.array_equal(outputs[:, 0], [0.1, 0.2, np.nan, 0.5, np.nan, 0.9], equal_nan=True)
    assert sorted(failures) == [2, 4]


def test_workers_that_cannot_be_replaced_interrupt_their_own_hangs():
    class Shared(Workers):
        count, start = 1, LocalWorkers(1).start

    with ProblemDataModule(troubled({0.75: "hang"}), workers=Shared(), solve_timeout=0.5).solver() as pool:
        outputs, failures = pool.attempt(np.array([[0.1], [0.75], [0.9]]))
    assert (outputs[[0, 2], 0].tolist(), list(failures)) == ([0.1, 0.9], [1])


@pytest.mark.parametrize(("skip_failed", "count"), [(False, 10), (True, 32)])
def test_a_solver_that_always_fails_is_stopped_early(skip_failed, count):
    data = ProblemDataModule(troubled({"always": "none"}), 2000, "cache", workers=InProcess(), skip_failed=skip_failed)
    with pytest.raises(SolverError, match=r"first solves all failed(.|\n)*returned None"):
        data.load()
    assert len(solves()) == count
    with data.solver() as pool, pytest.raises(SolverError, match="10 of 10 solves"):
        pool(np.ones((500, 1)))


def test_failures_are_tried_again_unless_they_are_to_be_skipped():
    problem = troubled({INPUTS[index]: "exit" for index in range(3, 18)})
    options = {"n_snapshots": 20, "cache_dir": "cache", "workers": InProcess()}
    ProblemDataModule(problem, skip_failed=True, **options).load()
    assert len(solves()) == 20
    with pytest.raises(SolverError, match="15 of 20"):
        ProblemDataModule(problem, **options).load()
    assert solves() == list(range(3, 18))

    (old,) = Path("cache").glob("*/set.h5")
    mended = ProblemDataModule(troubled({}), skip_failed=True, adopt=old.parent, **options).load()
    assert (len(mended.inputs.rows), mended.failed_inputs) == (20, None)


def test_the_limit_follows_the_solves_and_allows_for_compiling():
    limit = patience.Patience()
    assert limit.limit == np.inf
    limit.learn(40.0, is_first=True)
    limit.learn(0.001, is_first=False)
    assert 2 * 40 < limit.limit < 10 * 40
    limit.learn(3600.0, is_first=False)
    assert limit.limit > 10 * 3600
