"""A teacher's labels: how they are made, kept, and joined to the true solves."""

import hashlib
import json
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from lightning_dlrom.choices import Choice
from lightning_dlrom.data.coarse import CoarseSolver
from lightning_dlrom.data.store import Store
from lightning_dlrom.data.tangents import StoredTangents
from lightning_dlrom.fields import draw
from lightning_dlrom.fields.laws import normals
from lightning_dlrom.problems.pool import SolverPool
from lightning_dlrom.snapshots import Rows, Side, Snapshots
from lightning_dlrom.spaces import Array, Indices
from lightning_dlrom.storage import Format
from lightning_dlrom.storage.hdf5 import read_tree, write_tree
from lightning_dlrom.teachers.base import Draws, Evidence
from lightning_dlrom.teachers.selection import TIMED, Judge, Kind, Trial, trials

log = logging.getLogger(__name__)

LESSON = Format("teacher's labels", 1)
OPTION = "--data.teacher"

# A teacher is sought only if its labels would outnumber the training solves so many times.
OUTNUMBER = 4
# Labels may take as many CPU seconds as the set's solves did, and at least so many. They hold at most so many values.
LEAST_SECONDS, MOST_VALUES = 40.0, 2**27
# A student must be expected to have at most this share of the unaided error, since few solves judge both.
CLEAR_GAIN = 0.6
# A teacher that beats the kernel so many times over beats the networks too, and they need no trial.
BEYOND_NETWORKS = 10.0
# Below this score a fit is at the limit of its single precision.
EXACT = 1e-6
# Labels are drawn apart from the snapshots, which have stream 0, in so many rounds. One in so many validates.
STREAM, ROUNDS, VALIDATING = 1, 8, 20

Unaided = Callable[[Snapshots, bool], float]
"""The score that a fit reaches on a set: by its kernel alone, or with networks too."""


@dataclass(frozen=True)
class Lesson:
    """What came of looking for a teacher.

    Attributes:
        choice: Which was taken, if any, and why.
        figures: The number of tangents, the seconds of each stage, and the teacher's held-out `error`.
        numbers: Those of the draws that have a label.
        deviations: Each label less the mean of the training solves, in single precision.
        coarse: The record of the problem's cheaper version, if it has one.
    """

    choice: Choice
    figures: dict[str, Any]
    numbers: Indices = field(default_factory=lambda: np.empty(0, int))
    deviations: Array = field(default_factory=lambda: np.empty((0, 0), np.float32))
    coarse: dict[str, Any] | None = None

    @staticmethod
    def path(store: Store, snapshots: Snapshots, options: list[Any]) -> Path:
        """Where the lesson for these splits and options is kept."""
        splits = [store.indices[snapshots.inputs.splits[name]].tolist() for name in ("train", "val")]
        name = hashlib.sha256(json.dumps([splits, options], sort_keys=True).encode()).hexdigest()[:16]
        return store.folder / "labels" / f"{name}.h5"

    def save(self, path: Path) -> None:
        """Write it whole."""
        write_tree(path, LESSON, {**vars(self), "choice": asdict(self.choice)})

    @classmethod
    def stored(cls, path: Path, coarse: CoarseSolver | None) -> "Lesson | None":
        """What `save` wrote; None if there is nothing, or if the cheaper version has changed since."""
        if not path.exists():
            return None
        tree = read_tree(path, LESSON, "Delete that file, and the labels will be made again.")
        if coarse is not None and not coarse.is_unchanged(tree["coarse"]):
            return None
        return cls(**{**tree, "choice": Choice(**tree["choice"])})

    def joined_to(
        self, snapshots: Snapshots, inputs_of: Callable[[Indices], Array], cases: Indices | None = None
    ) -> Snapshots:
        """The set with the labels as further rows of its training and validation splits.

        Args:
            snapshots: The true solves.
            inputs_of: Gives the inputs of draws by their numbers.
            cases: The case of each label, if they are not independent.
        """
        choices = {**snapshots.choices, "teacher": self.choice}
        if not len(self.numbers):
            return replace(snapshots, choices=choices)
        rows = len(snapshots.inputs.rows) + np.arange(len(self.numbers))
        cases = self.numbers if cases is None else cases
        groups = None if snapshots.groups is None else np.r_[snapshots.groups, snapshots.groups.max() + 1 + cases]
        validates, splits = cases % VALIDATING == 0, dict(snapshots.inputs.splits)
        splits["train"], splits["val"] = np.r_[splits["train"], rows[~validates]], np.r_[splits["val"], rows[validates]]
        inputs = Joined(snapshots.inputs, inputs_of(self.numbers), 0.0)
        outputs = Joined(snapshots.outputs, self.deviations, snapshots.outputs.mean)
        return replace(
            snapshots,
            inputs=replace(snapshots.inputs, rows=inputs, splits=splits),
            outputs=replace(snapshots.outputs, rows=outputs, splits=splits),
            origin=dict(snapshots.origin),
            groups=groups,
            choices=choices,
            derived={},
            without_labels=snapshots,
        )


