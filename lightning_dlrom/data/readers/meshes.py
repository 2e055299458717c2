"""Files that hold a mesh beside their snapshots."""

import re
import tempfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from lightning_dlrom.data.readers.mesh_series import Series
from lightning_dlrom.data.readers.mesh_variables import space_of, variables_of
from lightning_dlrom.data.readers.source import Source, choose_key
from lightning_dlrom.errors import InputError, StorageError
from lightning_dlrom.executors import LocalWorkers
from lightning_dlrom.problems.lazy import INSTALL, has_firedrake
from lightning_dlrom.snapshots import IN_MEMORY_BYTES
from lightning_dlrom.spaces import Array
from lightning_dlrom.spaces.formats import FAMILIES, explained, read_steps
from lightning_dlrom.storage.hdf5 import opened_to_read

MESH_SUFFIXES = tuple(FAMILIES)


def read_mesh_file(path: Path, key: str | None, name: str, like: Source | None = None) -> Source:
    """One snapshot from each step of a file, with the space of its mesh.

    Args:
        path: A file with one of `MESH_SUFFIXES`.
        key: The names of its arrays, with commas between them. "cells/p" and "points/p" choose between two of one
            name. None stands for the only array.
        name: What messages call the source.
        like: Snapshots that these must match. If they came from a mesh file, these are brought into their numbering
            and share their space; another mesh is refused.

    Returns:
        A source whose first axis counts the steps. Several arrays lie end to end.
    """
    space, variables = None, []
    if like is not None and like.space is not None and like.space.mesh and like.space.mesh["arrays"]:
        space, variables = like.space, variables_of(like.space.mesh, like.name)
    series = Series(path, key, variables)
    with explained(path):
        rows = stacked(series.rows(read_steps(path)))
    space = space or space_of([series.variables[place] for place in sorted(series.variables)])
    shape = space.shape if space.size == rows.shape[1] else space.shape[1:]  # The space may be one of trajectories.
    notes, has_moved = tuple(sorted(series.notes)), any(each.has_moved for each in series.variables.values())
    return Source(rows.reshape(len(rows), *shape), name, 0, space, notes=notes, points_move=has_moved)


def stacked(rows: Iterator[Array]) -> Array:
    """Equally long rows as one array, which lies in a temporary file if it is too large for memory."""
    held: list[Array] = []
    for row in rows:
        held.append(row)
        # Stacking needs room for a second copy.
        if 2 * len(held) * row.nbytes > IN_MEMORY_BYTES:
            return _on_disk(chain(held, rows), len(row))
    return np.array(held)


def _on_disk(rows: Iterator[Array], length: int) -> Array:
    try:
        with tempfile.TemporaryFile() as file:
            for row in rows:
                file.write(np.ascontiguousarray(row, np.float64).data)
            file.flush()
            return np.memmap(file, np.float64, "r").reshape(-1, length)
    except OSError as error:
        raise StorageError(
            f"Cannot keep the snapshots in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a folder with room."
        ) from error


def read_checkpoint(path: Path, key: str | None, name: str) -> Source:
    """One snapshot from each index of a function in a Firedrake CheckpointFile."""
    if not has_firedrake():
        raise InputError(f"{path} is a Firedrake checkpoint, which only Firedrake can read. {INSTALL}.")
    from lightning_dlrom.problems.firedrake.checkpoints import load_series

    owners: dict[str, str] = {}

    def visit(place: str, item: Any) -> None:
        if found := re.search(r"firedrake_(?:mixed_)?meshes/([^/]+)/.*firedrake_(?:mixed_)?functions/([^/]+)$", place):
            owners[found[2]] = found[1]

    with opened_to_read(path) as file:
        file.visititems(visit)
    function = choose_key(path, key, (name for name in owners if not name.endswith("_coordinates")))
    with LocalWorkers(1).start() as worker:
        array, space = worker.submit(load_series, path, owners[function], function).result()
    return Source(array, name, 0, space)
