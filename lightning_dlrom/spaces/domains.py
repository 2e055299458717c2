"""Whether two fields lie on the same domain.

A part of a domain cannot be told from the whole in other units, so each must cover the other. Two meshes do if
their boundaries agree. Bare points show their domain only up to their spacing.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces.cells import INSIDE, Cells, in_simplex, into_simplex, simplices_of_box
from lightning_dlrom.spaces.space import Array, Field, Indices, snapped

# The share of a domain's extent that its coordinates may be off by, after being printed with five digits.
PRINTED = 1e-4
# The distance to this many neighbours is a spacing that holds for scattered points too.
NEIGHBOURS = 8
# How far past a facet to look for a cell, in units of the distance from its own cell's middle.
JUST_BEYOND = 1e-3
# How many facets near a point are tried: a few first, and many for the points that those do not reach.
CANDIDATES = (8, 512)


def require_same_domain(first: Field, second: Field) -> None:
    """Refuse fields on different domains, or in different units of length."""
    if first.nodes.shape[1] != second.nodes.shape[1]:
        raise InputError(
            f"The points of one space have {first.nodes.shape[1]} coordinates, and those of the other "
            f"{second.nodes.shape[1]}. Both must cover the same domain."
        )
    one, other = (_Mesh(Cells.of(field)) if _has_mesh(field) else _Points(field.nodes) for field in (first, second))
    round_off = PRINTED * min(np.ptp(domain.points, axis=0).max() for domain in (one, other))
    for ours, theirs in ((one, other), (other, one)):
        stray = _stray_points(ours, theirs, round_off)
        if len(stray):
            raise InputError(
                f"One space spans {_span(ours.points)} and the other {_span(theirs.points)}; they differ at "
                f"{_rounded(stray[0])}. Both must cover the same domain, in the same units. For values in a part "
                "of it, use lightning_dlrom.spaces.evaluation.evaluation(space.field(), points)."
            )


def _has_mesh(field: Field) -> bool:
    return field.cells is not None and (field.corners is not None or field.box_corners is not None)


def _span(points: Array) -> str:
    return f"{_rounded(points.min(axis=0))} to {_rounded(points.max(axis=0))}"


def _rounded(point: Array) -> str:
    return f"({', '.join(f'{x:.6g}' for x in point)})"


@dataclass(frozen=True, eq=False)
class _Surface:
    """Flat simplices that stand for a curved surface, on which their vertices lie."""

    points: Array
    facets: Indices

    @cached_property
    def bulges(self) -> Array:
        """How far the true surface may lie from each facet; 0 where it is flat.

        A circle lies hθ/8 from chords of length h that turn by θ. This allows hθ/2, for uneven chords and bends.
        """
        corners = self.points[self.facets]
        edges = corners[:, 1:] - corners[:, :1]
        tangents = np.linalg.pinv(edges) @ edges  # The projector on each facet's plane.
        means = np.zeros((len(self.points), *tangents.shape[1:]))
        np.add.at(means, self.facets, tangents[:, None])
        means /= np.bincount(self.facets.ravel(), minlength=len(means)).clip(1)[:, None, None]
        half_turns = np.linalg.norm(means[self.facets] - tangents[:, None], axis=(2, 3)).max(axis=1) / math.sqrt(2)
        diameters = np.linalg.norm(corners[:, :, None] - corners[:, None], axis=-1).max(axis=(1, 2))
        return diameters * half_turns

    def vertices(self) -> tuple[Array, Array]:
        """The vertices in use, and the largest bulge beside each."""
        bulges, used = np.zeros(len(self.points)), np.unique(self.facets)
        np.maximum.at(bulges, self.facets, self.bulges[:, None])
        return self.points[used], bulges[used]

    def far_from(self, points: Array, slack: Array) -> Array:
        """The points that lie farther from the surface than its bulges and their own slack explain."""
        corners = self.points[self.facets]
        if not len(corners):
            return points
        tree = KDTree(corners.mean(axis=1))
        for count in np.minimum(CANDIDATES, len(corners)):
            far = np.ones(len(points), bool)
            for block in np.array_split(np.arange(len(points)), len(points) * count // 2**16 + 1):
                near = tree.query(points[block], k=count)[1].reshape(len(block), count)
                gaps = _distances(corners[near], points[block, None, None]) - self.bulges[near]
                far[block] = gaps.min(axis=1) > slack[block]
                if count == CANDIDATES[-1] and far[block].any():
                    return points[block][far[block]]  # One is enough, and a wrong domain has thousands.
            points, slack = points[far], slack[far]
        return points


def _distances(corners: Array, points: Array) -> Array:
    """From each point (…, 1, d) to a point of its simplex that is nearest, or nearly so."""
    nearest = corners[..., :1, :]
    if corners.shape[-2] > 1:
        nearest = nearest + into_simplex(in_simplex(corners, points)) @ (corners[..., 1:, :] - nearest)
    return np.linalg.norm(points - nearest, axis=-1)[..., 0]


class _Mesh:
    """A domain that is given by cells."""

    def __init__(self, cells: Cells) -> None:
        self.cells = cells
        # Vertices are matched by position, since discontinuous and periodic fields number their nodes otherwise.
        every = cells.corners.reshape(-1, cells.corners.shape[2])
        _, firsts, numbers = np.unique(snapped(every), axis=0, return_index=True, return_inverse=True)
        self.points = every[firsts]
        self.vertices: Indices = numbers.reshape(len(cells.corners), -1)
        self.is_solid = cells.dimension == self.points.shape[1]

    def margins(self) -> Array:
        """How far the domain may reach beyond the points' bounding box."""
        return np.full((2, self.points.shape[1]), self.surfaces[0].bulges.max(initial=0))

    @cached_property
    def surfaces(self) -> list[_Surface]:
        """What fixes the domain: its boundary, and before that the cells themselves if they form a shell or curve."""
        boundary = _Surface(self.points, self._as_simplices(self._boundary(), self.cells.dimension - 1))
        if self.is_solid:
            return [boundary]
        return [_Surface(self.points, self._as_simplices(self.vertices, self.cells.dimension)), boundary]

    def _as_simplices(self, pieces: Indices, dimension: int) -> Indices:
        return pieces[:, simplices_of_box(dimension)].reshape(-1, dimension + 1) if self.cells.boxes else pieces

    def _boundary(self) -> Indices:
        """The facets that have a cell on one side only."""
        corners, dimension = np.arange(self.vertices.shape[1]), self.cells.dimension
        if self.cells.boxes:
            sides = [corners[(corners >> axis) % 2 == end] for axis in range(dimension) for end in (0, 1)]
        else:
            sides = [np.delete(corners, corner) for corner in corners]
        facets = self.vertices[:, sides].reshape(-1, len(sides[0]))
        _, firsts, counts = np.unique(np.sort(facets), axis=0, return_index=True, return_counts=True)
        single = firsts[counts == 1]
        if self.is_solid:  # Beside a hanging node, a facet has no twin although it is inside.
            middles = self.points[facets[single]].mean(axis=1)
            beyond = middles + JUST_BEYOND * (middles - self.cells.corners[single // len(sides)].mean(axis=1))
            single = single[self.cells.locate(beyond)[1] > INSIDE]
        return facets[single]

    def uncovered(self, points: Array, slack: float) -> Array:
        """The points that lie outside the domain."""
        if self.is_solid:
            points = points[self.cells.locate(points)[1] > INSIDE]
        return self.surfaces[0].far_from(points, np.full(len(points), slack))


class _Points:
    """A domain that is given by points alone: a grid, or a cloud."""

    def __init__(self, points: Array) -> None:
        self.points = points
        lines = [np.unique(column, return_index=True)[1] for column in snapped(points).T]
        self.axes = [points[firsts, axis] for axis, firsts in enumerate(lines)]
        self.is_grid = math.prod(map(len, self.axes)) == len(points)

    @cached_property
    def spacing(self) -> float:
        """The widest spacing of a cloud."""
        count = min(NEIGHBOURS, len(self.points) - 1)
        return float(KDTree(self.points).query(self.points, k=[count + 1])[0].max())

    def steps(self) -> Array:
        """The spacing at the low and the high end of each axis."""
        if not self.is_grid:
            return np.full((2, len(self.axes)), self.spacing)
        return np.array([np.diff(axis)[[0, -1]] if len(axis) > 1 else [0, 0] for axis in self.axes]).T

    def margins(self) -> Array:
        """How far the domain may reach beyond the points' bounding box: they may be the middles of cells."""
        return self.steps() / 2

    def uncovered(self, points: Array, slack: float) -> Array:
        """The points that lie in a gap of a cloud. A grid fills its bounding box."""
        if self.is_grid:
            return points[:0]
        return points[KDTree(self.points).query(points)[0] > self.spacing + slack]


def _stray_points(ours: _Mesh | _Points, theirs: _Mesh | _Points, round_off: float) -> Array:
    """Points of ours that do not fit their domain."""
    if isinstance(ours, _Mesh) and isinstance(theirs, _Mesh):
        if ours.cells.dimension != theirs.cells.dimension:
            return ours.points
        pairs = zip((surface.vertices() for surface in ours.surfaces), theirs.surfaces, strict=True)
        return np.concatenate([surface.far_from(points, bulges + round_off) for (points, bulges), surface in pairs])
    margins = theirs.margins()
    if isinstance(ours, _Points) and isinstance(theirs, _Points) and ours.is_grid and theirs.is_grid:
        # Grids that leave out the end of their domain, as periodic ones do, stop one step short of it.
        margins[1] = np.maximum(margins[1], theirs.steps()[1] - ours.steps()[1])
    low, high = theirs.points.min(axis=0) - margins[0], theirs.points.max(axis=0) + margins[1]
    beyond = ((ours.points < low - round_off) | (ours.points > high + round_off)).any(axis=1)
    return ours.points[beyond] if beyond.any() else theirs.uncovered(ours.points, round_off)
