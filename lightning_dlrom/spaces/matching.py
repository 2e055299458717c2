"""Whether two files hold the same mesh, and how to renumber values from one to the other."""

import numpy as np
from scipy.spatial import KDTree

from lightning_dlrom.spaces.mesh import Mesh
from lightning_dlrom.spaces.space import Array, Indices

# Positions agree within this share of the mesh's extent, which allows for single precision.
SAME_PLACE = 1e-6


def have_same_cells(first: Mesh, second: Mesh) -> bool:
    """Whether two meshes have equally many points, joined into the same cells in the same order."""
    return (
        first.points.shape == second.points.shape
        and np.array_equal(first.connectivity, second.connectivity)
        and np.array_equal(first.offsets, second.offsets)
    )


def are_identical(first: Mesh, second: Mesh) -> bool:
    """Whether two meshes have the same points and cells in the same order."""
    return first is second or (
        have_same_cells(first, second)
        and (
            np.array_equal(first.points, second.points)
            or np.abs(first.points - second.points).max() <= _tolerance(first)
        )
    )


def renumbering(mesh: Mesh, reference: Mesh, in_cells: bool) -> Indices | None:
    """For each point of the reference, or each cell of its domain, the number of the same one in a mesh.

    Returns:
        Those numbers, with cells counted among all of the mesh's; None if the two meshes differ.
    """
    tolerance = _tolerance(reference)
    if in_cells:
        found = _paired(mesh.centres[mesh.domain], reference.centres[reference.domain], tolerance)
        return None if found is None else mesh.domain[found]
    found = _paired(mesh.points, reference.points, tolerance)
    if found is not None:
        return found
    # Discontinuous elements and parallel pieces repeat points. Their cells tell them apart.
    places, wanted = (np.hstack([m.points, m.centres_around_points]) for m in (mesh, reference))
    return _paired(places, wanted, tolerance)


def _tolerance(mesh: Mesh) -> float:
    return SAME_PLACE * float(np.ptp(mesh.points, axis=0).max())


def _paired(places: Array, wanted: Array, tolerance: float) -> Indices | None:
    """The row of `places` that equals each of `wanted`, if they pair off one to one."""
    if places.shape != wanted.shape:
        return None
    distances, found = KDTree(places).query(wanted, p=np.inf, distance_upper_bound=tolerance)
    return found if np.isfinite(distances).all() and len(np.unique(found)) == len(found) else None
