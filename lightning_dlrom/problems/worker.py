"""What runs in a worker process: it builds the solver once, and solves batches of samples."""

import io
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from math import inf
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import numpy as np

from lightning_dlrom.errors import InputError, SolverError, StorageError
from lightning_dlrom.problems.base import Problem, Solver, as_solution
from lightning_dlrom.problems.failures import Failure
from lightning_dlrom.problems.identity.code import UserCode
from lightning_dlrom.problems.identity.fingerprint import fingerprint
from lightning_dlrom.problems.identity.watch import Observation, Watch, content_digest
from lightning_dlrom.problems.system import Tangents
from lightning_dlrom.spaces import Array, Indices, Space

# Characters of an error's message that are kept: a few lines.
LONGEST_REASON = 400

T = TypeVar("T")

_CACHED_FUNCTION: Any = type(lru_cache(abs))


@dataclass(frozen=True)
class Recipe:
    """All that a worker needs to build a solver.

    Attributes:
        problem: The pickled problem. Our own parent process made it; it is never read from a user's file.
        made: When. So a worker that serves several pools looks at the files afresh for each.
    """

    problem: bytes
    backend: str
    mesh_file: Path | None
    user: UserCode
    made: float

    @classmethod
    def of(cls, problem: Problem, backend: str, mesh_file: Path | None) -> "Recipe":
        """The recipe for a problem as it is now."""
        image = io.BytesIO()
        try:
            _Pickler(image).dump(problem)
        except (pickle.PicklingError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"{type(problem).__name__} cannot be sent to the solver workers: {error}. Make that object inside the "
                "method that uses it, or in a function with @functools.cache."
            ) from error
        return cls(image.getvalue(), backend, mesh_file, UserCode.of(type(problem)), time.time())


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also sends what `functools` caches in a script, which a worker could not import by name. It is sent empty."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, _CACHED_FUNCTION) and not _is_importable(obj):
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        if isinstance(obj, cached_property):  # It holds a lock.
            return cached_property, (obj.func,), {"attrname": obj.attrname}
        return super().reducer_override(obj)


def _is_importable(function: Any) -> bool:
    """Whether a worker finds this very function under its module and name."""
    found = sys.modules.get(function.__module__)
    for name in getattr(function, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is function and function.__module__ != "__main__"


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


@dataclass
class Description:
    """What the main process learns of a solver: its spaces, its parts as in `Fingerprint`, and what it has read.

    Attributes:
        has_system: Whether it can show its equations, and so give tangents.
    """

    input_space: Space
    output_space: Space
    parts: dict[str, str]
    observations: list[Observation]
    has_system: bool


@dataclass
class Outcome:
    """How one solve ended.

    Attributes:
        result: The solution, or why there is none. None once the solution has been stored.
        seconds: How long it took.
        is_first: Whether it was its worker's first.
        tangents: If they were asked for, and until they have been stored.
    """

    result: Array | Failure | None
    seconds: float = 0.0
    is_first: bool = False
    tangents: Tangents | None = None


@dataclass
class Batch:
    """Samples that one worker solves in turn.

    Attributes:
        indices: Their numbers.
        inputs: One row for each.
        outcomes: Those of the samples that have been tried so far.
        observations: What the solver was seen to read meanwhile.
        directions: For the samples that are to get tangents, the changes of the input.
    """

    indices: Indices
    inputs: Array
    outcomes: list[Outcome] = field(default_factory=list)
    observations: list[Observation] = field(default_factory=list)
    directions: dict[int, Array] = field(default_factory=dict)

    @property
    def failures(self) -> dict[int, Failure]:
        """By sample."""
        pairs = zip(self.indices.tolist(), self.outcomes, strict=False)
        return {index: outcome.result for index, outcome in pairs if isinstance(outcome.result, Failure)}

    @property
    def solved(self) -> Indices:
        """The rows that gave a solution."""
        return np.flatnonzero([not isinstance(outcome.result, Failure) for outcome in self.outcomes])

    @property
    def outputs(self) -> Array:
        """The solutions of those rows."""
        return np.array([self.outcomes[row].result for row in self.solved])


class _Worker:
    """A solver, with what is known about it."""

    def __init__(self, recipe: Recipe) -> None:
        self.watch, self.has_solved = Watch(recipe.user), False
        try:
            with self.watch.watching():
                problem = pickle.loads(recipe.problem)
                # Before the solver is built, since building and solving may leave caches on the problem.
                found = fingerprint(problem, recipe.user)
                self.watch.expect(found)
                self.solver: Solver = problem.solver(recipe.backend, recipe.mesh_file)
        except SystemExit as stop:
            raise SolverError(f"The problem called sys.exit({stop.code!r}) while its solver was built.") from None
        files = [getattr(sys.modules.get(name), "__file__", None) for name in found.modules]
        self.has_newer_code = any(Path(f).stat().st_mtime > recipe.made for f in files if f and Path(f).exists())
        self.parts = {**found.parts, "the back end": recipe.backend, "the form": self.solver.signature}
        self.parts["the order of the inputs"] = " ".join(self.solver.input_space.fields)
        if recipe.mesh_file is not None:
            self.parts["the mesh file"] = content_digest(str(recipe.mesh_file))

    def solve(self, mu: Array, alarm: float, directions: Array | None = None) -> Outcome:
        def attempt() -> tuple[Array, Tangents | None]:
            return (self.solver(mu), None) if directions is None else self.solver.differentiated(mu, directions)

        start, is_first, self.has_solved = time.perf_counter(), not self.has_solved, True
        result: Array | Failure
        tangents = None
        try:
            solution, tangents = attempt() if alarm == inf else _within(alarm, attempt)
            result = np.array(as_solution(solution), np.float64).reshape(self.solver.output_space.size)
            if not np.isfinite(result).all():
                result = Failure("error", "the solution is not finite")
        except InputError:
            raise
        except _Overdue:
            result = Failure.hang(alarm)
        except SystemExit as stop:
            result = Failure("error", f"the solver called sys.exit({'' if stop.code is None else repr(stop.code)})")
        except Exception as error:  # Users' solvers may raise anything, and the other samples must finish.
            reason = f"{type(error).__name__}: {' '.join(str(error).split())[:LONGEST_REASON]}"
            result = Failure("killed" if isinstance(error, MemoryError) else "error", reason)
        return Outcome(result, time.perf_counter() - start, is_first, tangents)


class _Overdue(BaseException):
    """A solve's time is up. It passes through the solver's `except Exception`."""


def _within(seconds: float, attempt: Callable[[], T]) -> T:
    if threading.current_thread() is not threading.main_thread():  # Only that one gets signals.
        return attempt()

    def interrupt(*_: object) -> None:
        raise _Overdue

    before = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        return attempt()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before or signal.SIG_DFL)


