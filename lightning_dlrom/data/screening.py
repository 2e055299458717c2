"""Finds the snapshots that a failed solve left behind: blank, blown up, or noise.

An odd snapshot is not enough, since true solutions vanish and resonate. It must also stand apart from all others, and
from what the snapshots with the nearest inputs lead one to expect.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from lightning_dlrom.data.readers.source import solid
from lightning_dlrom.data.sampling import blocks, some_of, summaries
from lightning_dlrom.data.sizes import FEW_CHANNELS
from lightning_dlrom.snapshots import Side, Snapshots
from lightning_dlrom.spaces import Array, Indices, Space

Mask = NDArray[np.bool_]

# Fewer snapshots than this do not show what is usual.
MIN_ROWS = 10
# More than this share of the snapshots is a regime of the problem, not a few failures.
MAX_SHARE = 0.25
# How many of the nearest snapshots say what to expect, and in how many principal directions they are sought.
NEIGHBOURS, DIRECTIONS = 8, 6
# A blow-up leaves a gap of this factor above what neighbours explain, or of the second above all other snapshots.
LOCAL_GAP, GLOBAL_GAP = 30.0, 200.0
# A gap must also be this many times the mean of the next ten. In a power-law tail, as of resonances, that has a
# chance of (1 + 10/10)^−10, or 0.1%.
GAP_RATIO, TAIL_GAPS = 10.0, 10
# Roughness is measured at this many dofs, each paired with the most alike of the second number.
PROBES, PARTNERS = 128, 2048
# Fewer dofs are a few numbers rather than a field: they have no roughness.
FIELD_DOFS = 16
# White noise has roughness 1. A snapshot is noisy from the first figure on, and little else from the second.
NOISY, PURE_NOISE = 0.1, 0.6
# It must be rougher than all sound ones by this factor.
NOISE_GAP = 4.0
# The median of Gaussian noise's squares is 0.45 of their mean. Below this share, they come from a spike or a shock.
SPIKY = 0.1
# Differences below this share of a value are round-off.
ROUND_OFF = 1e-12
# Larger values are cut down to this, so that their squares stay finite.
HUGE = 1e140
TINY = np.finfo(float).tiny


@dataclass(frozen=True)
class Fault:
    """Snapshots that look like failures in one way.

    Attributes:
        rows: Their positions in the set.
        description: What is wrong with them, such as "the outputs are blank".
        in_outputs: Whether their inputs are sound, so that those inputs are where the solver fails.
    """

    rows: Indices
    description: str
    in_outputs: bool


def find_faults(snapshots: Snapshots, check_inputs: bool) -> list[Fault]:
    """The snapshots of any split that look like failed solves.

    Args:
        snapshots: The set.
        check_inputs: Whether the inputs may be damaged too. Those that a law drew cannot be.

    Returns:
        The faults, with each snapshot in at most one.
    """
    if len(snapshots.outputs.rows) < MIN_ROWS:
        return []
    inputs, outputs = _Survey(snapshots.inputs), _Survey(snapshots.outputs)
    faults, named = [], np.zeros(len(snapshots.outputs.rows), bool)
    for survey, other in [(outputs, inputs), (inputs, outputs)][: 1 + check_inputs]:
        role = "outputs" if survey is outputs else "inputs"
        for part in survey.parts:
            unexplained = _unexplained_outputs if survey is outputs else _unexplained_inputs
            found = {
                "are blank": unexplained(part, part.uniform, other),
                "have blown up": _blown_up(part, other),
                "are noise": unexplained(part, part.noise, other),
            }
            for what, mask in found.items():
                if (mask & ~named).any():
                    subject = f"the {role}" if part.name is None else f"the values of {part.name!r} in the {role}"
                    faults.append(Fault(np.flatnonzero(mask & ~named), f"{subject} {what}", survey is outputs))
                    named |= mask
    return faults


class _Part:
    """Figures of every snapshot on one field, or on all dofs if `name` is None.

    Attributes:
        low: The least value of each snapshot.
        high: The greatest.
        deviation: The root mean square distance from the median snapshot.
        roughness: The mean square difference between dofs that usually agree, over twice the variance of all dofs.
        spiky: Whether a few of those differences make up most of it.
    """

    def __init__(self, name: str | None, dofs: Indices | slice, count: int, sample: Array) -> None:
        self.name, self._dofs, sample = name, dofs, sample[:, dofs]
        self.size = sample.shape[1]
        self.low, self.high, self.deviation, self.roughness = np.zeros((4, count))
        self.spiky = np.zeros(count, bool)
        self._median = np.median(sample, axis=0)
        # Pairs are partly fitted to the noise of the rows that choose them, so two halves each choose their own.
        self._pairings = [_alike_pairs(sample[half::2]) for half in (0, 1)] if self.size >= FIELD_DOFS else []

    def measure(self, indices: Indices, block: Array) -> None:
        """Take the figures of the snapshots at some indices."""
        values = block[:, self._dofs]
        self.low[indices], self.high[indices] = values.min(axis=1), values.max(axis=1)
        if max(self.high[indices].max(), -self.low[indices].min()) > HUGE:
            values = values.clip(-HUGE, HUGE)
        shifted = values - self._median
        self.deviation[indices] = np.sqrt(np.einsum("ij,ij->i", shifted, shifted) / self.size)
        for pairs in self._pairings:
            probes, partners = (values[:, dofs] for dofs in pairs)
            squares = (probes - partners) ** 2
            mean = squares.mean(axis=1)
            roughness = mean / (probes.var(axis=1) + partners.var(axis=1)).clip(TINY)
            spiky = np.median(squares, axis=1) < SPIKY * mean
            rougher = roughness > self.roughness[indices]
            self.roughness[indices[rougher]], self.spiky[indices[rougher]] = roughness[rougher], spiky[rougher]

    @cached_property
    def noise(self) -> Mask:
        """The snapshots that are white noise in good part, if no others come near that."""
        floor = NOISY / NOISE_GAP**2
        # A part that is uniform by nature varies by round-off alone, which is rough.
        flat = self.high - self.low <= ROUND_OFF * np.median(self.magnitude)
        smooth = flat if flat.mean() >= 1 - MAX_SHARE else self.uniform
        roughness = np.where(smooth, 0.0, self.roughness).clip(floor, 1)
        apart = _beyond_gap(np.log(roughness), NOISE_GAP, NOISE_GAP)
        # Narrow pulses are rough too, but cannot be mistaken for pure noise.
        apart_from_smooth = _beyond_gap(np.log(np.where(self.spiky, floor, roughness)), NOISE_GAP, NOISE_GAP)
        unusual = ~self.spiky & (roughness > NOISE_GAP * np.median(roughness))
        return unusual & (((roughness > NOISY) & apart) | ((roughness > PURE_NOISE) & apart_from_smooth))

    @cached_property
    def uniform(self) -> Mask:
        """The snapshots with one value everywhere, unless that is this part's nature, as for a time channel."""
        uniform = self.high - self.low <= ROUND_OFF * np.abs(self.high)
        if uniform.mean() >= 1 - MAX_SHARE:
            return np.zeros_like(uniform)
        if self.size >= FIELD_DOFS:
            return uniform
        # A few numbers agree by chance or by symmetry, but a fill value is zero or unlike any true value.
        return uniform & ((self.high == 0) | self.is_outside(~uniform))

    def is_outside(self, others: Mask) -> Mask:
        """The snapshots whose values all lie beyond those of some others."""
        return (self.high < self.low[others].min()) | (self.low > self.high[others].max())

    @cached_property
    def moving(self) -> Mask:
        """The snapshots that differ from the median one by more than round-off."""
        return self.deviation > ROUND_OFF * np.median(self.magnitude)

    @cached_property
    def excess(self) -> Array:
        """How many times the usual deviation each snapshot has, and at least 1."""
        usual = np.median(self.deviation[self.moving]) if self.moving.any() else np.inf
        return (self.deviation / usual).clip(1)

    @cached_property
    def magnitude(self) -> Array:
        """The greatest absolute value of each snapshot."""
        return np.maximum(np.abs(self.high), np.abs(self.low))


