"""Where the values of inputs and solutions lie, as a network that is shared over the domain needs to know it."""

import math
from dataclasses import dataclass, replace
from itertools import combinations
from weakref import WeakKeyDictionary

import numpy as np
from scipy.spatial import KDTree

from lightning_dlrom.assessment.coordinates import some_rows
from lightning_dlrom.snapshots import Side, Snapshots
from lightning_dlrom.spaces import Array, Field, Indices, Space

# A network that is shared between fewer points has nothing to gain.
FEWEST_POINTS = 16
# A field lies in a domain if it comes within this share of the domain's size of each wall and point. The centres of a
# coarse mesh's cells do, and the points of a boundary do not. So many of the domain's points are checked.
WIDEST_GAP, CHECKED_POINTS = 0.2, 4096
# The samples that show how axes correspond and whether they are periodic.
SAMPLES = 64
# The two ends of a ring differ as neighbours do. This factor on the mean square allows for sampling error.
LIKE_NEIGHBOURS = 3.0
# Below this share of that mean square, the two ends are one point that is stored twice.
SAME_POINT = 1e-6
# A correlation of N pairs scatters by 1/√N. So many times that is no longer chance.
BEYOND_CHANCE = 5.0
# Where neighbours are unlike, points up to so far apart are compared.
FARTHEST_LAG = 3
# About the most numbers that patches keep of a channel, and the most of a whole set: 2 GB in float32.
MOST_ON_PATCHES, MOST_HELD = 16_384, 2**29


@dataclass(frozen=True)
class Values:
    """One field's values at some points.

    Attributes:
        dofs: Their positions in a flat sample, by channel and point. Times and components are channels.
        points: A row for each.
        frames: How many times there are. The channels of each follow one another.
    """

    dofs: Indices
    points: Array
    frames: int = 1

    @classmethod
    def of(cls, field: Field) -> "Values":
        """At the field's nodes."""
        return cls(field.dofs.reshape(-1, field.dofs.shape[2]), field.nodes, len(field.dofs))


@dataclass(frozen=True)
class Domain:
    """The solutions' points, and the inputs that lie among them.

    Attributes:
        outputs: Each field of the solutions, but for constant numbers.
        inputs: The fields of the input that lie in the same domain.
        scalars: The dofs of the input's single numbers.
        has_others: Whether the input has further fields, such as one on a boundary.
        grid: Points along each axis, if all the solutions' fields lie on one even grid.
        periods: For each axis of a grid, after how many points it repeats; None if it does not.
    """

    outputs: list[Values]
    inputs: list[Values]
    scalars: Indices
    has_others: bool
    grid: tuple[int, ...] | None
    periods: tuple[int | None, ...]

    @property
    def points(self) -> Array:
        """Those of the solutions' finest field."""
        return max((values.points for values in self.outputs), key=len)


# Each family asks for the domain, and then each of its candidates.
_DOMAINS: WeakKeyDictionary[Snapshots, Domain | None] = WeakKeyDictionary()


def domain_of(snapshots: Snapshots) -> Domain | None:
    """The domain of a set; None if its solutions have no positions, or too few."""
    if snapshots not in _DOMAINS:
        _DOMAINS[snapshots] = _found_domain(snapshots)
    return _DOMAINS[snapshots]


def _found_domain(snapshots: Snapshots) -> Domain | None:
    inputs, outputs = snapshots.inputs.space, snapshots.outputs.space
    if outputs.size < FEWEST_POINTS:
        return None
    mu, u = _deviations(snapshots.inputs.unskewed), _deviations(snapshots.outputs)
    if outputs.element in ("grid", "vector"):
        inputs, outputs = _with_shared_axes(inputs, outputs, mu, u)
    # A single number that never changes, as a Lagrange multiplier may not, needs no network and so no position.
    fields = [f for f in outputs.fields.values() if f.dofs.size > 1 or snapshots.outputs.deviations[f.dofs].any()]
    dimensions = {field.nodes.shape[1] for field in fields}
    if len(dimensions) != 1 or not 1 <= min(dimensions) <= 3 or min(len(f.nodes) for f in fields) < FEWEST_POINTS:
        return None

    scalars = [field for field in inputs.fields.values() if field.dofs.size == 1]
    inside = [field for field in inputs.fields.values() if _covers(field.nodes, fields[0].nodes)]
    grids = {field.grid for field in fields}
    grid = grids.pop() if len(grids) == 1 else None
    values = [Values.of(field) for field in fields]
    periods: tuple[int | None, ...] = (None,) * dimensions.pop()
    if grid is not None:
        on_grid = np.concatenate([u[:, each.dofs] for each in values], axis=1).reshape(-1, *grid)
        periods = tuple(_period(np.moveaxis(on_grid, axis + 1, 0)) for axis in range(len(grid)))
    return Domain(
        values,
        [Values.of(field) for field in inside],
        np.array([field.dofs.item() for field in scalars], np.int64),
        len(scalars) + len(inside) < len(inputs.fields),
        grid,
        periods,
    )


