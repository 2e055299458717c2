"""Fits the checks that flag an input. They pass every training and validation input, unless solves failed around it."""

import math

import numpy as np
from scipy.linalg import block_diag
from torch import nn

from lightning_dlrom.assessment.coordinates import NEGLIGIBLE, Coordinates
from lightning_dlrom.assessment.errors import on_arrays
from lightning_dlrom.assessment.failures import failure_checks
from lightning_dlrom.assessment.holes import hole_checks
from lightning_dlrom.assessment.ranges import RARITY, ends, gaps, upper_limit
from lightning_dlrom.nn.guard import Affine, AnyOf, Extremes, Guard
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.spaces import Array, Indices

# A share of a range that interpolation or rounding may add, and that changes no solution much.
SLACK = 0.01
# Parameters are tied along a direction that has less than this share of the variance that chance would leave it.
THIN = 0.25
# A gap in a field's coefficient counts from this many of its standard deviations on. Many snapshots leave narrower
# ones by chance.
MODE_GAP = 0.1
# A field's extremes get wide margins. Their bounds, which are what matters, need none.
EXTREMES_RARITY = 50
# A field is bounded if its extreme has a tail shorter than this share of its range. A normal field's is 0.02 to 0.2.
SHORT_TAIL = 0.015
# A plateau is new if it measures this many times any in training. That flags under 0.1% of usual inputs.
PLATEAU = 4
# Draws of ξ, and their scale, that reach the ends of a bounded law. Each end is reached by about half of them.
FAR_DRAWS, FAR = 32, 1000.0

Conditions = tuple[Array, Array, Array, Array]
"""(A, b, S, l), for the conditions (xA + b)² S ≤ l on coordinates x."""


def fit_guard(snapshots: Snapshots, coordinates: Coordinates) -> nn.Module:
    """A map from flat inputs to whether each is flagged. It holds only the checks that these inputs call for."""
    limits = [_interval_check(snapshots, coordinates), _field_check(coordinates)]
    checks = [*filter(None, limits), *hole_checks(coordinates), *failure_checks(snapshots, coordinates)]
    located = nn.Sequential(coordinates.layer, AnyOf(checks))
    return AnyOf([located, *_bounded_field_checks(snapshots, coordinates)])


def _interval_check(snapshots: Snapshots, coordinates: Coordinates) -> Guard | None:
    """Each parameter is within its range, no leading coordinate is in a gap, and tied parameters keep their tie."""
    count, cases, axes = len(coordinates.parameters), coordinates.cases, np.eye(coordinates.seen.shape[1])
    # The false alarms of all parameters add up, so each gets a share.
    rarity = RARITY + count
    conditions = _ties(coordinates)
    for index, (lowest, highest) in enumerate(zip(*_support(snapshots, coordinates), strict=True)):
        low, high = ends(coordinates.seen[:, index], cases, rarity)
        low, high = max(low, lowest), min(high, highest)
        tolerance = NEGLIGIBLE * (1 + SLACK * (high - low)) + min(coordinates.rounding[index], SLACK)
        conditions.append(_interval(axes[index], low - tolerance, high + tolerance, inside=True))
    for index in range(coordinates.n_leading):
        for start, stop in gaps(coordinates.seen[:, index], cases, rarity):
            if stop - start > (NEGLIGIBLE if index < count else MODE_GAP):
                conditions.append(_interval(axes[index], start, stop, inside=False))
    return _guard(conditions) if conditions else None


def _guard(conditions: list[Conditions]) -> Guard:
    matrices, shifts, sums, limits = zip(*conditions, strict=True)
    return Guard(Affine(np.hstack(matrices), np.hstack(shifts)), block_diag(*sums), np.hstack(limits))


def _interval(axis: Array, low: float, high: float, inside: bool) -> Conditions:
    """z² ≤ 1 or −z² ≤ −1, for the z that runs from −1 to 1 over an interval of one coordinate."""
    middle, half, sign = (low + high) / 2, (high - low) / 2, 1.0 if inside else -1.0
    return axis[:, None] / half, np.array([-middle / half]), np.array([[sign]]), np.array([sign])


def _support(snapshots: Snapshots, coordinates: Coordinates) -> tuple[Array, Array]:
    """The ends of each parameter's law in its coordinate; infinite where there are none, or the law is not known."""
    count = len(coordinates.parameters)
    sampler = snapshots.sampler() if snapshots.sampler and count else None
    if sampler is None:
        return np.full(count, -np.inf), np.full(count, np.inf)
    far = on_arrays(sampler)(FAR * np.random.default_rng(0).standard_normal((FAR_DRAWS, sampler.dimension)))
    # All else takes a usual value, so that a field's overflow cannot spoil the parameters' coordinates.
    rows = snapshots.inputs.take(snapshots.inputs.splits["train"][:1]).repeat(FAR_DRAWS, axis=0)
    largest = np.sqrt(np.finfo(np.float32).max)
    rows[:, coordinates.parameters] = far[:, coordinates.parameters].clip(-largest, largest)
    values = np.sort(on_arrays(coordinates.layer)(rows)[:, :count], axis=0)
    seen = coordinates.seen[:, :count]
    # An end is a value on which far draws pile up, and which no snapshot passes.
    has_low = (values[1] - values[0] <= NEGLIGIBLE) & (values[0] <= seen.min(axis=0) + NEGLIGIBLE)
    has_high = (values[-1] - values[-2] <= NEGLIGIBLE) & (values[-1] >= seen.max(axis=0) - NEGLIGIBLE)
    return np.where(has_low, values[0], -np.inf), np.where(has_high, values[-1], np.inf)


