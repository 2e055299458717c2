"""Fields side by side, in titled panels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from lightning_dlrom.figures.lines import PLAIN_TEXT, png
from lightning_dlrom.figures.painters import AXES, Map, Painter, painter_of
from lightning_dlrom.spaces import Array, Field, Space

# As many rows for each sample as fit on a page, and as many single numbers as fit in a panel.
MAX_ROWS, MAX_NUMBERS = 4, 8
# In inches: a panel's width, and its least and greatest height; the room beside, above and below it.
WIDTH, LOWEST, HIGHEST = 2.05, 0.55, 1.7
LEFT, BESIDE, ABOVE, BELOW_MAP, BELOW_CURVE = 0.6, 0.95, 0.36, 0.1, 0.42
LONGEST_NAME = 26


class _Panel(NamedTuple):
    """A title, and values with their painter and colour scale; or a text in place of the values."""

    title: str
    painter: Painter | None
    values: Any
    colours: dict[str, Any]
    has_bar: bool = True


@dataclass(frozen=True)
class Case:
    """One sample, as flat rows.

    Attributes:
        title: What it is.
        input: μ.
        true: u.
        predicted: The surrogate's u.
        shapes: If the shape varies, the fields on the true shape and on the predicted one.
    """

    title: str
    input: Array
    true: Array
    predicted: Array
    shapes: tuple[Mapping[str, Field], Mapping[str, Field]] | None = None


def _scale(*arrays: Array) -> dict[str, Any]:
    """One colour scale for all of some values."""
    finite = np.concatenate([values[np.isfinite(values)] for values in arrays])
    return {"cmap": "viridis", "norm": Normalize(*((finite.min(), finite.max()) if len(finite) else (0, 1)))}


def _diverging(values: Array) -> dict[str, Any]:
    """A scale that is white at zero."""
    largest = np.abs(values[np.isfinite(values)]).max(initial=0.0) or 1.0
    return {"cmap": "RdBu_r", "norm": Normalize(-largest, largest)}


def _drawn(space: Space, order: Sequence[str] = ()) -> dict[str, Field]:
    """The fields that are more than one number; if there is none, all numbers as one field."""
    shown = {name: space.fields[name] for name in order or space.fields if space.fields[name].dofs.size > 1}
    return dict(list(shown.items())[:MAX_ROWS]) or {"values": Field.scalar(np.empty((space.size, 0)))}


def _components(space: Space, name: str, field: Field) -> Iterator[tuple[str, Any]]:
    """What a title adds for each component of a field, and its dofs by time and node. A lone field needs no name."""
    count, name = field.dofs.shape[1], name if len(name) <= LONGEST_NAME else f"{name[: LONGEST_NAME - 1]}…"
    for k in range(count):
        index = AXES[k] if count == field.nodes.shape[1] <= len(AXES) else k
        yield f" {name}" * (len(space.fields) > 1) + f" ({index})" * (count > 1), field.dofs[:, k]


def _shown(painter: Painter, values: Array) -> Array:
    return values if painter.shows_all_times else values[-1:]


@matplotlib.rc_context(PLAIN_TEXT)  # type: ignore[arg-type]
def fields(space: Space, columns: Mapping[str, Array]) -> bytes:
    """Flat samples as a PNG: a titled column for each array, and a row for each sample and field.

    Vectors are shown by magnitude, and only the first few fields.
    """
    shown, rows = _drawn(space), []
    painters = {name: painter_of(field, space.times) for name, field in shown.items()}
    for samples in zip(*columns.values(), strict=True):
        for name, field in shown.items():
            row = []
            for title, sample in zip(columns, samples, strict=True):
                values = _shown(painters[name], sample[field.dofs])
                values = values[:, 0] if values.shape[1] == 1 else np.linalg.norm(values, axis=1)
                row.append(
                    _Panel(f"{title}: {name}" if len(shown) > 1 else title, painters[name], values, _scale(values))
                )
            rows.append(row)
    return png(_laid_out(rows, {}))


@matplotlib.rc_context(PLAIN_TEXT)  # type: ignore[arg-type]
def cases(inputs: Space | None, outputs: Space, shown: Sequence[Case], order: Sequence[str] = ()) -> bytes:
    """Samples as a PNG, with columns for the input, the true and the predicted solution, and their difference.

    Args:
        inputs: Their space; None for no such column.
        outputs: That of the solutions. Each component of a field gets a row, as far as they fit.
        shown: The samples.
        order: The names of the fields, with those first that should be shown.
    """
    return png(figure_of_cases(inputs, outputs, shown, order))


def figure_of_cases(inputs: Space | None, outputs: Space, shown: Sequence[Case], order: Sequence[str] = ()) -> Figure:
    """The figure behind `cases`."""
    drawn = _drawn(outputs, order)
    fixed = {} if shown[0].shapes else {name: painter_of(field, outputs.times) for name, field in drawn.items()}
    of_inputs = {} if inputs is None else _input_painters(inputs, outputs)
    rows: list[Sequence[_Panel | None]] = []
    headings = {}
    for case in shown:
        headings[len(rows)] = case.title
        right = [row for name in drawn for row in _compared(case, outputs, name, drawn[name], fixed.get(name))]
        right, left = right[:MAX_ROWS], [] if inputs is None else _inputs(case.input, inputs, of_inputs)[:MAX_ROWS]
        for k in range(max(len(left), len(right))):
            beside = [] if inputs is None else [left[k] if k < len(left) else None]
            rows.append([*beside, *(right[k] if k < len(right) else [])])
    return _laid_out(rows, headings)


def _compared(case: Case, space: Space, name: str, field: Field, fixed: Painter | None) -> list[list[_Panel]]:
    """For each component of a field, the true and the predicted values on one scale, and their difference."""
    times = space.times
    on_true, on_predicted = (fixed or painter_of(shape.get(name, field), times) for shape in case.shapes or ({}, {}))
    when = "" if times is None or on_true.shows_all_times else f" at t = {times[-1]:.3g}"
    rows = []
    for label, dofs in _components(space, name, field):
        true, predicted = (_shown(on_true, values[dofs]) for values in (case.true, case.predicted))
        scale, error = _scale(true, predicted), predicted - true
        rows.append(
            [
                _Panel(f"true{label}{when}", on_true, true, scale, has_bar=False),
                _Panel(f"predicted{label}", on_predicted, predicted, scale),
                _Panel("predicted − true", on_true, error, _diverging(error)),
            ]
        )
    return rows


def _input_painters(inputs: Space, outputs: Space) -> dict[str, Painter]:
    """Those of the inputs that are more than one number."""
    # On one axis, beside a trajectory in more dimensions, an input is a process in time.
    along = "time" if outputs.times is not None and outputs.field().nodes.shape[1] > 1 else ""
    drawn = {name: field for name, field in inputs.fields.items() if field.dofs.size > 1}
    return {name: painter_of(field, inputs.times, along) for name, field in list(drawn.items())[:MAX_ROWS]}


def _inputs(mu: Array, space: Space, painters: dict[str, Painter]) -> list[_Panel]:
    """A panel for each component of a field, and one for all single numbers."""
    panels = []
    for name, painter in painters.items():
        for label, dofs in _components(space, name, space.fields[name]):
            values = _shown(painter, mu[dofs])
            panels.append(_Panel(f"input{label}", painter, values, _scale(values)))
    numbers = {name: mu[field.dofs].item() for name, field in space.fields.items() if field.dofs.size == 1}
    if len(numbers) > MAX_NUMBERS:
        values = np.array([list(numbers.values())])
        panels.append(_Panel("input numbers", painter_of(Field.scalar(np.empty((len(numbers), 0)))), values, {}))
    elif numbers:
        text = "\n".join(f"{name[:LONGEST_NAME]} = {value:.4g}" for name, value in numbers.items())
        panels.append(_Panel("input numbers", None, text, {}))
    return panels


def _height(panel: _Panel) -> float:
    if panel.painter is None:
        return float(0.16 * (1 + panel.values.count("\n")))
    return float(np.clip(WIDTH * panel.painter.aspect, LOWEST, HIGHEST))


def _laid_out(rows: Sequence[Sequence[_Panel | None]], headings: dict[int, str]) -> Figure:
    """Panels in rows, some under a heading. They are placed by hand, since a layout engine would double the time."""
    tops, bottom = [], 0.0
    for k, row in enumerate(rows):
        panels = [panel for panel in row if panel is not None]
        tops.append(bottom + ABOVE * (1.7 if k in headings else 1))
        below = max(BELOW_MAP if isinstance(each.painter, Map | None) else BELOW_CURVE for each in panels)
        bottom = tops[-1] + max(map(_height, panels)) + below
    size = np.array([LEFT + max(map(len, rows)) * (WIDTH + BESIDE) - 0.1, bottom])
    figure = Figure(figsize=tuple(size))

    def axes_at(left: float, top: float, width: float, height: float) -> Any:
        return figure.add_axes((*(np.array([left, bottom - top - height]) / size), *(np.array([width, height]) / size)))

    for k, (row, top) in enumerate(zip(rows, tops, strict=True)):
        if k in headings:
            figure.text(0.1 / size[0], 1 - (top - 1.1 * ABOVE) / bottom, headings[k], fontsize=10, weight="bold")
        for column, panel in enumerate(row):
            if panel is None:
                continue
            left, height = LEFT + column * (WIDTH + BESIDE), _height(panel)
            axes = axes_at(left, top, WIDTH, height)
            axes.set_title(panel.title, fontsize=9, y=1.0, pad=12)  # A given y spares a search for the place.
            if panel.painter is None:
                axes.set_axis_off()
                axes.text(0.5, 1, panel.values, ha="center", va="top")
                continue
            image = panel.painter.draw(axes, panel.values, **panel.colours)
            if image is not None and panel.has_bar:
                _colour_bar(axes_at(left + WIDTH + 0.06, top, 0.08, height), image)
    return figure


def _colour_bar(axes: Any, image: Any) -> None:
    low, high = image.norm.vmin, image.norm.vmax
    # Enough digits to tell the ends apart under an offset.
    digits = 2 + int(np.clip(np.log10(max(abs(low), abs(high)) / (high - low)) + 0.5, 0, 6)) if high > low else 3
    ticks = [low, (low + high) / 2, high]
    bar = axes.figure.colorbar(image, cax=axes)
    bar.set_ticks(ticks, labels=[f"{x:.{digits}g}" if abs(x) > 1e-6 * (high - low) else "0" for x in ticks])
    bar.ax.tick_params(labelsize=7, length=2, pad=1)
