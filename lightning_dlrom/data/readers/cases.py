"""One mesh file or one table for each case, each read once, since that is slow."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from lightning_dlrom.data.readers.keyed import joined, sliced
from lightning_dlrom.data.readers.lazy import Index, check_shape
from lightning_dlrom.data.readers.points import on_points
from lightning_dlrom.data.readers.source import Source, some
from lightning_dlrom.data.readers.stacks import ShapeStack, stacked
from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Array, Space
from lightning_dlrom.spaces.mesh import finest_mesh
from lightning_dlrom.spaces.space import sorted_order

# Coordinates and the variables of a flow take about as many columns. A wider table without names is a grid.
MAX_VARIABLES = 10
# Each file may add a remark of its own, and a run prints only a few lines.
MAX_NOTES = 3

_COORDINATE = re.compile(r"[xyz](\W.*)?|points:\d", re.IGNORECASE)

ReadOne = Callable[[Path, Source | None], Source]
"""Reads a file. It is given the first case, whose mesh need not be built again."""


def stack_meshes(
    paths: list[Path], cases: list[str], first: Source, read_one: ReadOne, cut: Index | None, name: str
) -> Source:
    """The cases of files that hold a mesh. A file with several steps is a trajectory.

    Args:
        paths: The files.
        cases: Their names.
        first: What the first of them holds.
        read_one: Reads another.
        cut: A slice of the cases and then of the steps.
        name: What messages call the result.
    """
    mesh = first.space
    assert mesh is not None
    # Steps are cut before the cases are stacked, so that runs of unlike length can each give their last.
    steps = cut[1:] if cut and first.shape[0] > 1 and cut[0] is not ... else None
    shape = sliced(first, steps).shape
    notes: dict[str, None] = {}
    reference, shapes, moves_in_time = finest_mesh(mesh), ShapeStack(), []

    def row_of(path: Path) -> Array:
        source = first if path is paths[0] else read_one(path, first)
        if source.space is not mesh and (source.space is None or source.space.digest != mesh.digest):
            raise InputError(f"{path} is on another mesh than {paths[0]}. Interpolate all cases to one mesh.")
        source = sliced(source, steps)
        notes.update(dict.fromkeys(source.notes))
        if reference is not None:
            shapes.append(None if source.points is None else source.points[0], reference.points)
        moves_in_time.append(source.points is not None and not (source.points == source.points[0]).all())
        if source.shape[0] != shape[0]:
            raise InputError(
                f"{path} has {source.shape[0]} steps, but {paths[0]} has {shape[0]}. Take the same steps of each with "
                "a slice, such as :u[:,-1] for the last."
            )
        return np.ravel(source.array[...])

    array = stacked(map(row_of, paths)).reshape(len(paths), *shape)
    if shape[0] == 1:
        array, space = array[:, 0], mesh
    else:
        # The space of a trajectory is known already if these are test files.
        space = mesh if mesh.shape == shape else mesh.over(np.arange(shape[0], dtype=float))
    source = Source(array, name, 0, space, notes=tuple(notes)[:MAX_NOTES], cases=cases)
    if (points := shapes.array()) is not None:
        source = replace(source, points_move=True, points=None if any(moves_in_time) else points)
    return sliced(source, cut[:1] if cut and steps is not None else cut)


def stack_tables(paths: list[Path], first: Source, read_one: ReadOne, wanted: list[str] | None, name: str) -> Source:
    """The cases of tables: each is one row of parameters, or has a row for each point.

    Args:
        paths: The files.
        first: What the first of them holds.
        read_one: Reads another.
        wanted: The columns that the user named. Without them, those that only give the points are left out.
        name: What messages call the result.
    """
    array = np.empty((len(paths), *first.shape))
    for number, path in enumerate(paths):
        source = read_one(path, first) if number else first
        check_shape(source.shape, path, first.shape, paths[0])
        array[number] = _arranged_as(first, source)
    if len(array[0]) == 1:
        return Source(array[:, 0], name, 0, columns=first.columns, table=True, notes=first.notes)
    return _by_points(array, first.columns, wanted, name, first.notes)


def _arranged_as(first: Source, table: Source) -> Array:
    """A table's values in the first one's order of columns, and of rows if those have ids or names."""
    if sorted(table.columns or []) != sorted(first.columns or []):
        raise InputError(f"{table.name} has other columns than {first.name}. Give all cases the same.")
    values = table.array
    if table.columns and first.columns and table.columns != first.columns:
        values = values[:, [table.columns.index(column) for column in first.columns]]
    for header, cells in first.labels.items():
        own = table.labels.get(header, cells)
        if own != cells and len(set(cells)) == len(cells) and set(own) == set(cells):
            rows = {cell: row for row, cell in enumerate(own)}
            return values[[rows[cell] for cell in cells]]
    return values


def _by_points(
    array: Array, columns: list[str] | None, wanted: list[str] | None, name: str, notes: tuple[str, ...]
) -> Source:
    """The variables in tables that have a row for each point, all in the first table's order of points."""
    names = columns or [f"column {i + 1}" for i in range(array.shape[2])]
    is_grid = len(names) > MAX_VARIABLES and not any(column[:1].isalpha() for column in columns or [])
    others = [i for i, column in enumerate(names) if column not in (wanted or [])]
    coordinates = [] if is_grid else _coordinates(array, others)
    kept = [names.index(column) for column in wanted] if wanted else [i for i in others if i not in coordinates]

    points = array[0][:, coordinates]
    if moved := [table for table in array if not np.array_equal(table[:, coordinates], points)]:
        for table in moved:
            table[sorted_order(points)] = table[sorted_order(table[:, coordinates])]
        notes += (f"put the rows of {len(moved)} files in the order of the first file's points",)
    if unlike := [names[i] for i in others if i not in coordinates + kept and _COORDINATE.fullmatch(names[i])]:
        notes += (f"{some(unlike)} differs between the files, so their rows are taken as they stand",)
    if coordinates and not wanted:
        notes += (f"left out {some([names[i] for i in coordinates])}, the same in every case",)
    if len(kept) > MAX_VARIABLES:
        return Source(array[:, :, kept], name, 0, notes=notes)
    space = _space_at({names[i]: array[0, :, i] for i in coordinates})
    variables = {names[i]: Source(array[:, :, i], name, 0, space, key=names[i] if columns else None) for i in kept}
    source = joined(variables, name) if len(kept) > 1 else variables[names[kept[0]]]
    return replace(source, space=space and Space.product(dict.fromkeys(variables, space)), notes=notes, turned=None)


def _space_at(columns: dict[str, Array]) -> Space | None:
    """The space on the points that the columns x, y and z give, if those alone tell the rows apart."""
    names = sorted(filter(_COORDINATE.fullmatch, columns), key=str.casefold)
    points = np.array([columns[name] for name in names if np.ptp(columns[name])]).T
    return on_points(points) if points.size and len(np.unique(points, axis=0)) == len(points) else None


def _coordinates(array: Array, columns: list[int]) -> list[int]:
    """Those of some columns that place the rows: every case has the same values in them, and no two rows do."""
    same = [i for i in columns if (array[:, :, i] == array[0, :, i]).all()]
    in_any_order = (i for i in columns if all(np.array_equal(np.sort(a[:, i]), np.sort(array[0, :, i])) for a in array))
    for found in (same, in_any_order):
        places = list(found)
        if 0 < len(places) < array.shape[2] and len(np.unique(array[0][:, places], axis=0)) == array.shape[1]:
            return places
    # Points may repeat, as those of a discontinuous field do.
    return same if len(same) < array.shape[2] else []