def _alike_pairs(sample: Array) -> tuple[Indices, Indices]:
    """Some dofs, and for each the other that follows it most closely: a neighbour, in whatever order nodes come."""
    candidates = np.random.default_rng(0).permutation(sample.shape[1])[:PARTNERS]
    # Each snapshot counts alike, however large it is.
    values = sample[:, candidates] - sample[:, candidates].mean(axis=1, keepdims=True)
    values /= np.abs(values).max(axis=1, keepdims=True).clip(TINY)
    distances = (values**2).sum(axis=0) - 2 * values[:, :PROBES].T @ values
    np.fill_diagonal(distances, np.inf)
    return candidates[:PROBES], candidates[distances.argmin(axis=1)]


def _variables(space: Space) -> dict[str, Indices]:
    """The dofs of each field. Channels of one size make a single field, but may fail one by one."""
    if len(space.fields) > 1:
        return {name: field.dofs.ravel() for name, field in space.fields.items()}
    dofs = np.arange(space.size).reshape(solid(space.shape))
    for channels in (dofs, dofs.T) if dofs.ndim > 1 else ():
        if len(channels) <= FEW_CHANNELS and len(channels) < max(dofs.shape) / 2:
            return {f"channel {i}": channel.ravel() for i, channel in enumerate(channels)}
    return {}


