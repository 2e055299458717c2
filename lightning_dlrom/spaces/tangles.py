"""Which shapes of a mesh are tangled: those in which a cell is turned inside out, or has no size."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_dlrom.spaces.elements import POLYGON, POLYHEDRON, are_solid, simplices_in
from lightning_dlrom.spaces.mesh import Mesh
from lightning_dlrom.spaces.space import Array, volumes


def are_tangled(mesh: Mesh, shapes: Callable[[], Iterable[Array]]) -> NDArray[np.bool_]:
    """Whether each shape has a cell whose signed volume is zero, or has another sign than in most shapes.

    A mesh may list its cells either way round, and may be tangled itself, so the majority says what is right.

    Args:
        mesh: Gives the cells.
        shapes: Starts a pass over the points of all shapes.
    """
    simplices, parents = simplices_in(mesh, mesh.owned)
    solid = are_solid(mesh, simplices, parents)
    simplices, parents = simplices[solid], parents[solid]
    # A sound polygon need not keep the triangles that fill it in the reference mesh, so only their sum counts.
    is_polytope = np.isin(mesh.kinds[parents], (POLYGON, POLYHEDRON))
    pieces = np.unique(np.where(is_polytope, -1 - parents, np.arange(len(parents))), return_inverse=True)[1]
    ways = np.sign(_signed_volumes(mesh.vertices[simplices]))

    def signs(points: Array) -> Any:
        if not np.isfinite(points).all():
            return np.zeros(pieces.max() + 1)
        spanned = points[:, : max(mesh.dimension, np.flatnonzero(np.ptp(points, axis=0)).max(initial=0) + 1)]
        # Once a mesh leaves its plane, its cells have no sign.
        turned = ways if spanned.shape[1] == mesh.dimension else 1.0
        return np.sign(np.bincount(pieces, turned * _signed_volumes(spanned[simplices])))

    usual = np.where(sum(map(signs, shapes())) < 0, -1, 1)
    return np.array([(signs(points) != usual).any() for points in shapes()])


def _signed_volumes(corners: Array) -> Array:
    """The volumes of simplices, up to a factor. Those of a shell or a curve are positive."""
    edges = corners[:, 1:] - corners[:, :1]
    return np.linalg.det(edges) if edges.shape[1] == edges.shape[2] else volumes(corners)