def _ties(coordinates: Coordinates) -> list[Conditions]:
    """A limit on the whitened distance along the directions in which correlated parameters hardly vary."""
    # Half the cases choose the directions, so that the others show how far new cases lie along them.
    chosen = np.unique(coordinates.cases)[::2]
    values = coordinates.seen[np.isin(coordinates.cases, chosen), : len(coordinates.parameters)]
    varying = np.flatnonzero(values.std(axis=0) > NEGLIGIBLE)
    if not 2 <= len(varying) < len(chosen) / 2:
        return []
    variances, directions = np.linalg.eigh(np.corrcoef(values[:, varying].T))
    by_chance = (1 - math.sqrt(len(varying) / len(chosen))) ** 2  # The lower edge of the Marchenko-Pastur law.
    thin = variances < THIN * by_chance
    if not thin.any():
        return []
    matrix = np.zeros((coordinates.seen.shape[1], thin.sum()))
    matrix[varying] = directions[:, thin] / values[:, varying].std(axis=0)[:, None]
    matrix /= np.sqrt(variances[thin].clip(0)) + NEGLIGIBLE + min(coordinates.rounding.max(), SLACK)
    shift = -values.mean(axis=0) @ matrix[: values.shape[1]]
    limit = upper_limit(np.linalg.norm(coordinates.seen @ matrix + shift, axis=1), coordinates.cases)
    return [(matrix, shift, np.ones((thin.sum(), 1)), np.array([max(limit, 1.0) ** 2]))]


def _field_check(coordinates: Coordinates) -> Guard | None:
    """Limits on each POD coefficient of the fields, on the norm of them all, and on the energy outside the modes."""
    width, modes, count = coordinates.seen.shape[1], coordinates.modes, len(coordinates.variances)
    if width == len(coordinates.parameters):
        return None
    sums = np.zeros((width, count + 2))
    sums[modes, :count], sums[modes, count], sums[modes.stop :, count + 1] = np.eye(count), 1, 1
    sizes = np.sqrt(coordinates.seen**2 @ sums)
    # One limit for all coefficients, so that their chances of a false alarm do not add up.
    sizes[:, :count] = sizes[:, :count].max(axis=1, keepdims=True, initial=0.0)
    # The largest of n normal values varies by about 1 / (2 log n) of itself; this is three times that.
    margin = 1 + 1.5 / math.log(coordinates.n_cases + 1)
    # A clipped or saturating field has heavier tails than that.
    limits = [max(margin * values.max(), upper_limit(values, coordinates.cases)) for values in sizes.T]
    return Guard(nn.Identity(), sums, np.square(limits) + NEGLIGIBLE**2)


def _bounded_field_checks(snapshots: Snapshots, coordinates: Coordinates) -> list[nn.Module]:
    """For each clipped, saturating or two-phase field, a check of its extremes and of the height of its plateaus."""
    inputs = snapshots.inputs
    fields = [field.dofs.ravel() for field in inputs.space.fields.values()]
    fields = [dofs for dofs in fields if dofs[0] not in coordinates.parameters]
    if not fields:
        return []
    blocks = []
    for block in (block for split in ("train", "val") for block in inputs.blocks(split)):
        parts = [block if len(dofs) == inputs.space.size else block[:, dofs] for dofs in fields]
        blocks.append([[part.min(axis=1), part.max(axis=1)] for part in parts])

    checks: list[nn.Module] = []
    for dofs, extremes in zip(fields, np.concatenate(blocks, axis=2), strict=True):
        offset, unit = float(extremes.min()), float(np.ptp(extremes))
        if unit <= NEGLIGIBLE * SLACK * abs(offset):  # Constant, as far as float32 can tell.
            continue
        heights, cases = (extremes - offset) / unit, coordinates.cases
        # A bound shows as a tail with hardly any length.
        tails = [upper_limit(values, cases) - values.max() for values in (-heights[0], heights[1])]
        if min(tails) < SHORT_TAIL:
            layer = Extremes(dofs, inputs.space.size, offset, unit)
            seen = [on_arrays(layer)(block) for split in ("train", "val") for block in inputs.blocks(split)]
            bounded = np.flatnonzero(np.less(tails, SHORT_TAIL))
            checks.append(nn.Sequential(layer, _extremes_guard(np.concatenate(seen), cases, bounded)))
    return checks


def _extremes_guard(seen: Array, cases: Indices, bounded: Indices) -> Guard:
    """Limits on what `Extremes` gives: the `bounded` ends count as parameters, and no new plateau may appear."""
    axes, conditions = np.eye(seen.shape[1]), []
    for end in bounded:
        low, high = ends(seen[:, end], cases, EXTREMES_RARITY)
        conditions.append(_interval(axes[end], low - SLACK, high + SLACK, inside=True))
        found = gaps(seen[:, end], cases, EXTREMES_RARITY)
        conditions += [_interval(axes[end], a, b, inside=False) for a, b in found if b - a > SLACK]
    # One value alone gives z (1 − z), which is at most 1/4.
    limit = PLATEAU * max(np.abs(seen[:, 2:]).max(), 1 / 4)
    return _guard([*conditions, *(_interval(axis, -limit, limit, inside=True) for axis in axes[2:])])