class Joined(Rows):
    """The rows of true solves, and then further ones plus an offset."""

    def __init__(self, true: Side, more: Array, offset: Array | float) -> None:
        self._true, self._more, self._offset = true, more, offset

    def __len__(self) -> int:
        return len(self._true.rows) + len(self._more)

    def __getitem__(self, indices: Indices) -> Array:
        count, rows = np.searchsorted(indices, len(self._true.rows)), np.empty((len(indices), self._more.shape[1]))
        rows[:count] = self._true.take(indices[:count])
        np.add(self._more[indices[count:] - len(self._true.rows)], self._offset, out=rows[count:])
        return rows


def most_labels(n_labels: int, size: int) -> int:
    """How many labels of so many values each may be made."""
    return min(n_labels, MOST_VALUES // size)


def could_help(n_train: int, n_labels: int, size: int) -> bool:
    """Whether a set of so many training solves, of so many values each, is small enough to look for a teacher."""
    return OUTNUMBER * n_train <= most_labels(n_labels, size)


def best_teacher(
    snapshots: Snapshots, kind: Kind, unaided: Unaided, try_all: Callable[[float], Iterable[Trial]]
) -> tuple[Trial | None, str | None]:
    """The teacher whose student should be the most accurate. With "auto", none unless it should clearly help.

    Args:
        snapshots: The true solves.
        kind: What the user asked for.
        unaided: Scores the true solves alone.
        try_all: Tries the teachers, given that score.

    Returns:
        The teacher or None, and why. There is no reason if none gave labels.
    """
    alone = unaided(snapshots, False)
    if alone < EXACT and kind == "auto":
        return None, "the true solves alone leave no error to speak of"
    tried = [trial for trial in try_all(alone) if np.isfinite(trial.error)]
    if not tried:
        return None, None
    best = min(tried, key=lambda trial: trial.expected)
    if kind == "auto" and best.expected < CLEAR_GAIN * alone < BEYOND_NETWORKS * best.error:
        alone = unaided(snapshots, True)
    errors = "; ".join(f"{trial.teacher.name} {trial.error:.2g}" for trial in tried)
    why = f"held-out errors as shares of the solutions' spread: {errors}; the true solves alone {alone:.2g}"
    if kind == "auto" and not best.expected < CLEAR_GAIN * alone:
        return None, f"none would clearly help; {why}"
    return best, why


def labelled(label: Callable[[Indices], Array], count: int, outputs: Side) -> tuple[Indices, Array]:
    """The `numbers` and `deviations` of a lesson, from a function that labels draws by number, or gives NaN."""
    deviations = np.empty((count, outputs.space.size), np.float32)
    with tqdm(desc="Labelling", total=count, unit="label") as bar:
        for numbers in np.array_split(np.arange(count), min(ROUNDS, count)):
            deviations[numbers] = label(numbers) - outputs.mean
            bar.update(len(numbers))
    given = np.flatnonzero(np.isfinite(deviations).all(axis=1))
    return given, deviations[given]


class School:
    """Finds the best teacher for a stored set, and has it label.

    Args:
        snapshots: The true solves.
        store: Where they are kept.
        sampler: Their law.
        pool: The solver.
        coarse: Its cheaper version, if there is one.
    """

    def __init__(
        self, snapshots: Snapshots, store: Store, sampler: Any, pool: SolverPool, coarse: CoarseSolver | None = None
    ) -> None:
        self._snapshots, self._store, self._sampler, self._pool = snapshots, store, sampler, pool
        self._seed: int = store.about["seed"]
        self._coarse = coarse

    def lesson(self, kind: Kind, n_labels: int, unaided: Unaided, with_tangents: bool = True) -> Lesson:
        """The labels of the best teacher of a kind, if `best_teacher` takes one."""
        began, stored = time.perf_counter(), self._stored_tangents(with_tangents)
        evidence = self._evidence(stored) if with_tangents else Evidence.of_values(self._snapshots)
        spent = {"tangents": stored.seconds}
        figures: dict[str, Any] = {"n_tangents": sum(map(len, evidence.tangents.values())), "seconds": spent}

        best, why = None, None
        if evidence.tangents or self._coarse is not None:
            best, why = best_teacher(self._snapshots, kind, unaided, partial(self._try_all, evidence, kind, n_labels))
        chosen = time.perf_counter()
        spent["teacher"] = chosen - began
        if best is None:
            why = why or stored.failure or "no teacher applies to this problem and law"
            return self._with_coarse(Lesson(Choice("none", why, OPTION), figures))

        teacher, outputs = best.teacher, self._snapshots.outputs
        numbers, deviations = labelled(lambda n: teacher.label(self._draws(n, evidence)).solutions, best.count, outputs)
        spent["labels"], figures["error"] = time.perf_counter() - chosen, best.error
        why = f"{len(numbers)} labels; {why}"
        if best.seconds > self._store.usual_seconds:
            why += "; a true solve costs less than a label, so more --data.n_snapshots would be quicker"
        return self._with_coarse(Lesson(Choice(teacher.name, why, OPTION), figures, numbers, deviations))

    def forecast(self, kind: Kind, n_labels: int, alone: float, with_tangents: bool) -> float:
        """The score that the best teacher's student should reach, given a kernel's. No label is made."""
        evidence = self._evidence(self._stored_tangents(True)) if with_tangents else Evidence.of_values(self._snapshots)
        tried = self._try_all(evidence, kind, n_labels, alone)
        return min((trial.expected for trial in tried if np.isfinite(trial.error)), default=np.inf)

    def _try_all(self, evidence: Evidence, kind: Kind, n_labels: int, alone: float) -> Iterable[Trial]:
        most = most_labels(n_labels, self._pool.largest_size)
        seconds = max(LEAST_SECONDS, self._store.usual_seconds * len(self._snapshots.inputs.rows))
        spare = self._draws(np.arange(TIMED * max(2, self._pool.count)), evidence)
        return trials(Judge(evidence, spare, alone, most, seconds), self._pool, kind, self._coarse)

    def _with_coarse(self, lesson: Lesson) -> Lesson:
        """A lesson with the record of the cheaper version, and of how its solves went."""
        if self._coarse is None:
            return lesson
        why, failure = lesson.choice.reason, self._coarse.failure
        choice = replace(lesson.choice, reason=f"{why}; coarse solves failed, one with {failure}" if failure else why)
        figures = {**lesson.figures, "n_coarse_solves": self._coarse.pool.n_solves}
        return replace(lesson, choice=choice, figures=figures, coarse=self._coarse.record())

    def _stored_tangents(self, are_wanted: bool) -> StoredTangents:
        train = self._store.indices[self._snapshots.inputs.splits["train"]]
        stored = StoredTangents(self._store, self._sampler, train if are_wanted else train[:0])
        stored.complete(self._pool)
        return stored

    def _evidence(self, stored: StoredTangents) -> Evidence:
        indices = self._store.indices[: len(self._snapshots.inputs.rows)]
        by_row = {int(np.searchsorted(indices, index)): values for index, values in stored.read().items()}
        xi, uniform = normals(self._sampler.dimension, self._seed, indices), np.flatnonzero(self._sampler.is_uniform())
        return Evidence(self._snapshots, xi, stored.axes, by_row, tuple(uniform))

    def _draws(self, numbers: Indices, evidence: Evidence) -> Draws:
        return Draws(
            draw(self._sampler, self._seed, numbers, STREAM),
            normals(evidence.normals.shape[1], self._seed, numbers, STREAM),
        )
