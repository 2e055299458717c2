"""Unstructured triangle meshes, and random fields on them."""

from collections.abc import Callable
from functools import cache

import numpy as np
from scipy.interpolate import LinearNDInterpolator
from scipy.spatial import Delaunay, distance
from skfem import MeshTri

from lightning_dlrom.spaces import Array

Hole = tuple[float, float, float]
"""The centre and the radius of a disc."""

# In units of the spacing: how far inner points are shaken off their lattice, and how far they stay from a boundary.
# These leave no angle under 15 degrees.
JITTER, CLEARANCE = 0.2, 0.5


@cache
def square_mesh(spacing: float, hole: Hole | None = None) -> MeshTri:
    """The Delaunay mesh of shaken lattice points in the unit square, with or without a hole."""
    ticks = np.linspace(0, 1, round(1 / spacing) + 1)
    lattice = np.stack(np.meshgrid(ticks, ticks), axis=-1).reshape(-1, 2)
    on_side = np.isin(lattice, (0, 1)).any(axis=1)
    inner = lattice[~on_side]
    inner += spacing * np.random.default_rng(0).uniform(-JITTER, JITTER, inner.shape)
    rim = np.empty((0, 2))
    if hole is not None:
        centre, radius = np.array(hole[:2]), hole[2]
        angles = np.linspace(0, 2 * np.pi, round(2 * np.pi * radius / spacing), endpoint=False)
        rim = centre + radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)
        inner = inner[np.linalg.norm(inner - centre, axis=1) > radius + CLEARANCE * spacing]
    points = np.vstack([rim, lattice[on_side], inner])
    cells = Delaunay(points).simplices
    in_hole = (cells < len(rim)).all(axis=1)
    return MeshTri(np.ascontiguousarray(points.T), np.ascontiguousarray(cells[~in_hole].T))


def transferred(values: Array, source: MeshTri, target: MeshTri) -> Array:
    """Rows of vertex values, interpolated linearly from one mesh to another."""
    return LinearNDInterpolator(source.p.T, values.T)(target.p.T).T


def matern_field(mesh: MeshTri, scale: float) -> Callable[[np.random.Generator], Array]:
    """What draws vertex values with covariance (1 + s)exp(−s), s = √3 r/ℓ: the Matérn field with ν = 3/2."""
    s = np.sqrt(3) * distance.cdist(mesh.p.T, mesh.p.T) / scale
    factor = np.linalg.cholesky((1 + s) * np.exp(-s))
    return lambda rng: factor @ rng.standard_normal(len(factor))


def solved_on(coarse: MeshTri, solve: Callable[[Array, MeshTri], Array], fields: Array, fine: MeshTri) -> Array:
    """Solve on a coarse mesh, for inputs and outputs that lie on a fine one."""
    return transferred(solve(transferred(fields, fine, coarse), coarse), coarse, fine)
