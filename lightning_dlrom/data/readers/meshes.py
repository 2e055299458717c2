"""Files that hold a mesh beside their snapshots."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from lightning_dlrom.data.readers.source import Source, choose_key
from lightning_dlrom.errors import InputError
from lightning_dlrom.executors import LocalWorkers
from lightning_dlrom.problems.lazy import INSTALL, has_firedrake
from lightning_dlrom.spaces.meshes import open_mesh, space_on


def _values(
    source: object, key: str | None, cells: list[Any], on_points: dict[str, Any], on_cells: dict[str, Any]
) -> Any:
    key = choose_key(source, key, {*on_points, *on_cells})
    if key in on_points:
        return np.asarray(on_points[key])
    top = max(block.dim for block in cells)
    return np.concatenate([values for block, values in zip(cells, on_cells[key], strict=True) if block.dim == top])


def _source(samples: list[Any], points: Any, cells: list[Any], name: str) -> Source:
    array = np.stack(samples)
    return Source(array, name, 0, space_on(points, cells, array.shape[1:], name))


def read_vtu_folder(folder: Path, key: str | None, name: str) -> Source:
    """One snapshot from each .vtu file, in the order of the numbers in their names."""
    paths = [path for path in folder.iterdir() if path.suffix.lower() == ".vtu" and not path.name.startswith(".")]
    paths.sort(key=lambda path: [int(t) if i % 2 else t for i, t in enumerate(re.split(r"(\d+)", path.name))])
    if not paths:
        raise InputError(
            f"The folder {folder} holds no .vtu files. For a set that `generate` made, use --data.snapshots."
        )
    first, samples = open_mesh(paths[0]), []
    for path in paths:
        mesh = open_mesh(path)
        if mesh.points.shape != first.points.shape or np.abs(mesh.points - first.points).max() > 1e-6 * np.ptp(
            first.points
        ):
            raise InputError(f"{path} is on another mesh than {paths[0].name}. Interpolate all snapshots to one mesh.")
        samples.append(_values(path, key, mesh.cells, mesh.point_data, mesh.cell_data))
    return _source(samples, first.points, first.cells, name)


def read_xdmf(path: Path, key: str | None, name: str) -> Source:
    """One snapshot from each step of a time series."""
    import meshio

    with meshio.xdmf.TimeSeriesReader(path) as reader:
        points, cells = reader.read_points_cells()
        samples = [_values(path, key, cells, *reader.read_data(step)[1:]) for step in range(reader.num_steps)]
    return _source(samples, points, cells, name)


def read_checkpoint(path: Path, key: str | None, name: str) -> Source:
    """One snapshot from each index of a function in a Firedrake CheckpointFile."""
    if not has_firedrake():
        raise InputError(f"{path} is a Firedrake checkpoint, which only Firedrake can read. {INSTALL}.")
    import h5py

    from lightning_dlrom.problems.firedrake.checkpoints import load_series

    owners: dict[str, str] = {}

    def visit(place: str, item: Any) -> None:
        if found := re.search(r"firedrake_(?:mixed_)?meshes/([^/]+)/.*firedrake_(?:mixed_)?functions/([^/]+)$", place):
            owners[found[2]] = found[1]

    with h5py.File(path, "r", locking=False) as file:
        file.visititems(visit)
    function = choose_key(path, key, (name for name in owners if not name.endswith("_coordinates")))
    with LocalWorkers(1).start() as worker:
        array, space = worker.submit(load_series, path, owners[function], function).result()
    return Source(array, name, 0, space)
