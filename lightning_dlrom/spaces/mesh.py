"""A mesh as a user's file holds it: the same points and cells in the same order, in VTK's terms."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces.space import Array, Indices, Space

# VTK's flag, in the array of this name, for a cell that another piece of a parallel run owns.
GHOSTS, DUPLICATE_CELL = "vtkGhostType", 1


class Block(NamedTuple):
    """Cells of one kind with equally many nodes.

    Attributes:
        kind: VTK's number for the kind.
        numbers: The place of each among all cells.
        nodes: The points of each, as rows.
    """

    kind: int
    numbers: Indices
    nodes: Indices


@dataclass(frozen=True, eq=False)
class Mesh:
    """Points and cells. Only the cells of the highest dimension make up the domain; the others mark its boundary.

    Attributes:
        points: Three coordinates for each.
        kinds: VTK's number for the kind of each cell.
        offsets: Where each cell starts in `connectivity`, and where the last one ends.
        connectivity: The points of all cells, end to end.
        ghosts: VTK's ghost flags of the cells, if the mesh came in overlapping pieces.
        faces: For polyhedra, the offsets and points of all faces, and the offsets and faces of all cells.
    """

    points: Array
    kinds: Indices
    offsets: Indices
    connectivity: Indices
    ghosts: Indices | None = None
    faces: list[Indices] | None = None

    @classmethod
    def of_blocks(cls, points: Array, blocks: list[tuple[int, Indices]]) -> Self:
        """A mesh from points with up to three coordinates, and pairs of a kind and its cells' nodes."""
        counts = [len(nodes) for _, nodes in blocks]
        return cls(
            np.pad(points, [(0, 0), (0, 3 - points.shape[1])]),
            np.repeat([kind for kind, _ in blocks], counts).astype(np.uint8),
            np.r_[0, np.repeat([nodes.shape[1] for _, nodes in blocks], counts).cumsum()].astype(np.int64),
            np.concatenate([nodes.ravel() for _, nodes in blocks] or [np.empty(0, np.int64)]).astype(np.int64),
        )

    @classmethod
    def of_grid(cls, grid: Any) -> Self:
        """A mesh that shares the arrays of a `vtkUnstructuredGrid` with cells."""
        from vtkmodules.util.numpy_support import vtk_to_numpy

        def arrays(cells: Any) -> list[Indices]:
            return [vtk_to_numpy(cells.GetOffsetsArray()), vtk_to_numpy(cells.GetConnectivityArray())]

        ghosts, faces = grid.GetCellData().GetArray(GHOSTS), grid.GetPolyhedronFaces()
        offsets, connectivity = arrays(grid.GetCells())
        return cls(
            vtk_to_numpy(grid.GetPoints().GetData()),
            vtk_to_numpy(grid.GetCellTypes()),
            offsets,
            connectivity,
            None if ghosts is None else vtk_to_numpy(ghosts),
            arrays(faces) + arrays(grid.GetPolyhedronFaceLocations()) if faces and faces.GetNumberOfCells() else None,
        )

    def grid(self) -> Any:
        """A new `pyvista.UnstructuredGrid` of these points and cells."""
        import pyvista as pv

        def cells(offsets: Any, members: Any) -> Any:
            return pv.CellArray.from_arrays(offsets, members, deep=True)

        grid = pv.UnstructuredGrid()
        grid.points = self.points
        kinds, nodes = pv.convert_array(self.kinds.astype(np.uint8), deep=True), cells(self.offsets, self.connectivity)
        if self.faces is None:
            grid.SetCells(kinds, nodes)
        else:
            grid.SetPolyhedralCells(kinds, nodes, cells(*self.faces[2:]), cells(*self.faces[:2]))
        return grid

    def state(self) -> dict[str, Any]:
        """Arrays from which `Mesh(**state)` rebuilds the mesh."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def check(self, source: object) -> None:
        """Refuse a mesh with no domain, or whose cells name points that it lacks."""
        numbers = np.concatenate([self.connectivity, *(self.faces or [])[1:2]])
        if not len(numbers) or not self.dimension:
            raise InputError(f"{source} has no lines, surfaces or volumes. Write it with its cells.")
        if numbers.min() < 0 or numbers.max() >= len(self.points) or not np.isfinite(self.points).all():
            raise InputError(f"{source} is damaged: its cells use points that it does not hold. Write it again.")

    @cached_property
    def _dimensions(self) -> Indices:
        import pyvista as pv

        kinds, places = np.unique(self.kinds, return_inverse=True)
        return np.array([pv.CellType(kind).dimension for kind in kinds])[places]

    @property
    def dimension(self) -> int:
        """That of the domain, which on a surface is below that of the points."""
        return int(self._dimensions.max())

    @cached_property
    def domain(self) -> Indices:
        """The numbers of the cells of the highest dimension."""
        return np.flatnonzero(self._dimensions == self.dimension)

    @cached_property
    def owned(self) -> Indices:
        """The same without ghosts, so that they cover the domain once."""
        return self.domain if self.ghosts is None else self.domain[self.ghosts[self.domain] & DUPLICATE_CELL == 0]

    @cached_property
    def vertices(self) -> Array:
        """The points in double precision, without the coordinates that only pad a flat mesh to three."""
        varying = np.flatnonzero(np.ptp(self.points, axis=0) > 0)
        return self.points[:, : max(self.dimension, varying.max(initial=0) + 1)].astype(np.float64)

    def blocks(self, numbers: Indices) -> Iterator[Block]:
        """Some of the cells, sorted into blocks."""
        kinds, counts = self.kinds[numbers], np.diff(self.offsets)[numbers]
        for kind in np.unique(kinds):
            for count in np.unique(counts[kinds == kind]):
                alike = numbers[(kinds == kind) & (counts == count)]
                nodes = self.connectivity[self.offsets[alike, None] + np.arange(count)]
                yield Block(int(kind), alike, nodes.astype(np.int64))

    @cached_property
    def used(self) -> Indices:
        """The numbers of the points that the domain's cells use."""
        return np.unique(self.connectivity[np.isin(self.cell_of_entry, self.domain)])

    @property
    def cell_of_entry(self) -> Indices:
        """The cell that each entry of `connectivity` belongs to."""
        return np.repeat(np.arange(len(self.kinds)), np.diff(self.offsets))

    @property
    def centres(self) -> Array:
        """The mean of each cell's points."""
        return _means(self.points[self.connectivity], self.cell_of_entry, len(self.kinds))

    @property
    def centres_around_points(self) -> Array:
        """For each point, the mean of its cells' centres."""
        return _means(self.centres[self.cell_of_entry], self.connectivity, len(self.points))

    def without_unused_points(self) -> Self:
        """The domain's cells alone, with the points that they use in the same order."""
        number = np.zeros(len(self.points), np.int64)
        number[self.used] = np.arange(len(self.used))
        faces = None
        if self.faces is not None:
            starts, points, cell_starts, cell_faces = self.faces
            faces = [starts, number[points], np.r_[0, np.diff(cell_starts)[self.domain].cumsum()], cell_faces]
        return replace(
            self,
            points=self.points[self.used],
            kinds=self.kinds[self.domain],
            offsets=np.r_[0, np.diff(self.offsets)[self.domain].cumsum()],
            connectivity=number[self.connectivity[np.isin(self.cell_of_entry, self.domain)]],
            ghosts=None if self.ghosts is None else self.ghosts[self.domain],
            faces=faces,
        )


def finest_mesh(space: Space | None) -> Mesh | None:
    """The mesh of the user's file that a space came from, if any. Of a Taylor–Hood pair, the one with most points."""
    meshes = [Mesh(**state) for state in space.mesh["meshes"]] if space is not None and space.mesh else []
    return max(meshes, key=lambda mesh: len(mesh.points), default=None)


def _means(rows: Array, groups: Indices, count: int) -> Array:
    sums = np.column_stack([np.bincount(groups, column, count) for column in rows.T])
    return sums / np.bincount(groups, minlength=count).clip(1)[:, None]
