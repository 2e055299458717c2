"""Files that hold a mesh beside their snapshots."""

import re
from pathlib import Path
from typing import Any

from lightning_dlrom.data.readers.mesh_series import Series
from lightning_dlrom.data.readers.mesh_variables import space_of, variables_of
from lightning_dlrom.data.readers.source import Source, choose_key
from lightning_dlrom.data.readers.stacks import stacked
from lightning_dlrom.errors import InputError
from lightning_dlrom.executors import LocalWorkers
from lightning_dlrom.problems.lazy import INSTALL, has_firedrake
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
    notes, points = tuple(sorted(series.notes)), series.shapes.array()
    rows = rows.reshape(len(rows), *shape)
    return Source(rows, name, 0, space, notes=notes, points_move=points is not None, points=points)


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
