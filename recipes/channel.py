"""A mesh of the channel of Schäfer and Turek, with the channel's height as unit, made without a mesh generator."""

from typing import Any

import numpy as np

from lightning_dlrom.problems.firedrake.spaces import mesh_from_arrays
from lightning_dlrom.spaces import Indices

LENGTH, DIAMETER, CENTRE = 2.2 / 0.41, 0.1 / 0.41, np.array([0.2, 0.2]) / 0.41
# The inflow has the marker of a unit square's top, and the walls those of its other sides. The outflow has none.
FLOOR, CEILING, CYLINDER, INFLOW = 1, 2, 3, 4


def channel(cells: int) -> Any:
    """Rings from the cylinder out to the unit square, then columns that widen downstream.

    Args:
        cells: Cells across the channel.
    """
    side = np.linspace(0, 1, cells + 1)
    square = np.concatenate([1 + 1j * side[:-1], 1 + 1j - side[:-1], 1j - 1j * side[:-1], side[:-1]])
    angles = np.linspace(-np.pi / 4, 7 * np.pi / 4, len(square), endpoint=False)
    circle = complex(*CENTRE) + DIAMETER / 2 * np.exp(1j * angles)
    rings = circle + np.outer(_widening(cells, 8), square - circle)
    columns = 1 + (LENGTH - 1) * _widening(5 * cells // 2, 3)[1:, None] + 1j * side
    points = np.concatenate([rings.ravel(), columns.ravel()])

    in_rings = np.arange(rings.size).reshape(rings.shape)
    in_columns = rings.size + np.arange(columns.size).reshape(columns.shape)
    closed_rings = np.hstack([in_rings, in_rings[:, :1]])
    joined_columns = np.vstack([in_rings[-1, : cells + 1], in_columns])
    boundaries = {
        FLOOR: lambda x: x[:, 1] < 1e-9,
        CEILING: lambda x: x[:, 1] > 1 - 1e-9,
        CYLINDER: lambda x: np.linalg.norm(x - CENTRE, axis=1) < DIAMETER,
        INFLOW: lambda x: x[:, 0] < 1e-9,
    }
    triangles = np.vstack([_triangles(closed_rings), _triangles(joined_columns)])
    return mesh_from_arrays(np.c_[points.real, points.imag], triangles, boundaries)


def _widening(cells: int, ratio: float) -> Any:
    """Ticks from 0 to 1, with the last gap about `ratio` times the first."""
    return (np.geomspace(1, ratio, cells + 1) - 1) / (ratio - 1)


def _triangles(grid: Indices) -> Indices:
    """Two for each cell of a table of vertex numbers. The diagonals alternate, so that no direction is favoured."""
    corners = np.stack([grid[:-1, :-1], grid[1:, :-1], grid[1:, 1:], grid[:-1, 1:]], axis=-1)
    is_odd = np.indices(corners.shape[:2]).sum(axis=0) % 2 == 1
    corners[is_odd] = np.roll(corners[is_odd], 1, axis=-1)
    return corners[..., [[0, 1, 2], [0, 2, 3]]].reshape(-1, 3)