def domain_for_trials(snapshots: Snapshots) -> Domain | None:
    """The domain of a set, if its training split fits in memory on patches. A larger one has to stream."""
    if (domain := domain_of(snapshots)) is None:
        return None
    numbers = sum(len(each.dofs) * min(len(each.points), MOST_ON_PATCHES) for each in (*domain.inputs, *domain.outputs))
    return domain if snapshots.inputs.n_augmented * numbers <= MOST_HELD else None


def _deviations(side: Side) -> Array:
    """Some training samples about their mean, in units of each field's spread."""
    return (next(side.blocks("train", size=SAMPLES)) - side.frame.offset) / side.frame.unit


def _covers(points: Array, domain: Array) -> bool:
    """Whether points spread over about the same box as a domain's, and over its inside too."""
    if points.shape[1] != domain.shape[1] or len(points) < FEWEST_POINTS:
        return False
    lengths = np.ptp(domain, axis=0) + 1e-8 * np.ptp(domain)
    ours, theirs = points / lengths, domain / lengths
    if max(np.abs(end(ours, axis=0) - end(theirs, axis=0)).max() for end in (np.min, np.max)) > WIDEST_GAP:
        return False
    gaps = KDTree(ours).query(theirs[some_rows(len(theirs), CHECKED_POINTS)])[0]
    return bool(gaps.max() <= WIDEST_GAP * math.sqrt(domain.shape[1]))


def _mean_square(differences: Array) -> float:
    return float(np.mean(differences**2))


def _period(slices: Array) -> int | None:
    """After how many points the first axis repeats, if its two ends vary and are as alike as neighbours."""
    across = _mean_square(slices[0] - slices[-1])
    beside = (_mean_square(slices[0] - slices[1]) + _mean_square(slices[-1] - slices[-2])) / 2 if len(slices) > 3 else 0
    # Between walls that hold the solution the ends are alike too, but vary far less than the rest.
    varies = LIKE_NEIGHBOURS * _mean_square(slices[0]) > _mean_square(slices)
    if varies and beside > _mean_square(slices) and len(slices) > 4 * FARTHEST_LAG:
        return len(slices) if _wraps_round(slices) else None
    if not varies or not across < min(LIKE_NEIGHBOURS * beside, _mean_square(slices[0])):
        return None
    return len(slices) - 1 if across < SAME_POINT * beside else len(slices)


def _wraps_round(slices: Array) -> bool:
    """For a field so rough that neighbours are unlike: whether its strongest correlation holds across the ends too."""
    lags = range(1, FARTHEST_LAG + 1)
    inside, lag = max(((np.mean(slices[k:] * slices[:-k]), k) for k in lags), key=lambda pair: abs(pair[0]))
    products = slices[:lag] * slices[-lag:]
    is_clear = abs(inside) > BEYOND_CHANCE * _mean_square(slices) / math.sqrt(products.size)
    return bool(is_clear and products.mean() / inside > 0.5)


