"""VTK's kinds of cell: the order of their nodes, how they split into simplices, and their mass matrices."""

import math
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces.mesh import Block, Mesh
from lightning_dlrom.spaces.space import Array, Indices, volumes


class Shape(NamedTuple):
    """A reference cell.

    Attributes:
        simplices: It is the product of simplices of these dimensions.
        kinds: VTK's number for its cells with each count of nodes, the corners alone first.
        lagrange: VTK's number for its Lagrange cells of any degree.
    """

    simplices: tuple[int, ...]
    kinds: dict[int, int]
    lagrange: int

    def degree(self, nodes: int) -> int | None:
        """The degree at which a Lagrange cell has so many nodes, if there is one."""
        counts = {math.prod(math.comb(degree + d, d) for d in self.simplices): degree for degree in range(1, nodes)}
        return counts.get(nodes)


# The numbers are those of vtkCellType.h.
SHAPES = {
    "line": Shape((1,), {2: 3, 3: 21}, 68),
    "triangle": Shape((2,), {3: 5, 6: 22, 7: 34}, 69),
    "quad": Shape((1, 1), {4: 9, 6: 30, 8: 23, 9: 28}, 70),
    "tetra": Shape((3,), {4: 10, 10: 24}, 71),
    "hexahedron": Shape((1, 1, 1), {8: 12, 20: 25, 24: 33, 27: 29}, 72),
    "wedge": Shape((2, 1), {6: 13, 12: 31, 15: 26, 18: 32}, 73),
}
_PYRAMIDS = {5: 14, 13: 27, 19: 37}
POLYGON, POLYHEDRON = 7, 42
_ANY_COUNT = {"vertex": 1, "polygon": POLYGON}
_BEZIER = range(75, 82)

# The commonest kinds, by their nodes. Their norm is that of linear elements on these simplices. Checkpoints know
# their snapshots by that norm, so it must not depend on how a release of VTK would split them.
SPLITS = {
    3: [[0, 1]],
    21: [[0, 2], [2, 1]],
    5: [[0, 1, 2]],
    8: [[0, 1, 3], [0, 3, 2]],
    9: [[0, 1, 2], [0, 2, 3]],
    22: [[0, 3, 5], [1, 4, 3], [2, 5, 4], [3, 4, 5]],
    10: [[0, 1, 2, 3]],
    11: [[0, 1, 3, 7], [0, 3, 2, 7], [0, 2, 6, 7], [0, 6, 4, 7], [0, 4, 5, 7], [0, 5, 1, 7]],
    12: [[0, 1, 2, 6], [0, 2, 3, 6], [0, 3, 7, 6], [0, 7, 4, 6], [0, 4, 5, 6], [0, 5, 1, 6]],
    13: [[0, 2, 1, 3], [2, 1, 3, 5], [1, 3, 5, 4]],
    14: [[0, 1, 2, 4], [0, 2, 3, 4]],
    24: [
        *([0, 4, 6, 7], [1, 4, 5, 8], [2, 5, 6, 9], [3, 7, 8, 9]),
        *([4, 5, 6, 8], [4, 6, 7, 8], [6, 7, 8, 9], [5, 6, 8, 9]),
    ],
}

# A simplex with less than this share of its cell's volume is flat but for round-off.
FLAT = 1e-7
# Central differences over this step give the slopes of shape functions to about 1e-10.
SLOPE_STEP = 1e-5
# This many cells show where each node lies, even if some are curved.
CELLS_TO_MATCH = 64
# Cells are integrated in batches with about this many products of a node and a quadrature point.
BATCH_VALUES = 2**21


def shape_of(kind: int) -> Shape | None:
    """The reference cell of one of VTK's kinds, if it is a product of simplices."""
    return next((shape for shape in SHAPES.values() if kind in (shape.lagrange, *shape.kinds.values())), None)


def as_vtk_block(name: str, nodes: Indices, points: Array, source: object) -> tuple[int, Indices]:
    """VTK's kind and order of nodes for cells from another family of formats.

    All formats put the corners first and agree on their order, but each lists the other nodes in its own. Those are
    matched to VTK's by where they lie between the corners.

    Args:
        name: The shape of the cells: a key of `SHAPES`, "pyramid", "polygon" or "vertex".
        nodes: The points of each cell, as rows.
        points: Their positions.
        source: What messages call the file.
    """
    count, shape = nodes.shape[1], SHAPES.get(name)
    if name in _ANY_COUNT:
        return _ANY_COUNT[name], nodes
    if name == "pyramid" and count in _PYRAMIDS:
        return _PYRAMIDS[count], nodes
    if shape is None or (count not in shape.kinds and shape.degree(count) is None):
        raise InputError(f"{source} has {name} cells of {count} nodes, which VTK does not know. Use Lagrange cells.")
    kind = shape.kinds.get(count, shape.lagrange)
    corners, linear = next(iter(shape.kinds.items()))
    if count == corners:
        return kind, nodes
    positions = points[nodes[:: math.ceil(len(nodes) / CELLS_TO_MATCH)]]
    expected = _shape_functions(linear, corners, reference_nodes(kind, count)) @ positions[:, :corners]
    distances = ((expected[:, corners:, None] - positions[:, None, corners:]) ** 2).sum(axis=-1)
    order = linear_sum_assignment(np.median(distances, axis=0))[1]
    return kind, nodes[:, np.r_[:corners, corners + order]]


