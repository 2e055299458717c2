"""The DataModule of a problem that has a solver."""

import copy
import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from platformdirs import user_cache_path

from lightning_dlrom.assessment.advice import Advice, Measure, advise
from lightning_dlrom.assessment.jacobian import ENOUGH_SAMPLES, MOST_SAMPLES
from lightning_dlrom.data.cache import BACK_END_PARTS, Cache, claims_of, differences, doubts, in_words, other_inputs
from lightning_dlrom.data.coarse import CoarseSolver, with_options
from lightning_dlrom.data.derived import add_derived, add_stored_derived, store_derived, with_derived_labels
from lightning_dlrom.data.generation import generate, has_own_layers, law_signature, locked
from lightning_dlrom.data.lessons import STREAM, Lesson, School, Unaided, could_help
from lightning_dlrom.data.module import SnapshotDataModule
from lightning_dlrom.data.repeatability import reproduces
from lightning_dlrom.data.store import Store
from lightning_dlrom.data.symmetries import add_symmetries
from lightning_dlrom.data.tangents import StoredTangents
from lightning_dlrom.errors import InputError, SolverError
from lightning_dlrom.executors import LocalWorkers, Workers
from lightning_dlrom.fields import draw
from lightning_dlrom.problems import Problem
from lightning_dlrom.problems.base import Backend
from lightning_dlrom.problems.failures import describe_failures
from lightning_dlrom.problems.pool import SolverPool
from lightning_dlrom.snapshots import MIN_SNAPSHOTS, Side, Snapshots
from lightning_dlrom.spaces import Array, Space
from lightning_dlrom.surrogate import Surrogate

log = logging.getLogger(__name__)

MAX_SNAPSHOTS = 10**7


def stored_snapshots(store: Store, data: SnapshotDataModule, count: int | None = None) -> Snapshots:
    """The first `count` samples of a store, or all with their stored derived outputs, split as `data` says."""
    failed_inputs = _admit_failures(store, data, count)
    indices = store.indices if count is None else store.indices[store.indices < count]
    splits = data.split(indices)
    inputs, outputs = (
        Side(store.rows(key, indices), space, splits)
        for key, space in zip(("inputs", "outputs"), store.spaces, strict=True)
    )
    some = store.witnesses()
    origin = {
        **{key: value for key, value in store.about.items() if key != "claim"},
        "id": store.id,
        "claims": claims_of(store),
        "seconds": store.seconds,
        "n_failed": len(store.failures(count)),
        "witness": {key: store.read(key, some) for key in ("inputs", "outputs")},
    }
    snapshots = Snapshots(
        inputs,
        outputs,
        store.about["n_parameters"],
        origin,
        failed_inputs=failed_inputs,
        sampler=store.sampler_if_known,
    )
    if count is None:
        add_stored_derived(snapshots, store)
    return snapshots


def _admit_failures(store: Store, data: SnapshotDataModule, count: int | None) -> Array | None:
    """The inputs of a set's failed solves. Raises if there are any and the user has not agreed to skip them."""
    failures = store.failures(count)
    if not failures:
        return None
    inputs = store.failed_inputs(list(failures))
    told = describe_failures(failures, inputs, store.spaces[0], count or len(store.indices) + len(failures))
    if not len(store.indices):
        raise SolverError(f"{told}Mend the solver, and run without --data.skip_failed.")
    if not data.skip_failed:
        raise SolverError(
            f"{told}The others are stored. Mend the solver, or pass --data.skip_failed true to train without."
        )
    log.warning("%sGoing on without them, so the surrogate knows nothing of such inputs.", told)
    return inputs


