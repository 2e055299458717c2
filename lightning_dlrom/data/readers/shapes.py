"""The points of each sample, and the cells that they share, from arrays or from mesh files."""

import glob
import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np

from lightning_dlrom.data.readers.files import KINDS, read
from lightning_dlrom.data.readers.folders import Kinds, find_cases
from lightning_dlrom.data.readers.lazy import ALL, Index, Lazy, Sliced
from lightning_dlrom.data.readers.source import Samples, Source
from lightning_dlrom.data.readers.stacks import stacked
from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Array, Indices
from lightning_dlrom.spaces.elements import as_vtk_block
from lightning_dlrom.spaces.formats import FAMILIES, explained, open_mesh, read_steps
from lightning_dlrom.spaces.matching import have_same_cells
from lightning_dlrom.spaces.mesh import Mesh
from lightning_dlrom.storage.inputs import split_key

MAX_COORDINATES = 3
_MESHES = (*FAMILIES, ".msh")
_KINDS = Kinds((*KINDS.known, ".msh"), _MESHES)
# By the count of a cell's nodes, and then of the coordinates that vary.
_CELLS = {
    2: dict.fromkeys((1, 2, 3), "line"),
    3: dict.fromkeys((2, 3), "triangle"),
    4: {2: "quad", 3: "tetra"},
    6: {2: "triangle"},
    8: {3: "hexahedron"},
    10: {3: "tetra"},
}


def read_points(given: Any, mesh: Mesh, role: str) -> Source:
    """The points of each sample, by sample, point and coordinate.

    Args:
        given: Mesh files without a key, which give three coordinates; or what `read` takes.
        mesh: The mesh whose points they are.
        role: What messages call an array in memory.
    """
    if paths := _mesh_files(given):
        return Source(stacked(_points_in(paths, mesh)), os.fspath(given), 0)
    return _arranged(read(given, role), len(mesh.points))


def with_coordinates(points: Source, count: int) -> Source:
    """Points without the coordinates beyond the first `count`."""
    return replace(points, array=Sliced(points.array, (ALL, ALL, slice(count))))


def _mesh_files(given: Any) -> list[Path]:
    if not isinstance(given, str | Path):
        return []
    path, key = split_key(given)
    paths = [path]
    if key is None and (path.is_dir() or (not path.exists() and glob.has_magic(str(path)))):
        found = find_cases(str(path), _KINDS)
        paths = [Path(found.root + name) for name in found.names]
    return paths if key is None and paths[0].suffix.lower() in _MESHES else []


def _points_in(paths: list[Path], reference: Mesh) -> Iterator[Array]:
    for name, mesh in _steps_of(paths[0]) if len(paths) == 1 else ((path, open_mesh(path)) for path in paths):
        if not have_same_cells(mesh, reference):
            raise InputError(
                f"{name} has other cells than the reference mesh ({len(mesh.points)} points against "
                f"{len(reference.points)}). Make every shape by moving the points of one mesh."
            )
        yield mesh.points.copy()


def _steps_of(path: Path) -> Iterator[tuple[object, Mesh]]:
    """The mesh of each step of a series, or the only one."""
    is_bare = True
    with explained(path):
        for step in read_steps(path) if path.suffix.lower() in FAMILIES else ():
            if step.arrays:
                is_bare = False
                yield step.name, step.arrays[0].load()[0]
    if is_bare:
        yield path, open_mesh(path)


class _Arranged(Lazy):
    """Samples whose flat values are taken in another order, and given its shape."""

    def __init__(self, samples: Samples, order: Indices) -> None:
        self.samples, self.order = samples, order
        self.shape, self.dtype = (len(samples), *order.shape), np.dtype(np.float64)

    def _read(self, index: Index) -> Any:
        return self.samples[np.arange(len(self.samples))[index[0]]][:, self.order[index[1:]]]


def _arranged(source: Source, count: int) -> Source:
    """An array with `count` points in each sample, whatever the order of its axes."""
    if source.variables:  # A key for each coordinate.
        width = len(source.variables)
        for way in (source, source.turned):
            if way is not None and width <= MAX_COORDINATES and way.shape[not way.axis] == width * count:
                order = np.arange(width * count).reshape(width, count).T
                return Source(_Arranged(Samples([(way, way.axis or 0)]), order), source.name, 0)
    elif len(source.shape) == 2:  # One sample, or one coordinate.
        array = np.asarray(source.array[...])
        is_one = source.shape[0] == count and source.shape[1] <= MAX_COORDINATES
        source = replace(source, array=array[None] if is_one else array[..., None])
    for sample, point, coordinate in permutations(range(3)) if len(source.shape) == 3 else ():
        if source.shape[point] == count and source.shape[coordinate] <= MAX_COORDINATES:
            samples = Samples([(source, sample)])
            order = np.arange(count * source.shape[coordinate]).reshape(samples.shape)
            return Source(_Arranged(samples, order if point < coordinate else order.T), source.name, 0)
    raise InputError(
        f"The mesh has {count} points, which {source.name} does not hold for each sample. Give an array of shape "
        f"(samples, {count}, coordinates), or a key for each coordinate, as in FILE:x,y."
    )


def mesh_of_cells(cells: Any, points: Any, mesh: Path | None) -> tuple[Mesh, str]:
    """The mesh of the first sample, and what messages call it.

    Args:
        cells: What `read` takes: the numbers of each cell's points, from 0 or from 1, in rows or in columns.
        points: The points of all samples.
        mesh: The user's mesh file, which must not be given too.
    """
    if points is None or mesh is not None:
        raise InputError("Give --data.cells with --data.points, in place of --data.mesh.")
    source = read(cells, "the cells")
    numbers = np.asarray(source.array[...])
    if numbers.ndim != 2 or not np.array_equal(numbers, numbers.round()) or numbers.min() not in (0, 1):
        raise InputError(f"{source.name} is no table of point numbers that start at 0 or 1. Give a row for each cell.")
    numbers = (numbers - numbers.min()).astype(np.int64)
    numbers = numbers if numbers.shape[1] in _CELLS else numbers.T

    shapes = _arranged(read(points, "the points"), int(numbers.max()) + 1)
    each = (shapes.array[i : i + 1][0] for i in range(shapes.shape[0]))
    first = next((shape for shape in each if np.isfinite(shape).all()), None)
    if first is None:
        raise InputError(f"{shapes.name} has NaN or infinity in every sample. Check the file and its key.")
    varying = int(np.count_nonzero(np.ptp(first, axis=0)))
    if (name := _CELLS.get(numbers.shape[1], {}).get(varying)) is None:
        raise InputError(
            f"{source.name} has shape {source.shape}, which gives no usual cells in {varying} dimensions. Give the "
            "mesh of one sample as --data.mesh instead."
        )
    return Mesh.of_blocks(first, [as_vtk_block(name, numbers, first, source.name)]), source.name
