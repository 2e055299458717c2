"""Point observations of a solution, from a table."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from lightning_dlrom.data.columns import doubtful_header
from lightning_dlrom.data.readers.cells import Rows, is_number
from lightning_dlrom.data.readers.margins import names_rows
from lightning_dlrom.data.readers.tables import Table
from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Array, Space
from lightning_dlrom.spaces.evaluation import evaluation
from lightning_dlrom.storage import reading
from lightning_dlrom.surrogate.names import are_names, locate, plain, quoted, same_unit, split_unit
from lightning_dlrom.surrogate.times import Interpolation

log = logging.getLogger(__name__)

_NAMES = {
    **{axis: f"{axis} {axis}_coordinate {axis}_coord {axis}_position {axis}_pos" for axis in "xyz"},
    "time": "t time",
    "component": "component comp",
    "value": "value values val u obs observation observed measurement measured reading data",
    "noise": "noise sigma σ std stdev stddev sd error err uncertainty noise_std noise_sd standard_deviation",
}
_ROLES = {plain(name): role for role, names in _NAMES.items() for name in names.split()}
DEFAULT_NOISE = 0.01
# A time within this share of the range from a saved one is that one, printed with few digits.
SAME_TIME = 1e-4


@dataclass(frozen=True)
class Observations:
    """Sensors and what they read.

    Attributes:
        points: One row for each sensor.
        values: The readings.
        noise: The standard deviation of each.
        matrix: Maps a flat solution to the readings that it implies.
        assumed: Whether some noise was not given, and was taken as 1% of the readings' root mean square.
        times: The time of each reading; None if the solution is one state.
        is_between: Whether each is read off the spline between the saved times.
    """

    points: Array
    values: Array
    noise: Array
    matrix: sp.csr_array
    assumed: bool
    times: Array | None
    is_between: Any


def read_observations(
    path: Path, space: Space, noise: float | None = None, field: str | None = None, degree: int | None = None
) -> Observations:
    """Read coordinates, value and optional noise; also `t` for a trajectory, and `component` for a vector.

    Args:
        path: The table. Columns are found by name, or without a header taken in that order.
        space: Of the solution.
        noise: The standard deviation where the table gives none.
        field: Which field of a mixed space was observed; by default the one that heads the values, or the first.
        degree: Of the spline that gives states between the saved times; by default a cubic.

    Returns:
        The observations, with noise in per cent turned into the unit of the values.
    """
    with reading(path, "Save it as CSV."):
        table = Table.read(path)
    for note in table.notes:
        log.info("%s: %s.", path, note)
    observed = space.field(field or _field_in_header(table, space))
    times, components, _ = observed.dofs.shape
    axes = list("xyz"[: observed.nodes.shape[1]])
    needed = [*axes, *["time"] * (times > 1), *["component"] * (components > 1), "value"]
    columns = _columns(table, needed)
    table, has_percent_sign = _without_percent_signs(table, columns.get("noise"))
    found = dict(zip(columns, table.numbers(list(columns.values()), columns.get("noise")).T, strict=True))

    def refuse(bad: Any, problem: str) -> None:
        if bad.any():
            lines = ", ".join(f"{table.rows.line_numbers[row]} (row {row + 1})" for row in np.flatnonzero(bad)[:10])
            raise InputError(f"{path}, line {lines}: {problem}.")

    refuse(~np.isfinite([found[role] for role in needed]).all(axis=0), "not a finite number. Mend or remove the row")
    for axis in sorted(found.keys() & set("xyz") - set(axes)):
        refuse(found[axis] != 0, f"the domain has no coordinate {axis}. Remove that column, or rename it")
    if "time" in found and space.times is None:
        raise InputError(f"{path} has a column of times, but the solution is one state. Remove it, or rename it.")
    values, deviations = found["value"], _deviations(table, columns, found, has_percent_sign)
    fallback = DEFAULT_NOISE * np.sqrt(np.mean(values**2)) if noise is None else noise
    assumed, deviations = (
        noise is None and bool(np.isnan(deviations).any()),
        np.where(np.isnan(deviations), fallback, deviations),
    )
    refuse(~(np.isfinite(deviations) & (deviations > 0)), "the noise must be a positive standard deviation")

    points = np.array([found[axis] for axis in axes]).T.reshape(len(values), len(axes))
    weights, outside = evaluation(observed, points)
    refuse(outside > 1e-4, "the sensor is outside the domain. Check its coordinates and their unit, or remove the row")
    component = found.get("component", np.zeros(len(values)))
    refuse(~np.isin(component, np.arange(components)), f"the component must be one of 0 to {components - 1}")
    by_time = _time_weights(space, found["time"], degree, refuse) if "time" in found else np.ones((len(values), 1))
    # A reading is Σₖ (weight of saved time k) · Σᵢ (weight of node i) · (value at that time and node).
    entries = weights.tocoo()
    dofs = observed.dofs[:, component.astype(int)[entries.row], entries.col]
    products = by_time[entries.row].T * entries.data
    rows = np.broadcast_to(entries.row, dofs.shape)
    matrix = sp.csr_array((products.ravel(), (rows.ravel(), dofs.ravel())), shape=(len(values), space.size))
    matrix.eliminate_zeros()
    return Observations(points, values, deviations, matrix, assumed, found.get("time"), (by_time != 0).sum(axis=1) > 1)


def _time_weights(space: Space, t: Array, degree: int | None, refuse: Callable[[Any, str], None]) -> Array:
    """The weight of each saved state in the state at each time, with a row for each time."""
    saved = np.asarray(space.times)
    nearest = np.abs(t[:, None] - saved).argmin(axis=1)
    weights = np.eye(len(saved))[nearest]
    is_between = np.abs(saved[nearest] - t) > SAME_TIME * (np.ptp(saved) or abs(saved[0]))
    refuse(
        is_between & ((t < saved.min()) | (t > saved.max())),
        f"the time must be within the trajectory, from {saved.min():.9g} to {saved.max():.9g}. Check its unit, or "
        "remove the row",
    )
    if is_between.any():
        weights[is_between] = Interpolation(space.state(), degree).weights(t[is_between])
    return weights


def _columns(table: Table, needed: list[str]) -> dict[str, int]:
    """The column of each role. Those that are not needed, such as a spare `z`, are there too.

    Args:
        table: The table.
        needed: The roles that it must have, in the order that holds without a header.
    """
    free = [i for i in table.filled_columns if any(map(is_number, table.rows.column(i)))]
    expected = f"Name its columns {', '.join(needed)} and, optionally, noise; remove other numbers."
    if table.doubtful_header:
        raise doubtful_header(table.path)
    if not are_names(table.header and [name for name in table.header if name]):
        free = [i for i in free if i not in table.label_columns]
        if len(free) - len(needed) not in (0, 1):
            raise InputError(f"{table.path} has {len(free)} unnamed columns. {expected}")
        return dict(zip([*needed, "noise"], free, strict=False))

    names = {i: split_unit(table.names[i])[0] for i in table.filled_columns}
    roles = {i: _ROLES.get(plain(name).removesuffix("%")) for i, name in names.items()}
    free = [i for i in free if roles[i] is None and i not in table.label_columns and not names_rows(names[i])]
    if "value" not in roles.values():
        # T is a temperature unless it is needed as the time.
        is_time = "time" in needed and list(roles.values()).count("time") == 1
        free += [i for i, name in names.items() if name == "T" and not is_time]
        # If just one column is left, nothing else can be the value.
        if len(free) == 1:
            log.info("%s: took %r as the values.", table.path, table.names[free[0]])
            roles[free.pop()] = "value"
    found = {role: i for i, role in roles.items() if role is not None}
    # An unknown column of numbers might be the noise or a coordinate, and must not be dropped unseen.
    if free or not set(needed) <= set(found) or len(found) < sum(role is not None for role in roles.values()):
        raise InputError(f"{table.path} has {quoted(list(filter(None, table.names)))}. {expected}")
    return found


def _field_in_header(table: Table, space: Space) -> str | None:
    """The field after which a column is named, if exactly one is."""
    places = locate(list(space.fields), table.names)
    named = [name for name, place in zip(space.fields, places, strict=True) if place is not None]
    return named[0] if len(named) == 1 else None


def _without_percent_signs(table: Table, column: int | None) -> tuple[Table, list[bool]]:
    """A table with 2 for each "2%" in a column, and whether each row had that sign."""
    rows = table.rows
    has_sign = [False] * len(rows) if column is None else [cell.endswith("%") for cell in rows.column(column)]
    if column is None or not any(has_sign):
        return table, has_sign
    content = [rows.cells(row) for row in range(len(rows))]
    for cells in compress(content, has_sign):
        cells[column] = cells[column].removesuffix("%").strip()
    return replace(table, rows=Rows(rows.line_numbers, content, rows.separator)), has_sign


def _deviations(table: Table, columns: dict[str, int], found: dict[str, Array], has_percent_sign: list[bool]) -> Array:
    """The noise in the unit of the values; NaN where none is given."""
    if "noise" not in found:
        return np.full(len(table.rows), np.nan)
    header, of_values = (table.names[columns[role]] for role in ("noise", "value"))
    is_relative = np.array(has_percent_sign) | ("%" in header)
    if is_relative.any() and "%" not in of_values:
        log.info("%s: took the percentages in %r as shares of each reading.", table.path, header)
        return np.where(is_relative, found["noise"] / 100 * np.abs(found["value"]), found["noise"])
    if not same_unit(split_unit(header)[1], split_unit(of_values)[1]):
        raise InputError(f"{table.path} has {header!r} for {of_values!r}. Give the noise in the values' unit, or in %.")
    return found["noise"]
