"""Solves what a problem's set lacks."""

import logging
from contextlib import closing
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm.auto import tqdm

from lightning_dlrom.data.cache import Cache, Claim, new_claim, record, unwritable
from lightning_dlrom.data.store import Store, write_chunk, write_failures
from lightning_dlrom.data.tangents import StoredTangents, write_tangents
from lightning_dlrom.errors import SolverError
from lightning_dlrom.fields import draw
from lightning_dlrom.problems import Problem
from lightning_dlrom.problems.failures import Failure, describe_failures
from lightning_dlrom.problems.identity.watch import EDITED, OWN
from lightning_dlrom.problems.pool import HOPELESS_FAILURES, SolverPool
from lightning_dlrom.problems.worker import Batch
from lightning_dlrom.sketches import sketch
from lightning_dlrom.spaces import Array, Indices
from lightning_dlrom.storage.locks import lock

log = logging.getLogger(__name__)

# As HOPELESS_FAILURES, for a user who expects failures: 80% of them give so many in a row once in a thousand runs.
HOPELESS_WHEN_EXPECTED = 32


def law_signature(problem: Problem, pool: SolverPool) -> list[float]:
    """Numbers that change when the problem's law does."""
    return [x for piece in problem.joint_law().signature(pool.input_space) for x in sketch(piece)]


def has_own_layers(problem: Problem) -> bool:
    """Whether the law is the user's own class, whose sampler may hold layers that no file can name."""
    laws: list[Any] = list(problem.laws().values())
    for law in laws:
        laws += [law.law] if hasattr(law, "law") else []
    return any(not type(law).__module__.startswith("lightning_dlrom.") for law in laws)


def generate(problem: Problem, cache: Cache, wanted: int, skip_failed: bool, differentiated: Indices) -> Store:
    """Find or start the problem's set, and try the samples that it lacks.

    Args:
        problem: Gives the law.
        cache: The sets, with the solver.
        wanted: Samples 0 to `wanted` − 1 are to be stored or recorded as failed.
        skip_failed: Leave the recorded failures that would only fail again.
        differentiated: The samples that may get tangents as they are solved.

    Returns:
        The set as it then is.
    """
    pool = cache.pool
    # A complete set needs no lock, so a read-only cache serves it.
    found = cache.find()
    if found is not None and not len(_to_solve(*found, pool, wanted, skip_failed)):
        return found[0]
    # An adopted set keeps the lock that it was made under.
    stem = cache.stem if found is None else found[0].folder.resolve().name.rsplit("-", 1)[0]
    with locked(cache.folder / f"{stem}.lock"):
        found = cache.find()
        fresh = problem.joint_law().sampler(pool.input_space) if found is None or has_own_layers(problem) else None
        if found is None:
            assert fresh is not None
            cache.explain_new_set()
            claim = new_claim(pool)
            about = {**cache.about, "id": claim["id"], "claim": claim}
            store = Store.create(cache.free_folder(), about, [pool.input_space, pool.output_space], fresh)
            sampler = fresh
        else:
            store, claim = found
            sampler = store.sampler([type(layer) for layer in fresh.modules()] if fresh else ())
            record(store.folder, claim["id"], pool.observations)
        missing = _to_solve(store, claim, pool, wanted, skip_failed)
        hopeless = HOPELESS_WHEN_EXPECTED if skip_failed else HOPELESS_FAILURES
        _solve(pool, store, claim, sampler, missing, wanted, hopeless, StoredTangents(store, sampler, differentiated))
        return Store(store.folder)


def _to_solve(store: Store, claim: Claim, pool: SolverPool, wanted: int, skip_failed: bool) -> Indices:
    missing = np.setdiff1d(np.arange(wanted), store.indices)
    if not skip_failed:
        return missing
    limit = pool.patience.fixed or 0.0
    lasting = [
        index
        for index, failure in store.failures_under(claim["id"]).items()
        if failure.kind != "killed" and not (failure.kind == "hang" and failure.seconds < limit)
    ]
    return np.setdiff1d(missing, lasting)


def locked(path: Path) -> Any:
    """A context in which no other run holds the lock at that path."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            return lock(path, wait=False)
        except TimeoutError:
            log.info("Waiting for another run that is solving the same set.")
            return lock(path, wait=True)
    except OSError as error:
        raise unwritable(path.parent, error) from error


def _solve(
    pool: SolverPool,
    store: Store,
    claim: Claim,
    sampler: Any,
    missing: Indices,
    total: int,
    hopeless: int,
    tangents: StoredTangents,
) -> None:
    """Solve samples into a store. Raises once `hopeless` have failed and none has succeeded."""

    # Inputs are drawn in fixed blocks, so that not even round-off depends on how the work is divided.
    @lru_cache(maxsize=2)
    def block(number: int) -> Array:
        return draw(sampler, store.about["seed"], range(number * pool.block, (number + 1) * pool.block))

    def inputs_of(indices: Indices) -> Array:
        return block(indices[0] // pool.block)[indices % pool.block]

    def batch_of(indices: Indices) -> Batch:
        return Batch(indices, inputs_of(indices), directions=tangents.directions(indices, min(seconds, default=0.0)))

    seconds: list[float] = []
    pool.patience.learn(store.seconds, is_first=True)
    # In a set that has solutions, samples that failed before say nothing about the others.
    expected = store.failures() if len(store.indices) else {}
    failures: dict[int, Failure] = {}
    any_solved = False
    bar = tqdm(desc="Solving", total=total, initial=total - len(missing), unit="solve", mininterval=0.5)
    batches = pool.solve(missing, batch_of, partial(_keep, store.folder, claim["id"]))
    # Idle BLAS threads spin, and would take the workers' cores.
    with bar, threadpool_limits(1), closing(batches):
        for batch in batches:
            bar.update(len(batch.indices))
            _refuse_edited_files(batch, pool)
            failures.update({index: failure for index, failure in batch.failures.items() if index not in expected})
            seconds += [batch.outcomes[row].seconds for row in batch.solved[:1]]
            any_solved |= len(batch.solved) > 0
            if not any_solved and len(failures) >= (hopeless if len(store.indices) else min(hopeless, total)):
                inputs = np.concatenate([inputs_of(np.array([index])) for index in sorted(failures)])
                raise SolverError(
                    "Stopped, since the first solves all failed. "
                    f"{describe_failures(failures, inputs, pool.input_space, len(failures))}Mend the solver."
                )


def _refuse_edited_files(batch: Batch, pool: SolverPool) -> None:
    for name in (name for seen in batch.observations for name, state in seen["files"].items() if state == EDITED):
        if not any(seen["files"].get(name) == OWN for seen in pool.observations):  # Or else another worker wrote it.
            raise SolverError(f"{name} was edited during the solves, which read it. Run again for a new set.")


def _keep(folder: Path, claim: str, batch: Batch) -> None:
    """Store a batch. The solutions come last, so that none is ever there without the record of what it read."""
    record(folder, claim, batch.observations)
    solved = batch.solved
    if batch.failures:
        write_failures(folder, batch.failures, np.delete(batch.inputs, solved, axis=0), claim)
    if len(solved):
        outcomes = [batch.outcomes[row] for row in solved]
        for index, outcome in zip(batch.indices[solved].tolist(), outcomes, strict=True):
            if outcome.tangents is not None:
                write_tangents(folder, index, outcome.tangents)
        slowest = max(outcome.seconds for outcome in outcomes)
        usual = np.median([each.seconds - (each.tangents.seconds if each.tangents else 0.0) for each in outcomes])
        write_chunk(folder, batch.indices[solved], batch.inputs[solved], batch.outputs, slowest, float(usual))
