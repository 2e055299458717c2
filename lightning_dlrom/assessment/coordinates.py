"""A few numbers that say where an input lies among the training inputs. Flags and error scales both read them."""

from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from lightning_dlrom.assessment.errors import on_arrays
from lightning_dlrom.nn.bases import Analysis, reading
from lightning_dlrom.snapshots import USUAL_RANK, Side, Snapshots, Split
from lightning_dlrom.spaces import Array, Indices, Space

# Each mode and projection costs a query one pass over its input.
MODES, PROJECTIONS = 24, 8
# With fewer cases for each mode, new inputs would stand out from those that the modes were fitted to.
CASES_PER_MODE = 8
# Modes that hold less of the input than this are lost in float32.
NEGLIGIBLE = 1e-4
# A field with no positions is a list of parameters, up to the length at which files are read so.
MAX_PARAMETERS = 256
# Holes and gaps are sought among this many modes: with more, all points are about equally far apart.
LEADING_MODES = 4


@dataclass(frozen=True, eq=False)
class Coordinates:
    """Each parameter in units of its spread, the fields' whitened POD coefficients, and projections of their rest.

    Attributes:
        layer: Maps flat inputs to these coordinates.
        parameters: The dofs that are parameters.
        variances: The eigenvalue of each mode, as a share of the fields' variance.
        rounding: How far rounding to float32 can move each parameter's coordinate.
        seen: The coordinates of the training inputs, followed by those of the validation inputs.
        cases: The case of each row of `seen`.
    """

    layer: nn.Module
    parameters: Indices
    variances: Array
    rounding: Array
    seen: Array
    cases: Indices

    @property
    def n_cases(self) -> int:
        """The number of independent cases in `seen`."""
        return len(np.unique(self.cases))

    @property
    def n_leading(self) -> int:
        """The number of columns that hold the parameters and the first few modes."""
        return len(self.parameters) + min(len(self.variances), LEADING_MODES)

    @property
    def modes(self) -> slice:
        """The columns of the POD coefficients. Parameters come before them, and projections after."""
        return slice(len(self.parameters), len(self.parameters) + len(self.variances))


def cases_of(snapshots: Snapshots, *splits: Split) -> Indices:
    """The case of each row of some splits, laid end to end."""
    rows = np.concatenate([snapshots.inputs.splits[split] for split in splits])
    return rows if snapshots.groups is None else np.asarray(snapshots.groups)[rows]


def some_rows(count: int, most: int) -> Indices:
    """At most `most` of `count` positions, in order. They are drawn, since a stride could fall in step with time."""
    return np.sort(np.random.default_rng(0).permutation(count)[:most])


def fit_coordinates(snapshots: Snapshots) -> Coordinates:
    """Coordinates fitted to the training inputs, or to their logarithms where those are less skewed."""
    inputs = snapshots.inputs.unskewed
    size, parameters = inputs.space.size, _parameters(inputs.space)
    offset, unit = inputs.frame.offset.copy(), inputs.frame.unit.copy()
    matrix = np.zeros((size, len(parameters)))
    variances: Array = np.empty(0)
    if len(parameters):
        matrix[parameters, np.arange(len(parameters))] = 1
        values = np.concatenate([block[:, parameters] for block in inputs.blocks("train")])
        offset[parameters], unit[parameters] = np.median(values, axis=0), _spreads(values)
    if len(parameters) < size:
        most = min(MODES, len(np.unique(cases_of(snapshots, "train"))) // CASES_PER_MODE + 1)
        columns, variances = _field_columns(inputs, parameters, most)
        matrix = np.hstack([matrix, columns])
    layer = reading(Analysis(matrix, offset, unit), inputs.logged, size)
    seen = [on_arrays(layer)(block) for split in ("train", "val") for block in snapshots.inputs.blocks(split)]
    rounding = np.finfo(np.float32).eps * np.abs(offset[parameters]) / unit[parameters]
    return Coordinates(
        layer, parameters, variances, rounding, np.concatenate(seen), cases_of(snapshots, "train", "val")
    )


def _parameters(space: Space) -> Indices:
    lists = [
        field.dofs.ravel()
        for field in space.fields.values()
        if field.dofs.size == 1 or (not field.nodes.shape[1] and field.dofs.size <= MAX_PARAMETERS)
    ]
    return np.concatenate([np.empty(0, int), *lists])


def _spreads(values: Array) -> Array:
    """Each column's standard deviation, were it normal, from quantiles that a heavy tail does not move."""
    low, high = np.quantile(values, [0.1, 0.9], axis=0)
    level = np.abs(values).max(axis=0)
    spreads = np.where(level > 0, level, 1.0)  # That of a constant.
    # The middle 80% of a normal law are 2.56 deviations wide.
    for better in (values.std(axis=0), (high - low) / 2.56):
        spreads = np.where(better > 1e-12 * level, better, spreads)
    return spreads


def _field_columns(inputs: Side, parameters: Indices, most: int) -> tuple[Array, Array]:
    """The matrix that gives whitened coefficients of the fields and projections of their rest; the eigenvalues."""
    frame = inputs.frame
    if len(parameters):
        unit = frame.unit.copy()
        unit[parameters] = np.inf  # This leaves the parameters out.
        spectrum = inputs.pod(replace(frame, unit=unit), most)
    else:
        spectrum = inputs.spectrum(USUAL_RANK, scaled=True).truncated(most)
    spectrum = spectrum.truncated(spectrum.rank_for(NEGLIGIBLE))
    weighted = frame.gram @ spectrum.modes
    # Random projections measure the energy outside the modes without rebuilding the input.
    rest = np.random.default_rng(0).standard_normal((len(weighted), PROJECTIONS))
    rest *= np.sqrt(frame.gram.diagonal() / PROJECTIONS)[:, None]
    rest -= weighted @ (spectrum.modes.T @ rest)
    columns = np.hstack([weighted / np.sqrt(spectrum.values), rest])
    columns[parameters] = 0
    return columns, spectrum.values / (spectrum.total or 1.0)