def _with_shared_axes(inputs: Space, outputs: Space, mu: Array, u: Array) -> tuple[Space, Space]:
    """Plain arrays as fields on the axes that inputs and solutions share. Their other axes become channels.

    So an initial state of shape (128,) and a trajectory of shape (16, 128) both lie on 128 points.
    """
    wanted = {name: _as_array(field, outputs, u) for name, field in outputs.fields.items()}
    first = next(iter(wanted.values()))
    if inputs.element == "parameters" and _is_rough_field(mu, u, first):
        inputs = Space.grid(inputs.size)
    given = {name: _as_array(field, inputs, mu) for name, field in inputs.fields.items() if field.dofs.size > 1}
    if any(dofs.shape[1:] != first.shape[1:] for dofs in wanted.values()):
        return inputs, outputs

    axes = tuple(range(1, first.ndim))
    placed: dict[str, Field] = {}
    for name, dofs in given.items():
        pairs = _matching_axes(dofs, first, axes if placed else None)
        if pairs:
            own, axes = max(pairs, key=lambda pair: _likeness(mu[:, _on(dofs, pair[0])], u[:, _on(first, pair[1])]))
            placed[name] = _grid_field(dofs, own)
    if not 1 <= len(axes) <= 3:
        return inputs, outputs
    solutions = {name: _grid_field(dofs, axes, len(outputs.fields[name].dofs)) for name, dofs in wanted.items()}
    return replace(inputs, fields={**inputs.fields, **placed}), replace(outputs, fields=solutions)


def _is_rough_field(mu: Array, u: Array, wanted: Indices) -> bool:
    """Whether what looks like a list of parameters is a field: value i then goes with the solution at point i."""
    size = mu.shape[1]
    if size < FEWEST_POINTS:
        return False
    pairs = _matching_axes(np.arange(size)[None], wanted, None)
    # Even from many samples, the mean of so many correlations of size 1/√size scatters by 1/size.
    chance = BEYOND_CHANCE * math.hypot(1 / size, mu.size**-0.5)
    return size == u.shape[1] or any(_likeness(mu[:, None], u[:, _on(wanted, axes)]) > chance for _, axes in pairs)


def _as_array(field: Field, space: Space, rows: Array) -> Indices:
    """A field's dofs by channel and then by the axes of its array."""
    dofs = field.dofs.reshape(-1, field.dofs.shape[2])
    whole = tuple(length for length in space.shape if length > 1)
    axes = field.grid or (whole if math.prod(whole) == dofs.shape[1] else dofs.shape[1:])
    if len(axes) == 1 and (row := _row_length(rows[:, dofs[0]])):
        axes = (axes[0] // row, row)
    return dofs.reshape(-1, *axes)


def _row_length(flat: Array) -> int | None:
    """If flat samples are 2D arrays row by row, a row's length: values so far apart are neighbours."""
    size = flat.shape[1]

    def change(lag: int) -> float:
        return _mean_square(flat[:, lag:] - flat[:, :-lag])

    lengths = [length for length in range(4, size // 4 + 1) if size % length == 0]
    return next((n for n in lengths if change(n) < min(change(n - 1), change(n + 1), change(n // 2) / 2)), None)


Axes = tuple[int, ...]


def _matching_axes(given: Indices, wanted: Indices, fixed: Axes | None) -> list[tuple[Axes, Axes]]:
    """The ways to pair as many axes of two arrays as possible, in order and with equal lengths."""
    for count in (3, 2, 1):
        pairs = [
            (own, theirs)
            for own in combinations(range(1, given.ndim), count)
            for theirs in combinations(range(1, wanted.ndim), count)
            if fixed in (None, theirs) and [given.shape[a] for a in own] == [wanted.shape[a] for a in theirs]
        ]
        if pairs := [pair for pair in pairs if math.prod(given.shape[a] for a in pair[0]) >= FEWEST_POINTS]:
            return pairs
    return []


def _on(dofs: Indices, axes: Axes) -> Indices:
    """Dofs by channel and point, where the points run over some axes."""
    moved = np.moveaxis(dofs, axes, range(-len(axes), 0))
    return moved.reshape(-1, math.prod(moved.shape[-len(axes) :]))


def _grid_field(dofs: Indices, axes: Axes, frames: int = 1) -> Field:
    """The field whose points run over some axes. Unless it has frames already, the longest other axis may be time."""
    nodes = Space.grid(*(dofs.shape[axis] for axis in axes)).field().nodes
    others = [axis for axis in range(dofs.ndim) if axis not in axes]
    if frames == 1:
        others.sort(key=lambda axis: -dofs.shape[axis])
        frames = dofs.shape[others[0]]
    return Field(dofs.transpose(*others, *axes).reshape(frames, -1, len(nodes)), nodes)


def _likeness(given: Array, wanted: Array) -> float:
    """The largest covariance between a channel of the input and one of the solution at the same point."""
    return float(np.abs(np.tensordot(given, wanted, ([0, 2], [0, 2]))).max()) / given[:, 0].size
