"""A problem's solver in worker processes. Only arrays come back from them."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import numpy as np
from tqdm.auto import tqdm

from lightning_dlrom.errors import InputError, SolverError, StorageError
from lightning_dlrom.executors import Workers
from lightning_dlrom.problems.base import Problem, Solver
from lightning_dlrom.spaces import Array, Space

T = TypeVar("T")


@lru_cache(maxsize=1)
def _solver(recipe: bytes) -> Solver:
    problem, backend, mesh_file = pickle.loads(recipe)  # Made by our own parent process, never read from a file.
    solver: Solver = problem.solver(backend, mesh_file)
    return solver


def _run(recipe: bytes, task: Callable[..., T], *args: Any) -> T:
    return task(_solver(recipe), *args)


def _describe(solver: Solver) -> tuple[Space, Space, str]:
    return solver.input_space, solver.output_space, solver.signature


def solve_each(solver: Solver, inputs: Array) -> tuple[Array, dict[int, str]]:
    """Solutions of all rows, and why each failed row did. A failed row is NaN."""
    outputs, failures = np.full((len(inputs), solver.output_space.size), np.nan), {}
    for row, mu in enumerate(inputs):
        try:
            solution = solver(mu)
        except InputError:
            raise
        except Exception as error:  # Users' solvers may raise anything, and the other samples must finish.
            failures[row] = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            continue
        if np.isfinite(solution).all():
            outputs[row] = solution
        else:
            failures[row] = "the solution is not finite"
    return outputs, failures


class SolverPool:
    """The forward map of a problem, on batches. Make one with `SolverPool.open`."""

    def __init__(self, executor: Executor, count: int, recipe: bytes) -> None:
        self._executor, self._recipe, self.count = executor, recipe, count
        # One request for each worker, so that they all build their solvers at the same time.
        described = [executor.submit(_run, recipe, _describe) for _ in range(count)]
        self.input_space, self.output_space, self.signature = described[0].result()

    @classmethod
    @contextmanager
    def open(
        cls, problem: Problem, backend: str, workers: Workers, mesh_file: Path | None = None
    ) -> Iterator["SolverPool"]:
        """Start the workers; leaving the context stops them."""
        try:
            with workers.start() as executor:
                yield cls(executor, workers.count, cloudpickle.dumps((problem, backend, mesh_file)))
        except BrokenExecutor as error:
            raise SolverError(
                "A solver worker died, from a crash in the solver or lack of memory. Finished solves are kept: "
                "run the same command again to go on, with fewer --data.workers if memory is short."
            ) from error

    def run(self, task: Callable[..., T], jobs: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        """Yield task(solver, *job) for each job as it finishes. Few jobs are held at a time."""
        pending: set[Future[T]] = set()
        try:
            for job in jobs:
                pending.add(self._executor.submit(_run, self._recipe, task, *job))
                if len(pending) > 2 * self.count:
                    done, pending = wait(pending, return_when=FIRST_COMPLETED)
                    yield from (future.result() for future in done)
            yield from (future.result() for future in pending)
        except StorageError:
            wait(pending)  # A worker that was killed while writing would leave its partial file on the full disk.
            raise

    def attempt(self, inputs: Array, label: str | None = None) -> tuple[Array, dict[int, str]]:
        """As `solve_each`, over all workers. With a label, progress is shown."""
        pieces = np.array_split(np.arange(len(inputs)), min(len(inputs), max(self.count, len(inputs) // 32)))
        outputs, failures = np.empty((len(inputs), self.output_space.size)), {}
        with tqdm(total=len(inputs), desc=label, unit="solve", disable=None if label else True, leave=False) as bar:
            for rows, (solved, failed) in self.run(_solve_rows, ((rows, inputs[rows]) for rows in pieces)):
                outputs[rows] = solved
                failures.update({int(rows[row]): reason for row, reason in failed.items()})
                bar.update(len(rows))
        return outputs, failures

    def __call__(self, inputs: Array, label: str | None = None) -> Array:
        """The solution for each row. Raises if any solve fails."""
        outputs, failures = self.attempt(inputs, label)
        if failures:
            raise SolverError(
                f"{len(failures)} of {len(inputs)} solves failed, the first with: {failures[min(failures)]}. "
                "Make the solver work on all inputs of its law, or narrow the law."
            )
        return outputs


def _solve_rows(solver: Solver, rows: Any, inputs: Array) -> tuple[Any, tuple[Array, dict[int, str]]]:
    return rows, solve_each(solver, inputs)
