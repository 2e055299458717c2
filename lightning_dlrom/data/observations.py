"""Point observations of a solution, from a table."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from lightning_dlrom.data.readers.tables import Table
from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Array, Space
from lightning_dlrom.spaces.evaluation import evaluation
from lightning_dlrom.storage import reading

_NAMES = {
    "x": "x",
    "y": "y",
    "z": "z",
    "time": "t time",
    "component": "component comp",
    "value": "value values val u obs observation observed measurement measured reading data",
    "noise": "noise sigma σ std stdev stddev sd error err uncertainty noise_std noise_sd",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}
DEFAULT_NOISE = 0.01


@dataclass(frozen=True)
class Observations:
    """Sensors and what they read.

    Attributes:
        points: One row for each sensor.
        values: The readings.
        noise: The standard deviation of each.
        matrix: Maps a flat solution to the readings that it implies.
        assumed: Whether some noise was not given, and was taken as 1% of the readings' root mean square.
    """

    points: Array
    values: Array
    noise: Array
    matrix: sp.csr_array
    assumed: bool


def read_observations(path: Path, space: Space, noise: float | None = None, field: str | None = None) -> Observations:
    """Read coordinates, value and optional noise; also `t` for a trajectory, and `component` for a vector.

    Args:
        path: The table. Columns are found by name, or else taken in that order.
        space: Of the solution.
        noise: The standard deviation where the table gives none.
        field: Which field of a mixed space was observed; the first by default.
    """
    with reading(path, "Save it as CSV."):
        table = Table.read(path)
    observed = space.field(field)
    times, components, _ = observed.dofs.shape
    axes = list("xyz"[: observed.nodes.shape[1]])
    needed = [*axes, *["time"] * (times > 1), *["component"] * (components > 1), "value"]
    columns = _columns(table, needed)
    found = dict(zip(columns, table.numbers(list(columns.values()), columns.get("noise")).T, strict=True))

    def refuse(bad: Any, problem: str) -> None:
        if bad.any():
            lines = ", ".join(f"{table.lines[row][0]} (row {row + 1})" for row in np.flatnonzero(bad)[:10])
            raise InputError(f"{path}, line {lines}: {problem}.")

    refuse(~np.isfinite([found[role] for role in needed]).all(axis=0), "not a finite number. Mend or remove the row")
    values = found["value"]
    deviations = found.get("noise", np.full(len(values), np.nan))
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
    step = np.zeros(len(values), int)
    if "time" in found and space.times is not None:
        step = np.abs(found["time"][:, None] - space.times).argmin(axis=1)
        late = np.abs(space.times[step] - found["time"]) > 1e-4 * np.ptp(space.times)
        refuse(late, f"the time must be one that the trajectory keeps: {space.times.round(9).tolist()}")
    entries = weights.tocoo()
    dofs = observed.dofs[step[entries.row], component.astype(int)[entries.row], entries.col]
    matrix = sp.csr_array((entries.data, (entries.row, dofs)), shape=(len(values), space.size))
    return Observations(points, values, deviations, matrix, assumed)


def _columns(table: Table, needed: list[str]) -> dict[str, int]:
    """The column of each needed role, and of the noise if there is one."""
    # Units in brackets are not part of a name.
    names = [re.sub(r"\s*[(\[].*", "", name).strip().casefold().replace(" ", "_") for name in table.header or []]
    roles = [_ROLES.get(name) for name in names]
    named = {role: roles.index(role) for role in [*needed, "noise"] if roles.count(role) == 1}
    free = [column for column in table.data_columns() if column not in named.values()]
    missing = [role for role in needed if role not in named]
    if not missing:
        # An unknown column of numbers might be the noise, and must not be dropped unseen.
        unknown = [] if "noise" in named else [c for c in free if roles[c] is None and table.is_numeric(c)]
        if not unknown:
            return named
        free = unknown
    free = [column for column in free if table.is_numeric(column)]
    if missing and len(free) in (len(missing), len(missing) + ("noise" not in named and not names)):
        return {**named, **dict(zip([*missing, "noise"], free, strict=False))}
    has = ", ".join(table.header) if table.header else f"{len(free)} unnamed columns"
    raise InputError(
        f"{table.path} has {has}. Name its columns {', '.join(needed)} and, optionally, noise; remove other numbers."
    )
