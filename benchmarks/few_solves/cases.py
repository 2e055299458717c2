"""A fit from nothing, on one core, and its errors on further true solves."""

import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from benchmarks.common import configured, timed_fit
from benchmarks.few_solves.unseen import PROBLEMS
from benchmarks.peers import Predictor
from lightning_dlrom import DLROM, ProblemDataModule
from lightning_dlrom.assessment.errors import measure_fields, on_arrays
from lightning_dlrom.executors import Workers
from lightning_dlrom.problems import Problem, fd
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.spaces import POINTS
from lightning_dlrom.surrogate import Surrogate


class ThisProcess(Workers):
    """Solves in a thread, so that this process's CPU time counts everything."""

    count = 1

    @contextmanager
    def start(self) -> Iterator[Executor]:
        with ThreadPoolExecutor(1) as pool:
            yield pool


@dataclass(frozen=True)
class Fitted:
    """A default fit, its data, and the CPU seconds of its solves and of all of it."""

    rom: Surrogate
    data: ProblemDataModule
    solve_seconds: float
    seconds: float

    @property
    def teacher(self) -> str:
        """Which one it took."""
        choice = self.data.load().choices.get("teacher")
        return "none" if choice is None else choice.value


@dataclass(frozen=True)
class Case:
    """A recipe with its options, or the name of an unseen problem.

    Attributes:
        tests: How many further solves measure the errors. A small set's own test split is too few for that.
    """

    line: str
    tests: int = 100

    @cached_property
    def problem(self) -> Problem:
        fd.Constant  # noqa: B018 (Firedrake must be imported in the main thread)
        return PROBLEMS[self.line]() if self.line in PROBLEMS else configured(self.line)[1].problem

    @cached_property
    def test_set(self) -> Snapshots:
        """Drawn with another seed."""
        options: dict[str, Any] = {"seed": 1, "teacher": "none", "symmetries": False, "workers": ThisProcess()}
        return ProblemDataModule(self.problem, self.tests, **options).load().with_splits(test=np.arange(self.tests))

    def fitted(self, solves: int, **options: Any) -> Fitted:
        """The kernels of the test set's solves are compiled by then, and do not count."""
        _ = self.test_set
        with tempfile.TemporaryDirectory() as cache:
            start, model = time.process_time(), DLROM()
            data = ProblemDataModule(self.problem, solves, cache, workers=ThisProcess(), **options)
            with data.working():
                data.load()
                solved = time.process_time() - start
                torch.manual_seed(0)
                timed_fit(model, data)
            return Fitted(model.surrogate(), data, solved, time.process_time() - start)

    def errors(self, predict: Predictor, derived: str | None = None) -> dict[str, float]:
        """The mean relative error in per cent, by field. Where shapes vary, it is on each sample's own."""
        pairs = self.test_set if derived is None else replace(self.test_set, outputs=self.test_set.derived[derived])
        found = measure_fields(pairs, "test", {"rom": lambda mu, u: predict(mu).reshape(u.shape)})["rom"]
        return {name: 100 * figures["relative"] for name, figures in found.items()}

    def all_errors(self, rom: Surrogate) -> dict[str, float]:
        """Those of the solution's fields and of the derived outputs."""
        errors = self.errors(on_arrays(rom.network))
        for name in rom.derived.keys() - {POINTS}:
            errors[name] = max(self.errors(on_arrays(rom.derived[name].network), name).values())
        return errors
