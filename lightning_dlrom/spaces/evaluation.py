"""Values of discrete functions at arbitrary points, and on other meshes."""

from itertools import product

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import splu
from scipy.spatial import Delaunay, KDTree

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces.space import Array, Field, Indices, Space, sorted_order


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


def _local(corners: Array, points: Array) -> Array:
    """Coordinates of points (…, k, d) along the edges of their simplices (…, d + 1, d)."""
    edges = corners[..., 1:, :] - corners[..., :1, :]
    square = edges.shape[-1] == edges.shape[-2]
    return (points - corners[..., :1, :]) @ (np.linalg.inv(edges) if square else np.linalg.pinv(edges))


def locate(corners: Array, points: Array) -> tuple[Indices, Array]:
    """The best simplex for each point, and how far outside it the point is, in cell heights."""
    tree = KDTree(corners.mean(axis=1))
    found, outside = np.zeros(len(points), np.int64), np.full(len(points), np.inf)
    for candidates in (min(8, len(corners)), min(128, len(corners))):
        pending = np.flatnonzero(outside > 1e-9)
        for block in np.array_split(pending, len(pending) * candidates // 2**18 + 1):
            near = tree.query(points[block], k=candidates)[1].reshape(len(block), candidates)
            local = _local(corners[near], points[block, None, None])[:, :, 0]
            excess = np.maximum(-local.min(axis=-1), local.sum(axis=-1) - 1)
            found[block], outside[block] = near[np.arange(len(block)), excess.argmin(axis=1)], excess.min(axis=1)
    return found, outside.clip(0)


def evaluation(field: Field, points: Array) -> tuple[sp.csr_array, Array]:
    """The matrix from a field's nodal values to its values at points, and how far outside each lies.

    >>> line = Space.p1(np.array([[0.0], [1.0]]), np.array([[0, 1]]))
    >>> matrix, outside = evaluation(line.field(), np.array([[0.25], [1.5]]))
    >>> matrix.toarray()[0], outside
    (array([0.75, 0.25]), array([0. , 0.5]))
    """
    cells, corners, degree = simplices(field)
    if points.shape[1] != corners.shape[2]:
        raise InputError(f"The points have {points.shape[1]} coordinates, but the mesh has {corners.shape[2]}.")
    found, outside = locate(corners, points)
    powers = np.array([p for p in product(range(degree + 1), repeat=corners.shape[1] - 1) if sum(p) <= degree])

    def monomials(at: Array) -> Array:
        return np.prod(_local(corners[found], at)[..., None, :] ** powers, axis=-1)

    # A cell's nodes determine one polynomial, so its Vandermonde matrix gives the shape functions.
    weights = monomials(points[:, None]) @ np.linalg.inv(monomials(field.nodes[cells[found]]))
    pointers = cells.shape[1] * np.arange(len(points) + 1)
    matrix = sp.csr_array((weights.ravel(), cells[found].ravel(), pointers), shape=(len(points), len(field.nodes)))
    return matrix, outside


def transfer(source: Space, target: Space) -> sp.csr_array:
    """The matrix that interpolates flat samples of `source` into `target`, a mesh of the same domain."""
    layouts = [[field.dofs.shape[:2] for field in space.fields.values()] for space in (source, target)]
    if layouts[0] != layouts[1]:
        raise InputError(
            f"The spaces hold different fields: (times, components) are {layouts[0]} and {layouts[1]}. "
            "Give a space with the same fields, components and times."
        )
    rows, columns, values = [], [], []
    for old, new in zip(source.fields.values(), target.fields.values(), strict=True):
        if new.degree is None:
            raise InputError("Only spaces whose dofs are point values can be interpolated into.")
        matrix = sp.coo_array(np.eye(len(old.nodes))) if not old.nodes.shape[1] else _within(old, new.nodes).tocoo()
        rows.append(new.dofs[..., matrix.row].ravel())
        columns.append(old.dofs[..., matrix.col].ravel())
        values.append(np.resize(matrix.data, len(rows[-1])))
    entries = np.concatenate(values), (np.concatenate(rows), np.concatenate(columns))
    return sp.csr_array(entries, shape=(target.size, source.size))


def _within(field: Field, points: Array) -> sp.csr_array:
    matrix, outside = evaluation(field, points)
    # Two meshes of a curved boundary differ by a fraction of a cell.
    if outside.max() > 0.75:
        raise InputError(
            f"The node at {points[outside.argmax()].round(6).tolist()} lies outside the other mesh. "
            "Both meshes must cover the same domain, in the same units."
        )
    return matrix


def project(columns: Array, source: Space, target: Space) -> Array:
    """P_V of functions of `source`, in the inner product that both spaces discretize; V is `target`.

    Inner products are taken on the finer mesh, which is exact where the meshes are nested.
    """
    if target.size >= source.size:
        return transfer(source, target) @ columns
    lifting = transfer(target, source)
    weighted = lifting.T @ source.gram
    return splu(sp.csc_array(weighted @ lifting)).solve(weighted @ columns)
