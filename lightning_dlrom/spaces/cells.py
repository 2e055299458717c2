"""The cells of a field: which one holds a point, and where in it the point lies."""

from dataclasses import dataclass
from functools import cached_property
from itertools import permutations, product

import numpy as np
from scipy.spatial import Delaunay, KDTree

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces.space import Array, Field, Indices, sorted_order

# A point this far outside a cell, in cell heights, is inside but for round-off.
INSIDE = 1e-9
# A node this far outside its own cell, in cell heights, lies across a periodic seam.
ACROSS_SEAM = 0.25
# Newton's method inverts a multilinear map from the cell's middle. It needs 3 to 6 steps on sound cells.
NEWTON_STEPS = 10


@dataclass(frozen=True, eq=False)
class Cells:
    """Simplices, or boxes: quadrilaterals and hexahedra.

    Attributes:
        nodes: The nodes of each cell.
        corners: Its vertex positions. Those of a box are in the order (0, 0), (0, 1), (1, 0), (1, 1).
        degree: Of the polynomials in a cell: the total degree in a simplex, and that along each axis in a box.
        boxes: Which of the two kinds they are.
    """

    nodes: Indices
    corners: Array
    degree: int
    boxes: bool = False

    @classmethod
    def of(cls, field: Field) -> "Cells":
        """The field's own cells, or a triangulation of its nodes."""
        if field.cells is not None and field.box_corners is not None and field.degree is not None:
            return cls(field.cells, field.box_corners, field.degree, boxes=True)
        return cls(*simplices(field))

    @property
    def dimension(self) -> int:
        """That of a cell, which on a surface is below that of the points."""
        count = self.corners.shape[1]
        return count.bit_length() - 1 if self.boxes else count - 1

    @cached_property
    def powers(self) -> Indices:
        """The exponents of the monomials that span a cell's polynomials."""
        every = product(range(self.degree + 1), repeat=self.dimension)
        return np.array([power for power in every if self.boxes or sum(power) <= self.degree])

    def locate(self, points: Array) -> tuple[Indices, Array]:
        """The best cell for each point, and how far outside it the point is, in cell heights."""
        if not self.boxes:
            return locate(self.corners, points)
        pieces = simplices_of_box(self.dimension)
        found = locate(self.corners[:, pieces].reshape(-1, pieces.shape[1], points.shape[1]), points)[0] // len(pieces)
        return found, self._excess(self.local(found, points[:, None]))[:, 0].clip(0)

    def local(self, cells: Indices, points: Array) -> Array:
        """Reference coordinates of points (cell, k, d), each in its own cell."""
        corners = self.corners[cells]
        return _in_box(corners, points) if self.boxes else in_simplex(corners, points)

    def local_nodes(self, cells: Indices, positions: Array) -> Array:
        """Reference coordinates of the nodes of these cells, given the positions of all nodes.

        A node on a periodic seam has one position, which is far from its cells on the other side.
        Those cells take the coordinates of a cell that holds all its nodes.
        """
        local = self.local(cells, positions[self.nodes[cells]])
        wrapped = self._excess(local).max(axis=1) > ACROSS_SEAM
        if wrapped.any():
            every = self.local(np.arange(len(self.nodes)), positions[self.nodes])
            local[wrapped] = every[self._excess(every).max(axis=1).argmin()]
        return local

    def clamped(self, local: Array) -> Array:
        """Reference coordinates, moved into the cell."""
        return local.clip(0, 1) if self.boxes else into_simplex(local)

    def _excess(self, local: Array) -> Array:
        beyond = local.max(axis=-1) if self.boxes else local.sum(axis=-1)
        return np.maximum(-local.min(axis=-1), beyond - 1)