def with_ends_first(mesh: Mesh) -> Mesh:
    """A mesh whose Lagrange curves list their ends first, as VTK has it. Firedrake lists their nodes otherwise."""
    connectivity = mesh.connectivity.copy()
    for block in mesh.blocks(np.flatnonzero(mesh.kinds == SHAPES["line"].lagrange)):
        positions, count = mesh.points[block.nodes], block.nodes.shape[1]
        distances = np.linalg.norm(positions[:, :, None] - positions[:, None], axis=-1)
        an_end = distances.max(axis=2).argmax(axis=1)
        in_turn = distances[np.arange(len(an_end)), an_end].argsort(axis=1)
        order = in_turn[:, [0, -1, *range(1, count - 1)]]
        connectivity[mesh.offsets[block.numbers, None] + np.arange(count)] = np.take_along_axis(block.nodes, order, 1)
    return replace(mesh, connectivity=connectivity)


def check_kinds(mesh: Mesh, source: object) -> None:
    """Refuse cells whose values cannot be taken as those at their nodes."""
    for kind, _, nodes in mesh.blocks(mesh.domain):
        shape, count = shape_of(kind), nodes.shape[1]
        if kind in _BEZIER:
            raise InputError(f"{source} has Bézier cells, whose values lie at no points. Write Lagrange cells.")
        if (
            shape is not None
            and kind != shape.kinds.get(count)
            and not (kind == shape.lagrange and shape.degree(count))
        ):
            raise InputError(
                f"{source} has cells of VTK's type {kind} with {count} nodes. Use one degree along all axes."
            )


def _reference_cell(kind: int, count: int) -> Any:
    return Mesh.of_blocks(np.zeros((count, 3)), [(kind, np.arange(count)[None])]).grid().GetCell(0)


def reference_nodes(kind: int, count: int) -> Array:
    """Three coordinates in the reference cell for each node."""
    return np.reshape(_reference_cell(kind, count).GetParametricCoords(), (count, 3))


def _shape_functions(kind: int, count: int, places: Array) -> Array:
    """The value of each node's shape function, with a row for each place in the reference cell."""
    from vtkmodules.vtkCommonCore import reference

    cell, values = _reference_cell(kind, count), np.zeros((len(places), count))
    for place, row in zip(places, values, strict=True):
        cell.EvaluateLocation(reference(0), place, np.zeros(3), row)
    return values


def simplices_in(mesh: Mesh, numbers: Indices) -> tuple[Indices, Indices]:
    """Simplices through all nodes of some cells, in the cells' order, and the number of the cell that each lies in."""
    is_listed = np.isin(mesh.kinds[numbers], list(SPLITS))
    simplices, parents = [], []
    for block in mesh.blocks(numbers[is_listed]):
        simplices.append(block.nodes[:, SPLITS[block.kind]].reshape(-1, mesh.dimension + 1))
        parents.append(np.repeat(block.numbers, len(SPLITS[block.kind])))
    if not is_listed.all():
        grid = mesh.grid()
        grid.cell_data["parent"] = np.arange(len(mesh.kinds))
        split = grid.triangulate()
        wanted = np.flatnonzero(np.isin(split.cell_data["parent"], numbers[~is_listed]))
        simplices.append(split.cell_connectivity[split.cell_offsets[wanted, None] + np.arange(mesh.dimension + 1)])
        parents.append(np.asarray(split.cell_data["parent"])[wanted])
    order = np.argsort(np.concatenate(parents), kind="stable")
    return np.concatenate(simplices)[order].astype(np.int64), np.concatenate(parents)[order]


def are_solid(mesh: Mesh, simplices: Indices, parents: Indices) -> NDArray[np.bool_]:
    """Which simplices have a volume. Collapsed cells, and polygons with nodes along their edges, give flat ones."""
    sizes = volumes(mesh.vertices[simplices])
    return sizes > FLAT * np.bincount(parents, sizes)[parents]


def quadrature(shape: Shape, count: int) -> tuple[Array, Array]:
    """Places and weights of the Gauss rule with `count` points along each axis, collapsed into each simplex (Duffy)."""
    dimension = sum(shape.simplices)
    roots, factors = np.polynomial.legendre.leggauss(count)
    places = np.array(list(product((roots + 1) / 2, repeat=dimension)))
    weights = np.array(list(product(factors / 2, repeat=dimension))).prod(axis=1)
    # Only a shape's first factor is ever more than a line.
    for axis in range(1, shape.simplices[0]):
        room = 1 - places[:, :axis].sum(axis=1)
        places[:, axis] *= room
        weights *= room
    return np.pad(places, [(0, 0), (0, 3 - dimension)]), weights


def local_masses(shape: Shape, block: Block, vertices: Array) -> Array:
    """∫φᵢφⱼ over each cell, with the shape functions φ that also map the reference cell onto it."""
    kind, count = block.kind, block.nodes.shape[1]
    # Degree p has p + 1 nodes along an edge, and p + 2 Gauss points are exact on straight cells.
    along_edge = len(np.unique(reference_nodes(kind, count)[:, 0].round(6)))
    places, weights = quadrature(shape, along_edge + 1)
    values = _shape_functions(kind, count, places)
    differences = [
        _shape_functions(kind, count, places + step) - _shape_functions(kind, count, places - step)
        for step in SLOPE_STEP * np.eye(3)[: sum(shape.simplices)]
    ]
    slopes = np.stack(differences, axis=1) / (2 * SLOPE_STEP)
    masses = []
    for nodes in np.array_split(block.nodes, math.ceil(len(block.nodes) * values.size / BATCH_VALUES)):
        tangents = slopes @ (vertices[nodes] - vertices[nodes[:, :1]])[:, None]
        measures = weights * np.sqrt(np.linalg.det(tangents @ tangents.swapaxes(-1, -2)).clip(0))
        masses.append((values.T * measures[:, None]) @ values)
    return np.concatenate(masses)
