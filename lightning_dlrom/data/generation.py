"""Finds a problem's set in the cache, and solves what it lacks."""

import hashlib
import logging
import time
import uuid
from collections.abc import Iterator
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from threadpoolctl import threadpool_limits
from tqdm.auto import tqdm

from lightning_dlrom.data.store import Store, write_chunk, write_failures
from lightning_dlrom.errors import StorageError
from lightning_dlrom.fields import draw
from lightning_dlrom.problems import Problem, Solver
from lightning_dlrom.problems.failures import Failure
from lightning_dlrom.problems.pool import SolverPool, solve_each
from lightning_dlrom.snapshots import same_sketches, sketch
from lightning_dlrom.spaces import Array, Indices

log = logging.getLogger(__name__)

CHUNK_SECONDS = 1.0
CHUNK_VALUES = 2**22


def law_signature(problem: Problem, pool: SolverPool) -> list[float]:
    """Numbers that change when the problem's law does."""
    return [x for piece in problem.joint_law().signature(pool.input_space) for x in sketch(piece)]


def reproduces(pool: SolverPool, inputs: Array, outputs: Array, tolerance: float = 1e-9) -> bool:
    """Whether the solver gives these outputs for these inputs, field by field."""
    if not len(inputs):
        return True
    solved = pool.attempt(inputs)[0]
    parts = [field.dofs.ravel() for field in pool.output_space.fields.values()]
    # A field that is zero but for round-off cannot be reproduced relative to its own size.
    noise = 1e-13 * np.abs(outputs).max(axis=1)
    return all(
        (
            np.abs(solved - outputs)[:, dofs].max(axis=1) <= tolerance * np.abs(outputs[:, dofs]).max(axis=1) + noise
        ).all()
        for dofs in parts
    )


def generate(
    problem: Problem, pool: SolverPool, backend: str, cache: Path, seed: int, wanted: int
) -> tuple[Store, dict[int, str]]:
    """The store that holds samples 0 to `wanted` − 1, and why each that it lacks has failed."""
    name = type(problem).__name__
    about: dict[str, Any] = {
        "id": uuid.uuid4().hex,
        "problem": name,
        "backend": backend,
        "seed": seed,
        "law": law_signature(problem, pool),
        "n_parameters": problem.joint_law().n_parameters,
    }
    key = [backend, seed, pool.input_space.digest, pool.output_space.digest, pool.signature, _described(problem)]
    stem = f"{name.lower()}-{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}"

    def find() -> tuple[Path, Store | None]:
        for folder in (cache / f"{stem}-{number}" for number in count(1)):
            if not (folder / "set.h5").exists():
                break
            store = Store(folder)
            some = store.witnesses()
            if same_sketches(store.about["law"], about["law"]) and reproduces(
                pool, store.read("inputs", some), store.read("outputs", some)
            ):
                return folder, store
        return folder, None

    # A complete set needs no lock, so a read-only cache serves it.
    store = find()[1]
    if store is not None and np.isin(np.arange(wanted), store.indices).all():
        return store, {}
    with _lock(cache / f"{stem}.lock"):
        folder, store = find()
        fresh = problem.joint_law().sampler(pool.input_space) if store is None or _has_own_layers(problem) else None
        if store is None:
            assert fresh is not None
            store, sampler = Store.create(folder, about, [pool.input_space, pool.output_space], fresh), fresh
        else:
            sampler = store.sampler([type(layer) for layer in fresh.modules()] if fresh else ())
        failures = _solve(pool, folder, sampler, seed, np.setdiff1d(np.arange(wanted), store.indices), wanted)
        return Store(folder), failures


def _has_own_layers(problem: Problem) -> bool:
    """Whether the law is the user's own class, whose sampler may hold layers that no file can name."""
    laws: list[Any] = list(problem.laws().values())
    for law in laws:
        laws += [law.law] if hasattr(law, "law") else []
    return any(not type(law).__module__.startswith("lightning_dlrom.") for law in laws)


def _lock(path: Path) -> Any:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path)
        try:
            return lock.acquire(blocking=False)
        except TimeoutError:
            log.info("Waiting for another run that is solving the same set.")
            return lock.acquire()
    except OSError as error:
        raise StorageError(
            f"Cannot write to the cache {path.parent}: {error.strerror}. Choose a writable --data.cache_dir."
        ) from error


def _described(value: Any, depth: int = 6) -> Any:
    """A problem's parameters as plain values, free of addresses and of where its code lies."""
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return hashlib.sha256(np.ascontiguousarray(value).tobytes()).hexdigest()
    if depth and isinstance(value, list | tuple):
        return [_described(item, depth - 1) for item in value]
    parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    named = sorted((str(key), item) for key, item in parts.items() if depth and not str(key).startswith("_"))
    return type(value).__name__, [(key, _described(item, depth - 1)) for key, item in named]


def _solve(pool: SolverPool, folder: Path, sampler: Any, seed: int, missing: Indices, total: int) -> dict[int, str]:
    # Inputs are drawn in fixed blocks, so that not even round-off depends on how the work is divided.
    largest = int(np.clip(CHUNK_VALUES // max(pool.input_space.size, pool.output_space.size), 1, 128))
    size, failures = 1, {}

    @lru_cache(maxsize=1)
    def block(number: int) -> Array:
        return draw(sampler, seed, range(number * largest, (number + 1) * largest))

    def jobs() -> Iterator[tuple[Path, Indices, Array]]:
        start = 0
        while start < len(missing):
            number = missing[start] // largest
            share = -(-(len(missing) - start) // pool.count)
            indices = missing[start : start + min(size, share)]
            indices = indices[indices // largest == number]
            start += len(indices)
            yield folder, indices, block(number)[indices % largest]

    bar = tqdm(desc="Solving", total=total, initial=total - len(missing), unit="solve", mininterval=0.5)
    # Idle BLAS threads spin, and would take the workers' cores.
    with bar, threadpool_limits(1):
        for done, seconds, failed in pool.run(_solve_chunk, jobs()):
            size = int(np.clip(CHUNK_SECONDS * done / seconds, 1, largest))
            failures.update(failed)
            bar.update(done)
    return failures


def _solve_chunk(solver: Solver, folder: Path, indices: Indices, inputs: Array) -> tuple[int, float, dict[int, str]]:
    start = time.perf_counter()
    outputs, failures = solve_each(solver, inputs)
    seconds = time.perf_counter() - start
    solved = ~np.isin(np.arange(len(indices)), list(failures))
    if failures:
        failed = {int(indices[row]): Failure("error", reason) for row, reason in failures.items()}
        write_failures(folder, failed, inputs[~solved], "")
    if solved.any():
        write_chunk(folder, indices[solved], inputs[solved], outputs[solved])
    return len(indices), seconds, {int(indices[row]): reason for row, reason in failures.items()}