class _Survey:
    """The inputs or the outputs of a set. What takes a pass over them is computed on first use."""

    def __init__(self, side: Side) -> None:
        self.side = side

    @cached_property
    def parts(self) -> list[_Part]:
        """All dofs together, and then each variable if there are several."""
        rows, space = self.side.rows, self.side.space
        sample = self.side.take(some_of(np.arange(len(rows)), space.size))
        variables: list[tuple[str | None, Indices | slice]] = [(None, slice(None)), *_variables(space).items()]
        if space.masked is not None:
            # A masked point agrees with its stand-in even in noise, which would then pass for smooth.
            variables = [(name, np.setdiff1d(np.arange(space.size)[dofs], space.masked)) for name, dofs in variables]
        parts = [_Part(name, dofs, len(rows), sample) for name, dofs in variables]
        for indices, block in blocks(rows, space.size):
            for part in parts:
                part.measure(indices, block)
        return parts

    @cached_property
    def summaries(self) -> Array:
        return summaries(self.side.rows, self.side.space)

    @cached_property
    def _positions(self) -> Array:
        """Principal coordinates of the summaries' ranks, which no unit or outlier distorts."""
        ranks = np.column_stack([_ranks(column) for column in self.summaries.T])
        ranks -= ranks.mean(axis=0)
        return ranks @ np.linalg.eigh(ranks.T @ ranks)[1][:, -DIRECTIONS:]

    def nearest(self, rows: Mask | Indices, among: Mask, count: int) -> Indices:
        """For each of `rows`, the `count` nearest of the rows `among`, nearest first."""
        candidates = np.flatnonzero(among)
        ranks = np.arange(1, min(count, len(candidates)) + 1)
        return candidates[KDTree(self._positions[candidates]).query(self._positions[rows], ranks, eps=0.5)[1]]


def _ranks(values: Array) -> Array:
    """The share of the values below each, with ties counted half."""
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")) / (2 * len(values))


def _unexplained_outputs(part: _Part, blank: Mask, inputs: _Survey) -> Mask:
    """Of outputs that are uniform or noise, those that neither a special input nor the outputs nearby account for."""
    if not blank.any():
        return blank
    # A solver may return round-off in place of a true zero, but nothing larger.
    faint = part.uniform | (part.high - part.low <= np.median(part.high - part.low) / GLOBAL_GAP)
    suspect = blank & faint & ~_at_rest(blank & faint, inputs.summaries)
    return (blank & ~faint) | (suspect & (not _approached(part, suspect, inputs)))


def _at_rest(blank: Mask, inputs: Array) -> Mask:
    """Blank rows whose whole input is zero, or where one input always gives blank rows at this value.

    That value must be zero, as a load may be, or the input's start, as for a time.
    """
    resting = blank & ~inputs.any(axis=1)
    for column in inputs.T:
        zero, start = np.abs(column) <= ROUND_OFF * np.median(np.abs(column)), column == column.min()
        # A start is shared by many cases. One failed case also has equal values, but in all of its parameters.
        is_start = start.sum() > 1 and (np.ptp(inputs[start], axis=0) == 0).sum() < max(2, inputs.shape[1] - 1)
        for rows in (zero, start) if is_start else (zero,):
            resting |= rows & blank[rows].all()
    return resting


