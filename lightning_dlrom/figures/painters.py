"""Ways to draw the nodal values of one field. `painter_of` picks the one that suits where its nodes lie."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from matplotlib.tri import Triangulation

from lightning_dlrom.spaces import Array, Field
from lightning_dlrom.spaces.cells import Cells, simplices_of_box
from lightning_dlrom.spaces.evaluation import evaluation

# A square picture of a field that has to be sampled has so many pixels a side; a slice of a volume has the second.
PIXELS, SLICE_PIXELS = 72, 44
# The gap between slices, as a share of the volume's longest side.
GAP = 0.07
AXES = "xyz"


class Painter(ABC):
    """Draws values with a row for each time and a column for each node.

    Attributes:
        aspect: The height over the width that suits its panel.
        shows_all_times: Whether it draws more than the last row.
    """

    aspect, shows_all_times = 0.65, False

    @abstractmethod
    def draw(self, axes: Any, values: Array, **colours: Any) -> Any:
        """Draw with matplotlib's `cmap` and `norm`. Gives what a colour bar needs; None if there are no colours."""


class Line(Painter):
    """A curve over one coordinate."""

    def __init__(self, x: Array, label: str = "") -> None:
        self._order, self._x, self._label = np.argsort(x, kind="stable"), x, label

    def draw(self, axes: Any, values: Array, **colours: Any) -> None:
        shown = (values.ravel() if self.shows_all_times else values[-1])[self._order]
        axes.plot(self._x[self._order], shown, ".-" if len(shown) < 40 else "-", linewidth=1, markersize=3)
        if (norm := colours.get("norm")) is not None and norm.vmin < norm.vmax:
            margin = 0.05 * (norm.vmax - norm.vmin)
            axes.set_ylim(norm.vmin - margin, norm.vmax + margin)
        axes.set_xlabel(self._label, labelpad=0)
        axes.locator_params(nbins=4)


class History(Line):
    """One number over time."""

    shows_all_times = True


class SpaceTime(Painter):
    """A trajectory on a line, with time upwards."""

    shows_all_times = True

    def __init__(self, x: Array, times: Array) -> None:
        self._order, self._x, self._times = np.argsort(x, kind="stable"), x, times

    def draw(self, axes: Any, values: Array, **colours: Any) -> Any:
        axes.set_xlabel("x, with time upwards", labelpad=0)
        axes.locator_params(nbins=4)
        return axes.pcolormesh(self._x[self._order], self._times, values[:, self._order], shading="nearest", **colours)


class Map(Painter):
    """A picture to scale, of points that span these ranges."""

    def __init__(self, low: Any, high: Any) -> None:
        self.aspect = float((high[1] - low[1]) / (high[0] - low[0] or 1.0))

    def draw(self, axes: Any, values: Array, **colours: Any) -> Any:
        image = self._paint(axes, values[-1], **colours)
        axes.set_aspect("equal")
        axes.set_axis_off()
        return image

    @abstractmethod
    def _paint(self, axes: Any, values: Array, **colours: Any) -> Any: ...


class Dots(Map):
    """The nodes of a surface in space, seen along its thinnest side."""

    def __init__(self, nodes: Array) -> None:
        self._points = nodes[:, np.sort(np.argsort(np.ptp(nodes, axis=0))[-2:])]
        super().__init__(self._points.min(axis=0), self._points.max(axis=0))

    def _paint(self, axes: Any, values: Array, **colours: Any) -> Any:
        return axes.scatter(*self._points.T, c=values, s=min(40, 8000 / len(values)), linewidths=0, **colours)


