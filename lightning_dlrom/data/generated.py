"""The DataModule of a problem that has a solver."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from lightning_dlrom.assessment.advice import Advice, Measure, advise
from lightning_dlrom.data.generation import generate, law_signature, reproduces
from lightning_dlrom.data.module import SnapshotDataModule
from lightning_dlrom.data.store import Store
from lightning_dlrom.errors import InputError, SolverError
from lightning_dlrom.executors import LocalWorkers, Workers
from lightning_dlrom.problems import Problem
from lightning_dlrom.problems.base import Backend
from lightning_dlrom.problems.failures import describe_failures
from lightning_dlrom.problems.pool import SolverPool
from lightning_dlrom.snapshots import MIN_SNAPSHOTS, Side, Snapshots, same_sketches
from lightning_dlrom.spaces import Indices
from lightning_dlrom.surrogate import Surrogate

log = logging.getLogger(__name__)

MAX_SNAPSHOTS = 10**7


def stored_snapshots(store: Store, data: SnapshotDataModule, count: int | None = None) -> Snapshots:
    """The first `count` samples of a store, or all, split as `data` says."""
    indices = store.indices if count is None else store.indices[store.indices < count]
    failures = store.failures(count)
    failed_inputs = store.failed_inputs(list(failures))
    if failures and not data.skip_failed:
        raise SolverError(
            describe_failures(failures, failed_inputs, store.spaces[0], len(indices) + len(failures))
            + "Mend the solver and generate again, or pass --data.skip_failed true to train without them."
        )
    splits = data.split(indices)
    inputs, outputs = (
        Side(store.rows(key, indices), space, splits)
        for key, space in zip(("inputs", "outputs"), store.spaces, strict=True)
    )
    some = store.witnesses()
    origin = {
        **store.about,
        "n_failed": len(failures),
        "witness": {key: store.read(key, some) for key in ("inputs", "outputs")},
    }
    return Snapshots(
        inputs,
        outputs,
        store.about["n_parameters"],
        origin,
        failed_inputs=failed_inputs,
        sampler=store.sampler_if_known,
    )


class ProblemDataModule(SnapshotDataModule):
    """Snapshots of a problem, solved in worker processes and cached.

    Args:
        problem: The PDE and the law of its input.
        n_snapshots: How many to solve, over all splits.
        cache_dir: Where sets are kept; by default the user's cache folder.
        backend: "auto" takes Firedrake where it is installed.
        workers: How many local processes solve, by default one for each allowed core; or any `Workers`.
        mesh: A mesh file to use in place of the problem's own mesh.
        snapshots: A set that `generate` made, to use whole in place of solving.
        symmetries: Train on the images under the problem's symmetries as well.
    """

    def __init__(
        self,
        problem: Problem,
        n_snapshots: int = 2000,
        cache_dir: Path | None = None,
        backend: Backend = "auto",
        workers: int | Workers | None = None,
        mesh: Path | None = None,
        snapshots: Path | None = None,
        symmetries: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not MIN_SNAPSHOTS <= n_snapshots <= MAX_SNAPSHOTS:
            raise InputError(f"n_snapshots must be from {MIN_SNAPSHOTS} to {MAX_SNAPSHOTS}, not {n_snapshots}.")
        if isinstance(workers, int) and workers < 1:
            raise InputError(f"workers must be at least 1, not {workers}. Leave it out to use every core.")
        self.problem, self.n_snapshots, self.backend = problem, n_snapshots, backend
        self.cache_dir = Path(cache_dir or user_cache_path("lightning_dlrom")).expanduser().resolve()
        self.workers = workers if isinstance(workers, Workers) else LocalWorkers(workers)
        self.mesh, self.snapshots = mesh and Path(mesh).resolve(), snapshots and Path(snapshots)
        self.symmetries = symmetries
        self.n_solves = 0
        self._pool: SolverPool | None = None
        self._advice: dict[tuple[float, Measure], Advice] = {}

    @contextmanager
    def solver(self) -> Iterator[SolverPool]:
        """The problem's forward map. Nested uses share one set of workers."""
        if self._pool is not None:
            yield self._pool
            return
        with SolverPool.open(self.problem, self._backend, self.workers, self.mesh) as self._pool:
            try:
                yield self._pool
            finally:
                self._pool = None

    def working(self) -> AbstractContextManager[Any]:
        return self.solver() if self._loaded is None and self.snapshots is None else super().working()

    @property
    def _backend(self) -> str:
        return self.problem.backend(self.backend, self.mesh)

    def generate(self) -> Store:
        """Solve what the cache lacks."""
        log.info("Solver: %s, %d workers", self._backend, self.workers.count)
        with self.solver() as pool:
            store, failures = generate(self.problem, pool, self._backend, self.cache_dir, self.seed, self.n_snapshots)
        if failures:
            failed = sorted(failures)
            listed = ", ".join(map(str, failed[:50])) + (", …" if len(failed) > 50 else "")
            message = (
                f"{len(failed)} of {self.n_snapshots} solves ({len(failed) / self.n_snapshots:.1%}) failed: "
                f"samples {listed}. Sample {failed[0]}: {failures[failed[0]]}."
            )
            if not self.skip_failed:
                raise SolverError(
                    f"{message} The others are stored. Mend the solver, or pass --data.skip_failed "
                    "true to train without."
                )
            log.warning("%s Going on without them, so the surrogate knows nothing of such inputs.", message)
        return store

    def _load(self) -> Snapshots:
        if self.snapshots is not None:
            return stored_snapshots(Store(self.snapshots), self)
        with self.solver() as pool:
            snapshots = stored_snapshots(self.generate(), self, self.n_snapshots)
            if self.symmetries:
                self._add_symmetries(snapshots, pool, snapshots.inputs.splits["train"][:3])
        return snapshots

    def _add_symmetries(self, snapshots: Snapshots, pool: SolverPool, some: Indices) -> None:
        mu, u = snapshots.inputs.take(some), snapshots.outputs.take(some)
        for number, symmetry in enumerate(self.problem.symmetries(), 1):
            maps = symmetry.on(pool.input_space, pool.output_space)
            if maps is not None and reproduces(pool, maps[0](mu), maps[1](u), 1e-6):
                snapshots.inputs.symmetries.append(maps[0])
                snapshots.outputs.symmetries.append(maps[1])
            else:
                holder = "mesh" if maps is None else "solver"
                log.warning(
                    "Symmetry %d of %s is not used: the %s does not have it.",
                    number,
                    type(self.problem).__name__,
                    holder,
                )

    def advise(self, tolerance: float, measure: Measure = "normalized") -> Advice:
        if self.snapshots is not None:
            return super().advise(tolerance, measure)
        # It takes workers and solves, and `compare` asks for each of its models.
        if (tolerance, measure) not in self._advice:
            with self.solver() as pool:
                found = advise(self.load(), tolerance, measure, lambda mu: pool.attempt(mu)[0])
            self._advice[tolerance, measure] = found
        return self._advice[tolerance, measure]

    def check(self, surrogate: Surrogate, solves: int = 4) -> int:
        """Refuse a surrogate that was trained for another mesh, law or PDE. Returns the solves spent."""
        origin = surrogate.info["origin"]
        witness = [rows[:solves] for rows in origin.get("witness", {}).values()]
        with self.solver() as pool:
            spaces = zip(
                (pool.input_space, pool.output_space), (surrogate.input_space, surrogate.output_space), strict=True
            )
            if any(ours.digest != theirs.digest for ours, theirs in spaces):
                other = "another mesh"
            elif not witness:
                other = "snapshots from files, whose PDE and law are unknown"
            elif not same_sketches(origin["law"], law_signature(self.problem, pool)):
                other = "another law of the input"
            elif not reproduces(pool, witness[0], witness[1], 1e-7):
                other = "another PDE"
            else:
                return len(witness[0])
        raise InputError(
            f"The surrogate was trained for {other}. Use the recipe, --preset and --problem options of its fit, "
            "or fit a surrogate for this problem."
        )
