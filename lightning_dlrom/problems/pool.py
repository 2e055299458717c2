"""A problem's solver in worker processes. Only arrays come back from them, and a worker that dies is replaced."""

import logging
import tempfile
import time
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import cycle
from math import ceil, inf
from pathlib import Path
from typing import TypeVar

import numpy as np
from tqdm.auto import tqdm

from lightning_dlrom.errors import SolverError, StorageError
from lightning_dlrom.executors import Slot, Workers, cause_of_death
from lightning_dlrom.problems.base import Problem
from lightning_dlrom.problems.failures import Failure, describe_failures
from lightning_dlrom.problems.patience import TRIAL_SECONDS, Patience
from lightning_dlrom.problems.worker import Batch, Outcome, Recipe, call, describe, recover, solve_batch
from lightning_dlrom.spaces import Array, Indices

log = logging.getLogger(__name__)

# A batch should take about this long: all that a killed run loses, and long beside the cost of a file.
BATCH_SECONDS = 1.0
# At most this many samples and 32 MB.
BATCH_SAMPLES = 128
BATCH_VALUES = 2**22
# `apply` sends at most 128 MB of rows to a worker at a time.
APPLY_VALUES = 2**24
POLL_SECONDS = 0.25
# After a write has failed, the other workers get at most this many seconds to finish theirs.
LONGEST_DRAIN = 600.0
# If this many solves fail before one succeeds, the solver is taken to be broken. One that fails on half of its
# inputs does that once in a thousand runs.
HOPELESS_FAILURES = 10

T = TypeVar("T")

_DIED_OUTSIDE_A_SOLVE = (
    "A solver worker died, from a crash or lack of memory. Finished solves are kept: run the same command again to "
    "go on, with fewer --data.workers if memory is short."
)


@dataclass
class _Job:
    """A batch that a worker has been given.

    Attributes:
        size: That of its journal when it last grew.
        stalled: The seconds since then, for which the present solve has run.
    """

    batch: Batch
    journal: Path
    future: Future[Batch]
    size: int = 0
    stalled: float = 0.0


@dataclass
class _Lane:
    """A worker, its jobs in the order in which it takes them, and how many solves it has put off."""

    slot: Slot
    jobs: deque[_Job] = field(default_factory=deque)
    put_off: int = 0