_worker_for = lru_cache(maxsize=1)(_Worker)


def describe(recipe: Recipe) -> Description:
    """Build the solver, if this worker has not yet."""
    worker = _worker_for(recipe)
    spaces = worker.solver.input_space, worker.solver.output_space
    return Description(*spaces, worker.parts, worker.watch.news(look_again=True), worker.solver.system is not None)


def call(recipe: Recipe, function: Callable[..., T], *blocks: Array) -> T:
    """`function(solver, *blocks)`. What it reads is not watched, since no stored solve depends on it."""
    return function(_worker_for(recipe).solver, *blocks)


def solve_batch(
    recipe: Recipe,
    parts: dict[str, str],
    batch: Batch,
    journal: Path | None,
    alarm: float,
    keep: Callable[[Batch], None] | None,
) -> Batch:
    """Solve each sample of a batch.

    Args:
        recipe: The solver.
        parts: Those of the pool's first worker. A worker that starts later may import an edited file.
        batch: The samples.
        journal: A new file that gets each outcome at once, so that it outlives this process.
        alarm: The seconds after which a solve is interrupted, if it runs Python or waits for a program.
        keep: Stores the finished batch, whose solutions are then not sent back.

    Returns:
        The batch, with all its outcomes.
    """
    worker = _worker_for(recipe)
    if worker.has_newer_code and worker.parts != parts:
        raise SolverError("The solver's code was edited during the solves. The finished ones are kept; run again.")
    with _writing(journal) as record, worker.watch.watching():
        batch.observations += worker.watch.news()
        record((None, batch.observations))
        for index, mu in zip(batch.indices.tolist(), batch.inputs, strict=True):
            outcome, news = worker.solve(mu, alarm, batch.directions.pop(index, None)), worker.watch.news()
            batch.outcomes.append(outcome)
            batch.observations += news
            record((outcome, news))
    batch.observations += worker.watch.news(look_again=True)
    if keep is not None:
        keep(batch)
        batch.inputs = batch.inputs[:0]
        for row in batch.solved:
            batch.outcomes[row].result = batch.outcomes[row].tangents = None
    return batch


@contextmanager
def _writing(journal: Path | None) -> Iterator[Callable[[object], None]]:
    if journal is None:
        yield lambda entry: None
        return
    try:
        with journal.open("wb") as file:

            def record(entry: object) -> None:
                file.write(pickle.dumps(entry))
                file.flush()

            yield record
    except OSError as error:
        raise StorageError(
            f"Cannot write {journal}: {error.strerror}. Free some space, or set TMPDIR to another folder; "
            "what was stored before is intact."
        ) from error


def recover(batch: Batch, journal: Path) -> Batch | None:
    """A batch with the outcomes so far, from the journal that our own worker writes; None if it has not begun."""
    entries = []
    with suppress(FileNotFoundError, EOFError, pickle.UnpicklingError), journal.open("rb") as file:
        while True:
            entries.append(pickle.load(file))
    if not entries:
        return None
    outcomes = [outcome for outcome, _ in entries[1:]]
    observations = [seen for _, news in entries for seen in news]
    return Batch(batch.indices, batch.inputs, outcomes, observations)