def simplices(field: Field) -> tuple[Indices, Array, int]:
    """Nodes, corners and degree of simplicial cells: the field's own, or a triangulation of its nodes."""
    if field.degree is None or not field.nodes.shape[1]:
        raise InputError("This needs a field whose dofs are values at known points. Give a mesh of Lagrange elements.")
    if field.cells is not None and field.corners is not None:
        return field.cells, field.corners, field.degree
    if field.nodes.shape[1] == 1:
        order = sorted_order(field.nodes)
        cells = np.stack([order[:-1], order[1:]], axis=1)
    else:
        cells = Delaunay(field.nodes).simplices
        volumes = np.abs(np.linalg.det(field.nodes[cells[:, 1:]] - field.nodes[cells[:, :1]]))
        cells = cells[volumes > 1e-10 * volumes.max()]
    return cells, field.nodes[cells], 1


def simplices_of_box(dimension: int) -> Indices:
    """The corners of simplices that fill a box: one for each path along its edges from the first corner to the last.

    >>> simplices_of_box(2).tolist()
    [[0, 1, 3], [0, 2, 3]]
    """
    return np.array([np.cumsum([0, *steps]) for steps in permutations(2 ** np.arange(dimension))])


def in_simplex(corners: Array, points: Array) -> Array:
    """Coordinates of points (…, k, d) along the edges of their simplices (…, corners, d)."""
    edges = corners[..., 1:, :] - corners[..., :1, :]
    square = edges.shape[-1] == edges.shape[-2]
    return (points - corners[..., :1, :]) @ (np.linalg.inv(edges) if square else np.linalg.pinv(edges))


def into_simplex(local: Array) -> Array:
    """Coordinates along a simplex's edges, with no barycentric weight left negative."""
    weights = local.clip(0)
    first_corner = (1 - local.sum(axis=-1, keepdims=True)).clip(0)
    return weights / (first_corner + weights.sum(axis=-1, keepdims=True))


def corner_weights(local: Array) -> tuple[Array, Array]:
    """The weights of a box's corners at coordinates ξ, and their slopes by axis and corner.

    Corner c has the weight N_c = Π_i (ξ_i if c is high along axis i, else 1 − ξ_i).
    """
    dimension = local.shape[-1]
    high = np.array(list(product((False, True), repeat=dimension)))
    factors = np.where(high, local[..., None, :], 1 - local[..., None, :])
    slopes = [np.delete(factors, i, -1).prod(axis=-1) * (2 * high[:, i] - 1) for i in range(dimension)]
    return factors.prod(axis=-1), np.stack(slopes, axis=-2)


def _in_box(corners: Array, points: Array) -> Array:
    """Solve x = Σ_c x_c N_c(ξ) for ξ."""
    dimension = corners.shape[1].bit_length() - 1
    corners, points = corners - corners[:, :1], points - corners[:, :1]
    local = np.full((*points.shape[:2], dimension), 0.5)
    for _ in range(NEWTON_STEPS):
        weights, slopes = corner_weights(local)
        tangents, misfit = slopes @ corners[:, None], points - weights @ corners
        step = (misfit[..., None, :] @ np.linalg.pinv(tangents))[..., 0, :]
        local += step
        if np.abs(step).max(initial=0) < INSIDE:
            break
    return local


def locate(corners: Array, points: Array) -> tuple[Indices, Array]:
    """The best simplex for each point, and how far outside it the point is, in cell heights."""
    tree = KDTree(corners.mean(axis=1))
    found, outside = np.zeros(len(points), np.int64), np.full(len(points), np.inf)
    for candidates in (min(8, len(corners)), min(128, len(corners))):
        pending = np.flatnonzero(outside > INSIDE)
        for block in np.array_split(pending, len(pending) * candidates // 2**18 + 1):
            near = tree.query(points[block], k=candidates)[1].reshape(len(block), candidates)
            local = in_simplex(corners[near], points[block, None, None])[:, :, 0]
            excess = np.maximum(-local.min(axis=-1), local.sum(axis=-1) - 1)
            found[block], outside[block] = near[np.arange(len(block)), excess.argmin(axis=1)], excess.min(axis=1)
    return found, outside.clip(0)