class Triangles(Map):
    """Linear or constant cells. Each has corners of its own, so that the picture shows jumps and leaves holes empty."""

    def __init__(self, field: Field, cells: Cells) -> None:
        corners = cells.corners
        super().__init__(corners.min(axis=(0, 1)), corners.max(axis=(0, 1)))
        pieces = simplices_of_box(2) if cells.boxes else [[0, 1, 2]]
        triangles = np.arange(corners.size // 2).reshape(len(corners), -1)[:, pieces].reshape(-1, 3)
        self._mesh = Triangulation(corners[..., 0].ravel(), corners[..., 1].ravel(), triangles)
        distances = np.linalg.norm(corners[:, :, None] - field.nodes[cells.nodes][:, None], axis=-1)
        self._node_at_corner = np.take_along_axis(cells.nodes, distances.argmin(axis=2), axis=1).ravel()

    def _paint(self, axes: Any, values: Array, **colours: Any) -> Any:
        axes.margins(0)
        return axes.tripcolor(self._mesh, values[self._node_at_corner], shading="gouraud", **colours)


class _Plane(NamedTuple):
    """The axes that run to the right and upwards in a picture, and where its lower left corner lies."""

    right: int
    up: int
    left: float
    bottom: float


class Pixels(Map):
    """A plane field; or the middle slices of a volume, laid out as in a technical drawing."""

    def __init__(self, field: Field, low: Array, high: Array) -> None:
        self._field, self._low, self._sides = field, low, high - low
        self._planes, gap = [_Plane(0, 1, low[0], low[1])], GAP * self._sides.max()
        if len(low) == 3:
            self._planes += [_Plane(0, 2, low[0], low[1] - gap - self._sides[2]), _Plane(2, 1, high[0] + gap, low[1])]
        extents = np.array([self._extent(plane) for plane in self._planes])
        self._corners = extents[:, ::2].min(axis=0), extents[:, 1::2].max(axis=0)
        super().__init__(*self._corners)
        self._samplers = [None if field.grid else self._sampler(plane) for plane in self._planes]

    def _extent(self, plane: _Plane) -> tuple[float, float, float, float]:
        return plane.left, plane.left + self._sides[plane.right], plane.bottom, plane.bottom + self._sides[plane.up]

    def _sampler(self, plane: _Plane) -> tuple[Any, Array]:
        """The matrix from nodal values to pixels, and for each pixel how far outside the mesh it lies."""
        right, up = self._sides[[plane.right, plane.up]]
        side, stretch = PIXELS if len(self._planes) == 1 else SLICE_PIXELS, np.clip(np.sqrt(right / up), 0.2, 5)
        across, upwards = (np.linspace(0, 1, round(side * factor)) for factor in (stretch, 1 / stretch))
        shares = np.full((len(across), len(upwards), len(self._sides)), 0.5)
        shares[..., plane.right], shares[..., plane.up] = across[:, None], upwards
        matrix, outside = evaluation(self._field, self._low + shares.reshape(-1, len(self._sides)) * self._sides)
        return matrix, outside.reshape(shares.shape[:2])

    def _picture(self, plane: _Plane, sampler: tuple[Any, Array] | None, values: Array) -> Array:
        if sampler is not None:
            matrix, outside = sampler
            return np.where(outside < 1e-6, (matrix @ values).reshape(outside.shape), np.nan)
        grid = np.moveaxis(values.reshape(self._field.grid or ()), (plane.right, plane.up), (0, 1))
        return grid if grid.ndim == 2 else grid[..., grid.shape[2] // 2]

    def _paint(self, axes: Any, values: Array, **colours: Any) -> Any:
        for plane, sampler in zip(self._planes, self._samplers, strict=True):
            extent, picture = self._extent(plane), self._picture(plane, sampler, values)
            image = axes.imshow(picture.T, origin="lower", extent=extent, interpolation="nearest", **colours)
            if len(self._planes) > 1:
                axes.text(extent[0], extent[3], AXES[plane.right] + AXES[plane.up], fontsize=7, va="bottom")
        low, high = self._corners
        axes.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
        return image


def painter_of(field: Field, times: Array | None = None, along: str = "") -> Painter:
    """The painter that suits a field.

    Args:
        field: With more than one value.
        times: Those of its states, if it is a trajectory.
        along: What a single coordinate stands for.
    """
    nodes, count = field.nodes, len(field.dofs)
    times = np.arange(count, dtype=float) if times is None or len(times) != count else times
    if len(nodes) == 1:
        return History(times, "time")
    if nodes.shape[1] == 1:
        return SpaceTime(nodes[:, 0], times) if count > 1 else Line(nodes[:, 0], along)
    if nodes.shape[1] not in (2, 3) or field.degree is None:
        return Line(np.arange(len(nodes), dtype=float), "entry")
    offsets = nodes - nodes.mean(axis=0)
    spreads = np.linalg.svd(offsets, compute_uv=False)
    dimension, widest = int((spreads > 1e-6 * spreads[0]).sum()), np.argsort(-np.ptp(nodes, axis=0), kind="stable")
    if dimension <= 1:  # A straight part of a boundary.
        return Line(nodes[:, widest[0]], AXES[widest[0]])
    if dimension < nodes.shape[1]:
        return Dots(nodes)
    if field.grid:
        return Pixels(field, nodes.min(axis=0), nodes.max(axis=0))
    cells = Cells.of(field)
    if cells.dimension == 1:  # A bent one.
        return Line(np.degrees(np.arctan2(*offsets[:, np.sort(widest[:2])[::-1]].T)), "angle about its centre, °")
    return _on_cells(field, cells) if cells.dimension == dimension else Dots(nodes)


def _on_cells(field: Field, cells: Cells) -> Painter:
    low, high = cells.corners.min(axis=(0, 1)), cells.corners.max(axis=(0, 1))
    # A cell on a periodic seam has nodes on the far side, and a triangle through them would cover the picture.
    shifts = field.nodes[cells.nodes].mean(axis=1) - cells.corners.mean(axis=1)
    if cells.dimension == 2 and cells.degree <= 1 and np.abs(shifts).max() < 1e-6 * (high - low).max():
        return Triangles(field, cells)
    return Pixels(field, low, high)
