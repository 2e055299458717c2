"""Samples as files for ParaView."""

import html
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.spatial import KDTree

from lightning_dlrom.spaces import POINTS
from lightning_dlrom.spaces.cells import Cells
from lightning_dlrom.spaces.elements import as_vtk_block
from lightning_dlrom.spaces.evaluation import evaluation
from lightning_dlrom.spaces.matching import SAME_PLACE
from lightning_dlrom.spaces.mesh import GHOSTS, Mesh, finest_mesh
from lightning_dlrom.spaces.moving import Carried
from lightning_dlrom.spaces.on_mesh import space_of_arrays
from lightning_dlrom.spaces.space import Array, Field, Indices, Space

# By dimension: VTK's name for a cell, and our corners in its order.
_VTK_SIMPLICES = {1: ("line", [0, 1]), 2: ("triangle", [0, 1, 2]), 3: ("tetra", [0, 1, 2, 3])}
_VTK_BOXES = {2: ("quad", [0, 2, 3, 1]), 3: ("hexahedron", [0, 4, 6, 2, 1, 5, 7, 3])}

Derived = Mapping[str, tuple[Array, Space]]
NONE_DERIVED: Derived = MappingProxyType({})


def write_vtu(path: str | Path, samples: Array, space: Space, derived: Derived = NONE_DERIVED) -> list[Path]:
    """Write each field's values at the mesh's points, or in its cells if it is constant there.

    A space that came from a mesh file is written with that file's points, cells, order and names.
    Several samples or times give numbered files, which ParaView opens as one series.

    Args:
        path: The file.
        samples: One sample or a batch.
        space: Their space.
        derived: Further outputs of the same samples by name, each with its space. Numbers become field data, and
            "points" moves the mesh.

    Returns:
        The files that were written.
    """
    from lightning_dlrom.spaces.formats.vtk import write_grid

    paths = series_paths(Path(path), np.size(samples) // space.size, space)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    for name, grid in zip(paths, series_grids(samples, space, derived), strict=True):
        write_grid(name, grid)
    return paths


def series_paths(path: Path, count: int, space: Space) -> list[Path]:
    """The files for `count` samples: one for each sample and time."""
    files = count * len(_with_users_fields(space).field().dofs)
    return [path] if files == 1 else [path.with_stem(f"{path.stem}_{number:04d}") for number in range(files)]


class _Column(NamedTuple):
    """One array of the files.

    Attributes:
        name: Its name.
        field: Where its values lie in a sample.
        in_cells: Whether it is cell data.
        matrix: From the field's nodes to the mesh's points or cells, unless those are the same.
        components: How many it is written with.
    """

    name: str
    field: Field
    in_cells: bool
    matrix: sp.csr_array | None
    components: int


def series_grids(samples: Array, space: Space, derived: Derived = NONE_DERIVED) -> Iterator[Any]:
    """A `pyvista.UnstructuredGrid` with the values of each sample at each time. The arguments are `write_vtu`'s."""
    import pyvista as pv

    space = _with_users_fields(space)
    fields = {name: field for name, field in space.fields.items() if field.nodes.shape[1]}
    mesh = finest_mesh(space) or _mesh_of(fields or space.fields)
    arrays, is_users = space.mesh["arrays"] if space.mesh else [], bool(space.mesh)
    rows = np.reshape(samples, (-1, space.size))
    columns = [(column, rows) for column in _columns(fields, arrays, mesh, is_users)]

    numbers, points, carried = [], rows, None
    for name, (values, part) in derived.items():
        flat = np.reshape(values, (len(rows), part.size))
        if name == POINTS:
            points, carried = flat, Carried(mesh.points, part)
            continue
        named = {name if len(part.fields) == 1 else f"{name} {own}": field for own, field in part.fields.items()}
        placed = {key: field for key, field in named.items() if field.nodes.shape[1] == mesh.vertices.shape[1]}
        on_boundary = {key: field for key, field in placed.items() if Cells.of(field).dimension < mesh.dimension}
        inside = {key: field for key, field in placed.items() if key not in on_boundary}
        columns += [(column, flat) for column in _columns(inside, [], mesh, is_users)]
        columns += [(_boundary_column(key, field, mesh), flat) for key, field in on_boundary.items()]
        numbers += [(key, field, flat) for key, field in named.items() if key not in placed]

    empty, times = mesh.grid(), len(space.field().dofs)
    if mesh.ghosts is not None:
        empty.cell_data[GHOSTS] = mesh.ghosts
    for sample, time in np.ndindex(len(rows), times):
        grid = empty.copy(deep=False)
        if carried is not None:
            grid.SetPoints(pv.vtk_points(carried(points[sample]).astype(float)))
        # VTK writes names into its XML as they are.
        for column, flat in columns:
            data = grid.cell_data if column.in_cells else grid.point_data
            data[html.escape(column.name)] = _values(column, flat[sample, _dofs_at(column.field, time, times)].T, mesh)
        for name, field, flat in numbers:
            grid.field_data[html.escape(name)] = flat[sample, _dofs_at(field, time, times)].ravel()
        yield grid


def _dofs_at(field: Field, time: int, times: int) -> Indices:
    """A field's dofs in the file of one of so many times. One with other times shows its last state in all."""
    return field.dofs[time if len(field.dofs) == times else -1]


def _with_users_fields(space: Space) -> Space:
    """The space with the arrays of the user's file as its fields, if it was divided otherwise for learning."""
    if not space.mesh or not space.mesh["arrays"] or any(a["field"] in space.fields for a in space.mesh["arrays"]):
        return space
    step = space_of_arrays(space.mesh)
    return space if space.size % step.size else step.over(np.arange(space.size // step.size, dtype=float))


def _mesh_of(fields: dict[str, Field]) -> Mesh:
    """The first field's cells, by their corners."""
    cells = Cells.of(next(iter(fields.values())))
    name, order = (_VTK_BOXES if cells.boxes else _VTK_SIMPLICES)[cells.dimension]
    corners = cells.corners[:, order]
    vertices, numbers = np.unique(corners.reshape(-1, corners.shape[2]), axis=0, return_inverse=True)
    return Mesh.of_blocks(vertices, [as_vtk_block(name, numbers.reshape(corners.shape[:2]), vertices, "The space")])


def _columns(fields: dict[str, Field], arrays: list[dict[str, Any]], mesh: Mesh, is_users: bool) -> list[_Column]:
    """What to write for some fields, given the `arrays` of the user's file that they came from, if any."""
    names = {array["field"]: array["name"] for array in arrays}
    columns = []
    for name, field in fields.items():
        in_cells, count = field.degree == 0, field.dofs.shape[1]
        places = (mesh.centres[mesh.domain] if in_cells else mesh.points)[:, : field.nodes.shape[1]]
        is_own = is_users and len(places) == len(field.nodes) and (in_cells or np.array_equal(places, field.nodes))
        # ParaView takes only three components for a vector.
        components = 3 if count == 2 and not arrays else count
        matrix = None if is_own else evaluation(field, places)[0]
        columns.append(_Column(names.get(name, name), field, in_cells, matrix, components))
    return columns


def _boundary_column(name: str, field: Field, mesh: Mesh) -> _Column:
    """A field on a part of the boundary, which is NaN at all other points."""
    corners = Cells.of(field).corners.reshape(-1, field.nodes.shape[1])
    is_on = KDTree(corners).query(mesh.vertices)[0] <= SAME_PLACE * np.ptp(mesh.vertices, axis=0).max()
    matrix = sp.diags_array(np.where(is_on, 1.0, np.nan)) @ evaluation(field, mesh.vertices)[0]
    return _Column(name, field, False, sp.csr_array(matrix), field.dofs.shape[1])


def _values(column: _Column, nodal: Array, mesh: Mesh) -> Array:
    """The array for the file, from a row of components for each node."""
    values = nodal if column.matrix is None else column.matrix @ nodal
    values = np.pad(values, [(0, 0), (0, column.components - values.shape[1])])
    if column.in_cells:
        # The cells that mark the boundary have no value.
        in_domain, values = values, np.full((len(mesh.kinds), column.components), np.nan)
        values[mesh.domain] = in_domain
    return values[:, 0] if column.components == 1 else values
