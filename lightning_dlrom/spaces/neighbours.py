"""Which points lie near which, for mesh-informed layers."""

from itertools import combinations

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import dijkstra
from scipy.spatial import KDTree

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces.space import Array, Indices


def within(targets: Array, sources: Array, radius: float, mesh: tuple[Array, Indices] | None = None) -> sp.csr_array:
    """A matrix with an entry for each target and source that are at most `radius` apart.

    Args:
        targets: Points, one for each row of the result.
        sources: Points, one for each column.
        radius: The support.
        mesh: Vertices and cells. If given, distance is geodesic: along edges, between the nearest vertices.

    >>> points = np.array([[0.0], [1.0], [3.0]])
    >>> within(points, points, 1.5).toarray().astype(int).tolist()
    [[1, 1, 0], [1, 1, 0], [0, 0, 1]]
    """
    if not radius > 0:
        raise InputError(f"A support must be positive, not {radius}.")
    reach = radius * (1 + 1e-9)
    pairs = KDTree(targets).sparse_distance_matrix(KDTree(sources), reach, output_type="ndarray")
    rows, columns = pairs["i"], pairs["j"]
    if mesh is not None:
        keep = _geodesic(targets, sources, rows, columns, reach, *mesh) <= reach
        rows, columns = rows[keep], columns[keep]
    return sp.csr_array((np.ones(len(rows), bool), (rows, columns)), shape=(len(targets), len(sources)))


def _geodesic(
    targets: Array, sources: Array, rows: Indices, columns: Indices, reach: float, vertices: Array, cells: Indices
) -> Array:
    edges = np.unique(
        np.sort(np.concatenate([cells[:, pair] for pair in combinations(range(cells.shape[1]), 2)])), axis=0
    )
    lengths = np.linalg.norm(vertices[edges[:, 0]] - vertices[edges[:, 1]], axis=1)
    graph = sp.csr_array((lengths, tuple(edges.T)), shape=(len(vertices),) * 2)
    tree = KDTree(vertices)
    starts, ends = tree.query(targets)[1][rows], tree.query(sources)[1][columns]
    distances, order = np.empty(len(rows)), np.argsort(starts, kind="stable")
    distinct, firsts = np.unique(starts[order], return_index=True)
    for start, pairs in zip(distinct, np.split(order, firsts[1:]), strict=True):
        # A short path stays in the ball, so each search needs only the vertices there.
        near = np.union1d(tree.query_ball_point(vertices[start], reach), ends[pairs])
        found = dijkstra(graph[near][:, near], directed=False, indices=np.searchsorted(near, start), limit=reach)
        distances[pairs] = found[np.searchsorted(near, ends[pairs])]
    return distances