def _copy_of(problem: Problem) -> Problem:
    """A problem for calls in this process. What they cached on the original would count as another problem."""
    try:
        return copy.deepcopy(problem)
    except TypeError:  # It holds a module or a stream.
        return copy.copy(problem)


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
        skip_failed: Go on without the samples whose solves fail.
        symmetries: Train on the images under the problem's symmetries as well.
        adopt: A set to keep using from now on, after an edit that you know leaves its solutions as they are.
        solve_timeout: The seconds after which a solve counts as failed; by default it follows the other solves' times.
        coarse: A cheaper version of the problem, which may teach: the options that differ, such as {cells: 25}.
            From Python, also another problem.
        coarse_mesh: A mesh file for that version; by default `mesh`.
    """

    _was_read_otherwise = True  # Small sets took their further calibration cases at random.

    def __init__(
        self,
        problem: Problem,
        n_snapshots: int = 2000,
        cache_dir: Path | None = None,
        backend: Backend = "auto",
        workers: int | Workers | None = None,
        mesh: Path | None = None,
        snapshots: Path | None = None,
        skip_failed: bool = False,
        symmetries: bool = True,
        adopt: Path | None = None,
        solve_timeout: float | None = None,
        coarse: dict[str, Any] | Problem | None = None,
        coarse_mesh: Path | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(skip_failed=skip_failed, **kwargs)
        if not MIN_SNAPSHOTS <= n_snapshots <= MAX_SNAPSHOTS:
            raise InputError(f"n_snapshots must be from {MIN_SNAPSHOTS} to {MAX_SNAPSHOTS}, not {n_snapshots}.")
        if isinstance(workers, int) and workers < 1:
            raise InputError(f"workers must be at least 1, not {workers}. Leave it out to use every core.")
        if solve_timeout is not None and not solve_timeout > 0:
            raise InputError(f"solve_timeout must be a positive number of seconds, not {solve_timeout}.")
        has_coarse = coarse is not None or coarse_mesh is not None
        if self.teacher == "coarse" and not has_coarse:
            raise InputError("Name the cheaper version by the options that differ, as in --data.coarse.cells 25.")
        if has_coarse and snapshots is not None:
            raise InputError("--data.snapshots solves nothing, not even --data.coarse. Leave one of them out.")
        self.coarse = (problem if coarse is None else coarse) if has_coarse else None
        self.coarse_mesh = coarse_mesh and Path(coarse_mesh).resolve()
        self.problem, self.n_snapshots, self.backend = problem, n_snapshots, backend
        self.cache_dir = Path(cache_dir or user_cache_path("lightning_dlrom")).expanduser().resolve()
        self.workers = workers if isinstance(workers, Workers) else LocalWorkers(workers)
        self.mesh, self.snapshots = mesh and Path(mesh).resolve(), snapshots and Path(snapshots)
        self.symmetries, self.solve_timeout = symmetries, solve_timeout
        self.adopt = adopt and Path(adopt).expanduser().resolve()
        self._pool: SolverPool | None = None
        self._store: Store | None = None
        self._with_tangents = False
        self._earlier_solves = 0
        self._advice: dict[tuple[float, Measure], Advice] = {}

    @property
    def n_solves(self) -> int:
        """All true solves made through this so far, checks and failed ones included."""
        return self._earlier_solves + (0 if self._pool is None else self._pool.n_solves)

    def resize(self, n_snapshots: int) -> None:
        """Stand for the first so many samples from now on. The next `load` solves those that the cache lacks."""
        self.n_snapshots, self._loaded, self._as_before = n_snapshots, None, False
        self.teaching, self._advice = {}, {}

    @contextmanager
    def solver(self) -> Iterator[SolverPool]:
        """The problem's forward map. Nested uses share one set of workers."""
        if self._pool is not None:
            yield self._pool
            return
        with SolverPool.open(self.problem, self._backend, self.workers, self.mesh, self.solve_timeout) as self._pool:
            try:
                yield self._pool
            finally:
                self._earlier_solves, self._pool = self.n_solves, None

    def working(self) -> AbstractContextManager[Any]:
        return self.solver() if self._loaded is None and self.snapshots is None else super().working()

    @property
    def _problem_copy(self) -> Problem:
        return _copy_of(self.problem)

    @property
    def _backend(self) -> str:
        return self._problem_copy.backend(self.backend, self.mesh)

    def _cache(self, pool: SolverPool) -> Cache:
        problem = self._problem_copy
        about = {
            "problem": type(problem).__name__,
            "backend": self._backend,
            "seed": self.seed,
            "law": law_signature(problem, pool),
            "n_parameters": problem.joint_law().n_parameters,
        }
        return Cache(self.cache_dir, pool, about)

    def generate(self) -> Store:
        """Solve what the cache lacks, and store the derived outputs with the set."""
        with self.solver() as pool:
            store = self._generate()
            _admit_failures(store, self, self.n_snapshots)
            store_derived(store, pool)
        return store

    def _generate(self) -> Store:
        log.info("Solver: %s, %d workers", self._backend, self.workers.count)
        with self.solver() as pool:
            cache = self._cache(pool)
            if self.adopt is not None:
                if (seed := Store(self.adopt).about["seed"]) != self.seed:
                    raise InputError(f"{self.adopt} was drawn with another seed. Add --data.seed {seed} to adopt it.")
                cache.adopt(self.adopt)
            train = self.split(np.arange(self.n_snapshots))["train"]
            differentiated = train if self._seeks_tangents(pool, len(train)) else train[:0]
            store = generate(self._problem_copy, cache, self.n_snapshots, self.skip_failed, differentiated)
            pool.patience.learn(store.seconds, is_first=True)
        return store

    def _load(self) -> Snapshots:
        if self.snapshots is not None:
            return stored_snapshots(Store(self.snapshots), self)
        self._coarse_problem  # noqa: B018 (wrong options are refused before the solves, not after them)
        with self.solver() as pool:
            store, problem = self._generate(), self._problem_copy
            snapshots = stored_snapshots(store, self, self.n_snapshots)
            if has_own_layers(problem):
                snapshots.sampler = partial(problem.joint_law().sampler, pool.input_space)
            if self.symmetries:
                add_symmetries(problem, snapshots, pool, store)
            add_derived(snapshots, pool)
            self._store, self._with_tangents = store, self._seeks_tangents(pool, snapshots.count("train"))
        return snapshots

    def _seeks_tangents(self, pool: SolverPool, n_train: int) -> bool:
        if self.teacher in ("none", "coarse") or not pool.has_system or self._as_checkpoint_2:
            return False
        return self.teacher != "auto" or could_help(n_train, self.n_labels, pool.largest_size)

    @cached_property
    def _coarse_problem(self) -> Problem | None:
        """The cheaper version, if there is one and it may teach."""
        if self.coarse is None or self.teacher not in ("auto", "coarse"):
            return None
        return self.coarse if isinstance(self.coarse, Problem) else with_options(self._problem_copy, self.coarse)

    @contextmanager
    def _coarse_solver(self, input_space: Space) -> Iterator[CoarseSolver | None]:
        """It has workers of its own. They and the true solver's are only ever asked in turn."""
        if (problem := self._coarse_problem) is None:
            yield None
            return
        mesh = self.coarse_mesh or self.mesh
        backend = _copy_of(problem).backend(self.backend, mesh)
        with SolverPool.open(problem, backend, self.workers, mesh, self.solve_timeout) as pool:
            yield CoarseSolver(pool, input_space)

    def _taught(self, snapshots: Snapshots, unaided: Unaided) -> tuple[Snapshots, dict[str, Any]] | None:
        if (store := self._store) is None or not (self._with_tangents or self._coarse_problem):
            return None
        sampler = snapshots.sampler()  # type: ignore[misc]
        with ExitStack() as stack:
            coarse = stack.enter_context(self._coarse_solver(snapshots.inputs.space))
            path = Lesson.path(store, snapshots, [self.teacher, self.n_labels, *(coarse.key if coarse else [])])
            if (lesson := Lesson.stored(path, coarse)) is None:
                if not os.access(store.folder, os.W_OK):
                    log.warning("No teacher is sought, since its labels could not be stored in %s.", store.folder)
                    self._store = None
                    return None
                stack.enter_context(locked(path.with_suffix(".lock")))
                lesson = Lesson.stored(path, coarse)  # Another run, or another rank, may have made it meanwhile.
            if lesson is None:
                school = School(snapshots, store, sampler, stack.enter_context(self.solver()), coarse)
                lesson = school.lesson(self.teacher, self.n_labels, unaided, self._with_tangents)
                lesson.save(path)
            taught = lesson.joined_to(snapshots, lambda numbers: draw(sampler, self.seed, numbers, STREAM))
            if snapshots.derived and not taught.derived:
                taught = with_derived_labels(taught, stack.enter_context(self.solver()))
        return taught, lesson.figures

    def forecast(self, alone: float) -> float:
        """The score that the best teacher's student should reach, given a kernel's; infinite with no teacher."""
        snapshots, store = self.load().solved, self._store
        if store is None or not (self._with_tangents or self._coarse_problem) or not os.access(store.folder, os.W_OK):
            return np.inf
        with self.solver() as pool, self._coarse_solver(snapshots.inputs.space) as coarse:
            school = School(snapshots, store, snapshots.sampler(), pool, coarse)  # type: ignore[misc]
            return school.forecast(self.teacher, self.n_labels, alone, self._with_tangents)

    def tangents(self, at_least: int = 0) -> list[Array]:
        snapshots, store = self.load().solved, self._store
        if store is None:
            return []
        sampler: Any = snapshots.sampler
        train = store.indices[snapshots.inputs.splits["train"][:MOST_SAMPLES]]
        if at_least and os.access(store.folder, os.W_OK):
            with self.solver() as pool:
                StoredTangents(store, sampler(), train[: at_least * pool.has_system]).complete(pool)
        has_any = (store.folder / "tangents").exists()
        return list(StoredTangents(store, sampler(), train).read().values()) if has_any else []

    def advise(self, tolerance: float, measure: Measure = "normalized") -> Advice:
        if self.snapshots is not None:
            return super().advise(tolerance, measure)
        # It takes workers and solves, and `compare` asks for each of its models.
        if (tolerance, measure) not in self._advice:
            with self.solver() as pool:
                pool.patience.learn(self.load().origin["seconds"], is_first=True)
                solved, tangents = self.load().solved, self.tangents(ENOUGH_SAMPLES)
                found = advise(solved, tolerance, measure, lambda mu: pool.attempt(mu)[0], tangents)
            self._advice[tolerance, measure] = found
        return self._advice[tolerance, measure]

    def check(self, surrogate: Surrogate, solves: int = 4) -> int:
        """Refuse a surrogate that was trained for another mesh, law or PDE.

        It is told by the same parts and files as a cached set. Solves are spent only where those leave a doubt.

        Args:
            surrogate: The surrogate.
            solves: How many of its stored samples to solve again, in that case.

        Returns:
            The solves spent.
        """
        origin, before = surrogate.info["origin"], self.n_solves
        with self.solver() as pool:
            cache, spaces = self._cache(pool), [surrogate.input_space, surrogate.output_space]
            pool.patience.learn(origin.get("seconds", 0.0), is_first=True)
            other = other_inputs(spaces, origin.get("law", cache.about["law"]), pool, cache.about["law"])
            if other is None and not origin.get("witness"):
                other = "snapshots from files, whose PDE and law are unknown"
            if other is None and self._leaves_doubt(origin, cache):
                inputs, outputs = (origin["witness"][key][:solves] for key in ("inputs", "outputs"))
                other = None if reproduces(pool, inputs, outputs) else "another PDE"
        if other is not None:
            raise InputError(f"The surrogate was trained for {other}. {_SAME_RECIPE}")
        return self.n_solves - before

    def _leaves_doubt(self, origin: dict[str, Any], cache: Cache) -> bool:
        """Whether only solving can tell that a surrogate is of this PDE. Raises if its parts or files say it is not."""
        if self.adopt is not None and self.adopt.suffix == ".pt":  # The surrogate itself, whose set is not at hand.
            return True
        if self.adopt is not None:
            cache.adopt(self.adopt)
        store = next((store for store in cache.sets() if store.id == origin.get("id")), None)
        claims = origin.get("claims", []) if store is None else claims_of(store)
        if not origin.get("claims") or not claims:  # An earlier release made its set.
            return True
        found = [(differences(claim, cache.pool), claim) for claim in claims]
        names, claim = min(found, key=lambda pair: (len(pair[0]), -pair[1]["time"]))
        if changed := [name for name in names if name not in BACK_END_PARTS]:
            raise InputError(
                f"The surrogate was trained for another PDE: {in_words(changed)} changed since. {_SAME_RECIPE} If the "
                f"solutions are still the same, add --data.adopt {store.folder if store else 'with its .pt file'}"
            )
        return bool(names or doubts(claim, cache.pool))


_SAME_RECIPE = "Use the recipe, --preset and --problem options of its fit, or fit a surrogate for this problem."
