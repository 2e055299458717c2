"""Plots from arrays. They use no pyplot state, and no text in them is read as markup."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, NullFormatter
from matplotlib.tri import Triangulation

from lightning_dlrom.spaces import Array, Field, Space
from lightning_dlrom.spaces.cells import Cells, simplices_of_box
from lightning_dlrom.spaces.evaluation import evaluation

PLAIN_TEXT = {"text.parse_math": False, "font.size": 9}
# As many fields as fit on a page.
MAX_FIELDS = 4


@dataclass(frozen=True)
class Curve:
    """Points (x, y) with a label, and a matplotlib format such as "o-"."""

    label: str
    x: Any
    y: Any
    style: str = "-"


def _png(figure: Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return image.getvalue()


@matplotlib.rc_context(PLAIN_TEXT)  # type: ignore[arg-type]
def curves(lines: Sequence[Curve], xlabel: str, ylabel: str, log: str = "xy") -> bytes:
    """Curves on shared axes as a PNG; `log` names the logarithmic axes."""
    figure = Figure(figsize=(6.8, 4.0))
    figure.subplots_adjust(0.11, 0.12, 0.98, 0.97)
    axes = figure.subplots()
    for line in lines:
        y = np.asarray(line.y, float)
        axes.plot(line.x, np.where(y > 0, y, np.nan) if "y" in log else y, line.style, label=line.label, markersize=5)
    if "x" in log:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
    if "y" in log and any((np.asarray(line.y, float) > 0).any() for line in lines):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(LogFormatter() if np.ptp(np.log10(axes.get_ylim())) < 1 else NullFormatter())
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    return _png(figure)


@matplotlib.rc_context(PLAIN_TEXT)  # type: ignore[arg-type]
def fields(
    space: Space,
    columns: Mapping[str, Array],
    order: Sequence[str] = (),
    moved: Mapping[str, Sequence[Mapping[str, Field]]] | None = None,
) -> bytes:
    """Flat samples as a PNG: a titled column for each array, a row for each sample and field.

    Vectors are shown by magnitude, trajectories at their last time, and volumes by their middle slice. Only
    the first few fields are shown: in `order`, if that names them. If the shape varies, `moved` has the fields on
    the shape of each sample, by column.
    """
    shown = {name: space.fields[name] for name in order or space.fields if space.fields[name].dofs.size > 1}
    shown = dict(list(shown.items())[:MAX_FIELDS]) or {"values": Field.scalar(np.empty((space.size, 0)))}
    count = len(next(iter(columns.values())))
    rows = count * len(shown)
    figure = Figure(figsize=(3.0 * len(columns), 2.35 * rows))
    figure.subplots_adjust(0.07, 0.11 / rows, 0.92, 1 - 0.12 / rows, 0.35, 0.35)
    grid = figure.subplots(rows, len(columns), squeeze=False).reshape(count, len(shown), -1)
    for j, (name, field) in enumerate(shown.items()):
        painter = _Painter(field)
        for k, (title, samples) in enumerate(columns.items()):
            for i, (axes, sample) in enumerate(zip(grid[:, j, k], samples, strict=True)):
                painter = _Painter(moved[title][i][name]) if moved and name in space.fields else painter
                values = sample[field.dofs[-1]]
                painter.draw(axes, values[0] if len(values) == 1 else np.linalg.norm(values, axis=0))
                axes.set_title(f"{title}: {name}" if len(shown) > 1 else title)
    return _png(figure)


class _Painter:
    def __init__(self, field: Field) -> None:
        self.field, self.pixels = field, None
        dimension = field.nodes.shape[1]
        self.flat = dimension < 2 or field.degree is None
        self.mesh = None
        if self.flat:
            return
        self.extent = tuple(bound(field.nodes[:, i]) for i in (0, 1) for bound in (np.min, np.max))
        if field.grid:
            return
        own = Cells.of(field)
        cells, corners, degree = own.nodes, own.corners, own.degree
        low, high = corners.min(axis=(0, 1)), corners.max(axis=(0, 1))
        # A cell on a periodic seam has nodes on the far side, and a triangle through them would cover the picture.
        seamless = np.abs(field.nodes[cells].mean(axis=1) - corners.mean(axis=1)).max() < 1e-6 * (high - low).max()
        if dimension == own.dimension == 2 and degree <= 1 and seamless:
            pieces = simplices_of_box(2) if own.boxes else [[0, 1, 2]]
            # Each cell has corners of its own, so that the picture shows jumps and leaves holes empty.
            triangles = np.arange(corners.size // 2).reshape(len(corners), -1)[:, pieces].reshape(-1, 3)
            self.mesh = Triangulation(corners[..., 0].ravel(), corners[..., 1].ravel(), triangles)
            distances = np.linalg.norm(corners[:, :, None] - field.nodes[cells][:, None], axis=-1)
            self.node_at_corner = np.take_along_axis(cells, distances.argmin(axis=2), axis=1).ravel()
            return
        self.extent = low[0], high[0], low[1], high[1]
        axes = [
            np.linspace(a, b, 72) if i < 2 else [(a + b) / 2] for i, (a, b) in enumerate(zip(low, high, strict=True))
        ]
        self.pixels = evaluation(field, np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, dimension))

    def draw(self, axes: Any, values: Array) -> None:
        nodes = self.field.nodes
        if self.flat:
            x = nodes[:, 0] if nodes.shape[1] == 1 else np.arange(len(values))
            order = np.argsort(x, kind="stable")
            axes.plot(x[order], values[order], ".-" if len(values) < 40 else "-", linewidth=1)
            return
        if self.mesh is not None:
            image = axes.tripcolor(self.mesh, values[self.node_at_corner], shading="gouraud")
            axes.set_aspect("equal")
        else:
            picture: Any
            if self.pixels is not None:
                picture = np.where(self.pixels[1] < 1e-6, self.pixels[0] @ values, np.nan).reshape(72, 72)
            else:
                picture = values.reshape(self.field.grid or ())
                picture = picture[..., picture.shape[2] // 2] if picture.ndim == 3 else picture
            image = axes.imshow(picture.T, origin="lower", extent=self.extent)
        axes.set(xticks=[], yticks=[])
        axes.figure.colorbar(image, ax=axes, fraction=0.046)
