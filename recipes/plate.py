"""An unstructured mesh of the unit square with a hole, made without a mesh generator."""

import numpy as np
from scipy.spatial import Delaunay

from lightning_dlrom.spaces import Array, Indices


def plate_with_hole(spacing: float, radius: float = 0.2) -> tuple[Array, Indices]:
    """Vertices and triangles: a Delaunay triangulation of the two boundaries and a spiral of inner points."""
    side = np.linspace(0, 1, round(1 / spacing) + 1)[:-1]
    zero = np.zeros_like(side)
    square = np.concatenate(
        [np.c_[side, zero], np.c_[zero + 1, side], np.c_[1 - side, zero + 1], np.c_[zero, 1 - side]]
    )
    turns = np.exp(2j * np.pi * np.linspace(0, 1, round(2 * np.pi * radius / spacing), endpoint=False))
    steps = np.arange(round(np.pi / 2 / spacing**2))
    spiral = spacing * np.sqrt(steps / np.pi) * np.exp(1j * np.pi * (3 - np.sqrt(5)) * steps)
    clear = (np.abs(spiral) > radius + 0.6 * spacing) & (
        np.maximum(abs(spiral.real), abs(spiral.imag)) < 0.5 - 0.6 * spacing
    )
    inner = np.concatenate([radius * turns, spiral[clear]])
    vertices = np.concatenate([square, 0.5 + np.c_[inner.real, inner.imag]])
    triangles = Delaunay(vertices).simplices
    on_hole = (triangles >= len(square)) & (triangles < len(square) + len(turns))
    return vertices, triangles[~on_hole.all(axis=1)]
