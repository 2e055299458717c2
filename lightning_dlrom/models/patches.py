"""Cuts a domain into patches, and gives each a few shape functions. A network's cost then depends on no mesh."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import reduce
from itertools import product

import numpy as np
from scipy.spatial import KDTree

from lightning_dlrom.models.domain import Domain
from lightning_dlrom.spaces import Array, Indices

# The most shape functions along an axis of a grid's patch, and the highest degree on a mesh's, by dimension.
# Beyond some dozens of numbers a patch has more than the network has features.
MOST_ALONG_AXIS = {1: 32, 2: 6, 3: 3}
HIGHEST_DEGREE = {1: 7, 2: 4, 3: 3}
# Inputs are read by a local quadratic fit. Its Gaussian weight has this radius, as a share of the patches' spacing,
# and covers about so many patches' points. The ridge keeps it defined where there are too few.
READING_DEGREE, READING_RADIUS, READING_PATCHES, READING_RIDGE = 2, 0.6, 5, 1e-3
# Rounds of Lloyd's algorithm, which makes the patches round.
ROUNDING = 8


@dataclass(frozen=True)
class Stencils:
    """Some numbers for the points in each patch.

    Attributes:
        members: The points, by patch. Short rows are filled up with any point, whose numbers are then 0.
        numbers: By patch, member and function.
    """

    members: Indices
    numbers: Array


class Patches(ABC):
    """Patches of a domain.

    Attributes:
        centres: A row for each.
        spacings: The distance from each to its neighbours.
    """

    centres: Array
    spacings: Array

    @abstractmethod
    def shapes(self, points: Array) -> Stencils:
        """The shape functions of each patch at its own points. Every point is in one patch."""

    def reading(self, points: Array) -> Stencils:
        """Weights that give the value, slopes and curvatures of a field at each centre, by moving least squares."""
        monomials = _exponents(points.shape[1], READING_DEGREE)
        count = min(len(points), max(READING_PATCHES * len(points) // len(self.centres), 3 * len(monomials)))
        members = KDTree(points).query(self.centres, count)[1]
        offsets = points[members] - self.centres[:, None]
        # An input on a coarser mesh needs a wider weight, to reach its nearest points.
        radii = np.maximum(READING_RADIUS * self.spacings, np.linalg.norm(offsets[:, points.shape[1]], axis=1))
        offsets /= radii[:, None, None]
        weights = np.exp(-(offsets**2).sum(axis=2, keepdims=True))
        weighted = _powers(offsets, monomials) * weights / weights.sum(axis=1, keepdims=True)
        normal = weighted.mT @ _powers(offsets, monomials) + READING_RIDGE * np.diag(monomials.any(axis=1))
        return Stencils(members, np.linalg.solve(normal, weighted.mT).mT)


class GridPatches(Patches):
    """Equal boxes of a grid. Their shape functions are the point values, or the first cosines if those are too many.

    Args:
        domain: With a grid.
        wanted: About how many patches.

    Attributes:
        strides: Points along each axis of a patch.
        counts: Patches along each axis.
    """

    def __init__(self, domain: Domain, wanted: int) -> None:
        assert domain.grid is not None
        self.points, grid = domain.points, domain.grid
        stride = (len(self.points) / wanted) ** (1 / len(grid))
        self.strides = [_stride(*axis, stride) for axis in zip(grid, domain.periods, strict=True)]
        self.counts = [math.ceil(length / stride) for length, stride in zip(grid, self.strides, strict=True)]

        along = [
            np.arange(count * stride).reshape(count, stride)
            for count, stride in zip(self.counts, self.strides, strict=True)
        ]
        self._inside = reduce(np.kron, [places < length for places, length in zip(along, grid, strict=True)])
        # Beyond the grid, a ring starts again, and a bounded axis keeps its last value.
        self._members = np.zeros((1, 1), np.int64)
        for places, length, period in zip(along, grid, domain.periods, strict=True):
            places = np.where(places < length, places, places - period if period else length - 1)
            self._members = np.kron(self._members * length, np.ones_like(places)) + np.kron(
                np.ones_like(self._members), places
            )
        self._functions = reduce(np.kron, [_axis_functions(s, MOST_ALONG_AXIS[len(grid)]) for s in self.strides])
        self.centres = self.points[self._members].mean(axis=1)
        self.spacings = np.full(len(self.centres), (np.ptp(self.points, axis=0) / self.counts).max())

    def shapes(self, points: Array) -> Stencils:
        return Stencils(self._members, self._inside[..., None] * self._functions)

    def reading(self, points: Array) -> Stencils:
        if points.shape != self.points.shape or not np.allclose(points, self.points, atol=1e-6 * self.spacings[0]):
            return super().reading(points)
        weights = np.linalg.pinv(self._functions).T
        return Stencils(self._members, np.broadcast_to(weights, (len(self._members), *weights.shape)))


def _stride(length: int, period: int | None, wanted: float) -> int:
    """The stride nearest to the wanted one. On a ring it should divide the period, so that all patches are alike."""
    strides = np.arange(1, max(1, length // 4) + 1)
    misfit = np.abs(np.log(strides / wanted)) + (math.log(2) * (period % strides > 0) if period else 0)
    return int(strides[misfit.argmin()])


def _axis_functions(stride: int, most: int) -> Array:
    if stride <= most:
        return np.eye(stride)
    return np.polynomial.legendre.legvander(np.linspace(-1, 1, 2 * stride + 1)[1::2], most - 1)


class MeshPatches(Patches):
    """Round clusters of about equally many points, so they are small where a mesh is fine. Their shape functions are
    the monomials about their centre.

    Args:
        domain: Any.
        wanted: About how many patches.
    """

    def __init__(self, domain: Domain, wanted: int) -> None:
        points = np.unique(domain.points, axis=0)
        clusters = [points]
        while 1.5 * len(clusters) < wanted and min(map(len, clusters)) > 2:
            clusters = [half for cluster in clusters for half in _halves(cluster)]
        self.centres = np.array([cluster.mean(axis=0) for cluster in clusters])
        for _ in range(ROUNDING):
            owners = np.unique(KDTree(self.centres).query(points)[1], return_inverse=True)[1]
            self.centres = np.column_stack([np.bincount(owners, x) / np.bincount(owners) for x in points.T])
        neighbours = min(2 * points.shape[1], len(self.centres) - 1)
        self.spacings = KDTree(self.centres).query(self.centres, neighbours + 1)[0][:, 1:].mean(axis=1)

        # More monomials than a patch has points, as far as the degree allows.
        dimension, size = points.shape[1], len(points) / len(self.centres)
        degrees = range(1, HIGHEST_DEGREE[dimension] + 1)
        degree = next((d for d in degrees if len(_exponents(dimension, d)) > 1.5 * size), degrees[-1])
        self._monomials = _exponents(dimension, degree)

    def shapes(self, points: Array) -> Stencils:
        owners = KDTree(self.centres).query(points)[1]
        sizes = np.bincount(owners, minlength=len(self.centres))
        filled = np.arange(sizes.max()) < sizes[:, None]
        members = np.zeros(filled.shape, np.int64)
        members[filled] = np.argsort(owners, kind="stable")
        offsets = (points[members] - self.centres[:, None]) / self.spacings[:, None, None]
        return Stencils(members, filled[..., None] * _powers(offsets, self._monomials))


def _halves(points: Array) -> list[Array]:
    """The points on either side of the median along their longest axis."""
    return np.array_split(points[np.argsort(points[:, np.ptp(points, axis=0).argmax()], kind="stable")], 2)


def _exponents(dimension: int, degree: int) -> Indices:
    """Of all monomials up to a degree, as rows. The constant comes first."""
    return np.array([powers for powers in product(range(degree + 1), repeat=dimension) if sum(powers) <= degree])


def _powers(offsets: Array, exponents: Indices) -> Array:
    return np.prod(offsets[..., None, :] ** exponents, axis=-1)