def _approached(part: _Part, blank: Mask, other: _Survey) -> bool:
    """Whether the snapshots next to blank ones are nearly blank themselves, as above a threshold of the load."""
    if not blank.any():
        return True
    filled, rows = ~(part.uniform | part.noise), some_of(np.flatnonzero(blank), len(blank))
    # The more are blank, the less a chance can explain that their neighbours are nearly so.
    many = blank.mean() > MAX_SHARE / 2
    approached = []
    for value, neighbours in zip(part.high[rows], other.nearest(rows, filled, 2), strict=True):
        distance = np.maximum(np.abs(part.high - value), np.abs(part.low - value))
        quartile, median = np.quantile(distance[filled], [0.25, 0.5])
        approached.append(distance[neighbours].min() <= (0.75 * median if many else min(quartile, median / 2)))
    return bool(np.mean(approached) > 0.5)


def _unexplained_inputs(part: _Part, blank: Mask, outputs: _Survey) -> Mask:
    """Of inputs that are uniform or noise, those that cannot be a nominal case or a zero load."""
    if not (blank & part.uniform).any():
        return blank
    filled, solutions = ~blank, outputs.parts[0]
    blank = blank & ~solutions.uniform
    outside = blank & part.is_outside(filled)
    if part.name is not None:
        # One field of several may well be switched off in many cases.
        outside &= blank.mean() <= MAX_SHARE
        return outside & (not _approached(part, outside, outputs))
    # One input has one solution, and a zero amid the other inputs has a solution amid the others.
    contradictory = np.zeros_like(blank)
    for value in np.unique(part.high[blank]):
        same = blank & (part.high == value)
        contradictory |= same & (np.ptp(solutions.deviation[same]) > np.median(solutions.deviation) / LOCAL_GAP)
    if part.size < FIELD_DOFS:
        # A few parameters are all equal at the corners of any design.
        return contradictory
    off_centre = blank & (part.high == 0) & (_ranks(solutions.deviation) > MAX_SHARE)
    suspect = outside | off_centre
    return contradictory | (suspect & (not _approached(part, suspect, outputs)))


def _blown_up(part: _Part, other: _Survey) -> Mask:
    """Snapshots far larger than all others, or than those nearest to them, unless their other side is so too."""
    moving, found = part.moving, np.zeros(len(part.deviation), bool)
    if moving.sum() < MIN_ROWS or part.excess.max() < LOCAL_GAP:
        return found
    sizes = np.log(part.excess)
    # The third largest nearby, since one is the snapshot itself and another may have failed too.
    expected = np.sort(sizes[other.nearest(moving, moving, NEIGHBOURS + 1)], axis=1)[:, -3]
    found[moving] = _beyond_gap(sizes[moving], GLOBAL_GAP) | _beyond_gap(sizes[moving] - expected, LOCAL_GAP)
    # A state of rest may lie far from all others too, but it is not large.
    found &= part.magnitude > 2 * np.median(part.magnitude)
    if found.any():
        found &= part.excess > LOCAL_GAP * np.max([cause.excess for cause in other.parts], axis=0)
    return found


def _beyond_gap(logs: Array, factor: float, ratio: float = GAP_RATIO) -> Mask:
    """The largest values, if a gap of `factor` that the tail below it does not explain sets them apart.

    If logarithms have an exponential tail, k times the gap below the k-th largest has the same law for every k
    (Rényi's representation), so the next gaps give its scale.
    """
    ordered = np.sort(logs)[::-1]
    gaps = -np.diff(ordered)
    for last in np.flatnonzero(gaps[: int(MAX_SHARE * len(logs))] > np.log(factor))[::-1]:
        below = gaps[last + 1 : last + 1 + TAIL_GAPS]
        if (last + 1) * gaps[last] > ratio * np.mean(np.arange(2, len(below) + 2) * below):
            return logs >= ordered[last]
    return np.zeros(len(logs), bool)