class SolverPool:
    """The forward map of a problem, on batches. Make one with `SolverPool.open`.

    Attributes:
        count: The number of workers.
        parts: A hash for each named thing that the solver depends on.
        has_system: Whether the solver can show its equations, and so give tangents.
        observations: What the solver has been seen to read so far.
        patience: The time limit of a solve.
        n_solves: The solves so far, failed ones too.
        largest_size: That of an input or of a solution, whichever is more.
        block: The most samples in a batch. A batch never spans a multiple of it.
    """

    def __init__(self, slots: list[Slot], recipe: Recipe, journals: Path, patience: Patience) -> None:
        self._lanes, self._recipe, self._journals = [_Lane(slot) for slot in slots], recipe, journals
        self.count, self.patience, self.n_solves = len(slots), patience, 0
        # One request for each worker, so that they all build their solvers at the same time.
        described = [future.result() for future in [slot.submit(describe, recipe) for slot in slots]]
        self.input_space, self.output_space = described[0].input_space, described[0].output_space
        self.parts, self.has_system = described[0].parts, described[0].has_system
        self.observations = [seen for description in described for seen in description.observations]
        self.largest_size = max(self.input_space.size, self.output_space.size)
        self.block = int(np.clip(BATCH_VALUES // self.largest_size, 1, BATCH_SAMPLES))
        self._batch_size = 1

    @classmethod
    @contextmanager
    def open(
        cls,
        problem: Problem,
        backend: str,
        workers: Workers,
        mesh_file: Path | None = None,
        timeout: float | None = None,
    ) -> Iterator["SolverPool"]:
        """Start the workers; leaving the context stops them. `timeout` is the limit of a solve, in seconds."""
        recipe = Recipe.of(problem, backend, mesh_file)
        try:
            with tempfile.TemporaryDirectory(prefix="dlrom-") as journals, workers.slots() as slots:
                yield cls(slots, recipe, Path(journals), Patience(timeout))
        except BrokenExecutor as error:
            raise SolverError(_DIED_OUTSIDE_A_SOLVE) from error

    def attempt(self, inputs: Array, label: str | None = None) -> tuple[Array, dict[int, str]]:
        """The solution for each row, or NaN; and why each failed row did. With a label, progress is shown."""
        outputs, failures = self._gather(inputs, label, give_up=inf)
        return outputs, {row: failure.reason for row, failure in failures.items()}

    def __call__(self, inputs: Array, label: str | None = None) -> Array:
        """The solution for each row. Raises if any solve fails."""
        before = self.n_solves
        outputs, failures = self._gather(inputs, label, give_up=HOPELESS_FAILURES)
        if failures:
            raise SolverError(
                describe_failures(failures, inputs[sorted(failures)], self.input_space, self.n_solves - before)
                + "Make the solver work on all inputs of its law, or narrow the law."
            )
        return outputs

    def apply(self, function: Callable[..., T], *arrays: Array) -> list[T]:
        """Run `function(solver, *blocks)` in the workers, on blocks of rows. It counts no solves and has no time limit.

        Args:
            function: Picklable. It is sent with each block, so there is one block for each worker unless rows are many.
            arrays: One or more, of the same length.

        Returns:
            What the function gave for each block, in the order of the rows.
        """
        count, values = len(arrays[0]), sum(array.size for array in arrays)
        rounds = max(1, ceil(values / (self.count * APPLY_VALUES)))
        size = max(1, ceil(count / (self.count * rounds)))
        futures = [
            lane.slot.submit(call, self._recipe, function, *(array[start : start + size] for array in arrays))
            for lane, start in zip(cycle(self._lanes), range(0, count, size))
        ]
        return [future.result() for future in futures]

    def _gather(self, inputs: Array, label: str | None, give_up: float) -> tuple[Array, dict[int, Failure]]:
        outputs, failures, done = np.full((len(inputs), self.output_space.size), np.nan), {}, 0
        bar = tqdm(total=len(inputs), desc=label, unit="solve", disable=None if label else True, leave=False)
        with bar, closing(self.solve(np.arange(len(inputs)), lambda rows: Batch(rows, inputs[rows]))) as batches:
            for batch in batches:
                if len(batch.solved):
                    outputs[batch.indices[batch.solved]] = batch.outputs
                failures.update(batch.failures)
                done += len(batch.indices)
                bar.update(len(batch.indices))
                if len(failures) == done >= give_up:
                    break
        return outputs, failures

    def solve(
        self, indices: Indices, batch_of: Callable[[Indices], Batch], keep: Callable[[Batch], None] | None = None
    ) -> Generator[Batch, None, None]:
        """Solve samples in batches, of which few are held at a time.

        Args:
            indices: The samples, in increasing order.
            batch_of: Gives some of them with their inputs, all within one `block`.
            keep: Stores a finished batch, usually in its worker. It then comes back without inputs and solutions.

        Yields:
            Finished batches, in any order. Each sample is in exactly one.
        """
        waiting = deque(np.split(indices, np.flatnonzero(np.diff(indices // self.block)) + 1) if len(indices) else [])
        left, last_look = len(indices), time.monotonic()
        try:
            while left:
                self._hand_out(waiting, left, batch_of, keep)
                busy = [lane for lane in self._lanes if lane.jobs]
                wait([lane.jobs[0].future for lane in busy], POLL_SECONDS, FIRST_COMPLETED)
                # Time during which this process did not run, as in a suspended job, is not held against a solve.
                passed, last_look = min(time.monotonic() - last_look, 4 * POLL_SECONDS), time.monotonic()
                for lane in busy:
                    if (batch := self._look_at(lane, passed, waiting, keep)) is not None:
                        self._learn(batch)
                        left -= len(batch.indices)
                        yield batch
        except StorageError:
            # A worker that was killed while writing would leave its partial file on the full disk.
            wait([job.future for lane in self._lanes for job in lane.jobs], min(self.patience.limit, LONGEST_DRAIN))
            raise
        finally:
            for lane in self._lanes:
                if lane.jobs:
                    self._clear(lane, waiting)

    def _hand_out(
        self,
        waiting: deque[Indices],
        left: int,
        batch_of: Callable[[Indices], Batch],
        keep: Callable[[Batch], None] | None,
    ) -> None:
        """Give each worker a batch and, if solves are fast, a second one to start on without waiting."""
        for depth in range(1 if self._batch_size == 1 else 2):
            for lane in self._lanes:
                if waiting and len(lane.jobs) <= depth:
                    size = min(self._batch_size, ceil(left / self.count))
                    indices, rest = np.split(waiting.popleft(), [size])
                    waiting.extendleft([rest] if len(rest) else [])
                    batch, journal = batch_of(indices), self._journals / uuid.uuid4().hex
                    # A worker that cannot be stopped from here has to time itself.
                    written, alarm = (journal, inf) if lane.slot.is_replaceable else (None, self.patience.limit)
                    future = lane.slot.submit(solve_batch, self._recipe, self.parts, batch, written, alarm, keep)
                    lane.jobs.append(_Job(batch, journal, future))

    def _look_at(
        self, lane: _Lane, passed: float, waiting: deque[Indices], keep: Callable[[Batch], None] | None
    ) -> Batch | None:
        """The samples that a worker has finished, or finished and failed on, since the last look."""
        job = lane.jobs[0]
        if job.future.done():
            error = job.future.exception()
            if isinstance(error, BrokenExecutor) and lane.slot.is_replaceable:
                return self._salvage(lane, _failure_from(error), waiting, keep)
            lane.jobs.popleft().journal.unlink(missing_ok=True)
            return job.future.result()

        size = job.journal.stat().st_size if job.journal.exists() else 0
        job.size, job.stalled = size, job.stalled + passed if size == job.size > 0 else 0.0
        limit, trial = self.patience.limit, self.patience.trial(lane.put_off, self.count) if waiting else inf
        if job.stalled < min(trial, limit):
            if limit == trial == inf and job.stalled - passed < TRIAL_SECONDS[-1] <= job.stalled:
                log.info("No solve has finished yet. If they should have, set a limit with --data.solve_timeout.")
            return None
        so_far = recover(job.batch, job.journal) or job.batch
        if len(so_far.outcomes) == len(so_far.indices):  # It is being stored.
            return None
        if job.stalled >= limit:
            return self._salvage(lane, Failure.hang(limit), waiting, keep, len(so_far.outcomes))
        log.info("No solve has finished in %.0f s. Trying another sample first, in case this one hangs.", trial)
        lane.put_off += 1
        self.n_solves += 1
        self._clear(lane, waiting, last=True)
        return None

    def _salvage(
        self,
        lane: _Lane,
        failure: Failure,
        waiting: deque[Indices],
        keep: Callable[[Batch], None] | None,
        stuck_at: int | None = None,
    ) -> Batch:
        """Replace a worker. Keep what it had solved, blame the sample that it was on, and hand back the rest."""
        job = lane.jobs.popleft()
        self._clear(lane, waiting)
        batch = recover(job.batch, job.journal)
        job.journal.unlink(missing_ok=True)
        if batch is None:
            raise SolverError(_DIED_OUTSIDE_A_SOLVE)
        if len(batch.outcomes) < len(batch.indices) and stuck_at in (None, len(batch.outcomes)):
            batch.outcomes.append(Outcome(failure))
        count = len(batch.outcomes)
        waiting.extendleft([batch.indices[count:]] if count < len(batch.indices) else [])
        batch.indices, batch.inputs = batch.indices[:count], batch.inputs[:count]
        if keep is not None:
            keep(batch)
        return batch

    def _clear(self, lane: _Lane, waiting: deque[Indices], last: bool = False) -> None:
        """Stop a worker, and put its samples back at the head of the queue, or `last`."""
        lane.slot.stop()
        while lane.jobs:
            job = lane.jobs.pop()
            if not lane.slot.is_replaceable:
                job.future.cancel()
            (waiting.append if last else waiting.appendleft)(job.batch.indices)

    def _learn(self, batch: Batch) -> None:
        self.n_solves += len(batch.outcomes)
        self.observations += [seen for seen in batch.observations if seen not in self.observations]
        self.patience.hangs += sum(failure.kind == "hang" for failure in batch.failures.values())
        for row in batch.solved:
            self.patience.learn(batch.outcomes[row].seconds, batch.outcomes[row].is_first)
        # Batches stay single until a solve succeeds, so that a broken solver is found out at once.
        if len(batch.solved):
            each = np.mean([outcome.seconds for outcome in batch.outcomes])
            self._batch_size = int(np.clip(BATCH_SECONDS / each, 1, self.block))


def _failure_from(death: BrokenExecutor) -> Failure:
    cause = cause_of_death(death)
    if cause in ("SIGKILL", "SIGTERM", "SIGHUP"):
        return Failure("killed", f"its process was killed by {cause}; if memory ran out, try fewer --data.workers")
    return Failure("crash", f"its process ended with {cause}")
