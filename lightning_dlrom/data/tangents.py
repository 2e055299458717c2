"""The tangents of a stored set: a file for each sample that has them, beside the chunks of solutions."""

from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from lightning_dlrom.data.store import Store
from lightning_dlrom.fields.laws import normals
from lightning_dlrom.problems.base import Solver
from lightning_dlrom.problems.pool import SolverPool
from lightning_dlrom.problems.system import Tangents
from lightning_dlrom.spaces import Array, Indices
from lightning_dlrom.storage import Format
from lightning_dlrom.storage.hdf5 import read_tree, write_tree

AXES = Format("axes of tangents", 1)
TANGENTS = Format("tangents", 1)

_DAMAGED = "Delete the folder `tangents` of that set, and they will be computed again."
# Samples get tangents until there are so many, or they hold so many values.
MOST_TANGENTS, MOST_VALUES = 6000, 2**27
# Or until they have taken so many CPU seconds, and more than all the set's solves.
LEAST_SECONDS = 30.0


def write_tangents(folder: Path, index: int, tangents: Tangents) -> None:
    """Store those of one sample, or why it has none. Single precision is more than any teacher needs."""
    tree = {"values": tangents.values.astype(np.float32), "seconds": tangents.seconds, "failure": tangents.failure}
    write_tree(folder / "tangents" / f"sample-{index:08d}.h5", TANGENTS, tree)


class StoredTangents:
    """Those that a set has, and those that it should get.

    Args:
        store: The set.
        sampler: Its law.
        candidates: The samples that may get tangents, in increasing order.
    """

    def __init__(self, store: Store, sampler: Any, candidates: Indices) -> None:
        self._store, self._sampler, self._candidates = store, sampler, candidates
        self._folder = store.folder / "tangents"
        self._heads: dict[int, dict[str, Any]] = {}

    @cached_property
    def axes(self) -> Array:
        """The directions of ξ, one in each row. They are found once for the set."""
        from lightning_dlrom.teachers.axes import leading_axes

        path = self._folder / "axes.h5"
        if not path.exists():
            write_tree(path, AXES, {"axes": leading_axes(self._sampler, self._store.spaces[0])})
        axes: Array = read_tree(path, AXES, _DAMAGED)["axes"]
        return axes

    def _path(self, index: int) -> Path:
        return self._folder / f"sample-{index:08d}.h5"

    @cached_property
    def _wanted(self) -> list[int]:
        count = len(self.axes) if len(self._candidates) else 0
        most = min(MOST_TANGENTS // (1 + count), MOST_VALUES // (count * self._store.spaces[1].size)) if count else 0
        return [int(index) for index in self._candidates[:most]]

    def _look(self) -> dict[int, dict[str, Any]]:
        """The seconds and the failure of each wanted sample that is done."""
        for index in self._wanted:
            if index not in self._heads and self._path(index).exists():
                self._heads[index] = read_tree(self._path(index), TANGENTS, _DAMAGED, ("seconds", "failure"))
        return self._heads

    @property
    def seconds(self) -> float:
        """The CPU time that they took."""
        return float(sum(head["seconds"] for head in self._look().values()))

    @property
    def failure(self) -> str | None:
        """Why the form cannot be differentiated, if no sample could be."""
        failures = [head["failure"] for head in self._look().values()]
        return failures[0] if failures and all(failures) else None

    def directions(self, indices: Indices, solve_seconds: float = 0.0) -> dict[int, Array]:
        """The changes of the input along the axes, for those of some samples that are still to get tangents.

        Args:
            indices: The samples.
            solve_seconds: How long a solve takes, if the set does not know yet.
        """
        from lightning_dlrom.teachers.axes import directions

        missing = [index for index in indices.tolist() if index in self._wanted and index not in self._look()]
        allowed = max(LEAST_SECONDS, max(solve_seconds, self._store.usual_seconds) * len(self._candidates))
        if not missing or self.failure or self.seconds > allowed:
            return {}
        xi = normals(self._sampler.dimension, self._store.about["seed"], missing)
        return {index: directions(self._sampler, at, self.axes) for index, at in zip(missing, xi, strict=True)}

    def complete(self, pool: SolverPool) -> None:
        """Differentiate stored solutions that lack their tangents. Only a trajectory is solved again for that."""
        missing = np.array([index for index in self._wanted if index not in self._look()], int)
        for some in np.split(missing, range(pool.count, len(missing), pool.count)):
            if not (directions := self.directions(some)):
                return
            pairs = (self._store.read(key, some) for key in ("inputs", "outputs"))
            pool.apply(partial(_differentiate, self._store.folder), some, np.stack(list(directions.values())), *pairs)
            pool.n_solves += len(some) * (pool.output_space.times is not None)

    def read(self) -> dict[int, Array]:
        """By sample, with a row for each axis."""
        done = [index for index, head in sorted(self._look().items()) if not head["failure"]]
        return {index: read_tree(self._path(index), TANGENTS, _DAMAGED, ("values",))["values"] for index in done}


def _differentiate(folder: Path, solver: Solver, *blocks: Array) -> None:
    for index, directions, mu, u in zip(*blocks, strict=True):
        write_tangents(folder, int(index), solver.differentiated(mu, directions, u)[1])
