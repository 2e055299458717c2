"""Where the size of the values in a sample changes as it does between variables, and never within a smooth field.

A boundary layer or a tail changes size too, but gradually, and its neighbouring values move together.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from scipy.ndimage import maximum_filter1d
from scipy.stats import rankdata

from lightning_dlrom.spaces import Array, Indices

# Neighbours are unlike if their sizes differ by the first factor and they move together, or else by the second.
# Below these, one scale serves both well enough.
UNLIKE, UNLIKE_IF_UNRELATED = 10.0, 4.0
# Neighbours move together from this correlation on. It is that of a wave with eight points a period.
RELATED = 0.7
# And a field is smooth from this one on, which is that of twenty points a period.
SMOOTH = 0.95
# A step is abrupt if it is this many times those beside it, in logarithms.
ABRUPT = 3.0
# This many steep steps the same way are a slope, and not variables in rising or falling units.
SLOPE_STEPS = 3
# Variables differ in every sample, but a shock or a zero passes any one place in few. This share settles it.
MOST_SAMPLES = 0.6
# Along an axis with up to this many entries, one abrupt step shows variables. Along a longer one it may be a thin
# layer, unless neighbours are unrelated or the second share of all steps are abrupt.
FEW_CHANNELS, JAGGED = 10, 0.3
# So do sizes that span this factor within so few entries, however evenly. Growth as t³ stays below it.
LADDER = 1e3
# The most variables that are looked for in a flat sample.
MAX_CHANNELS = 16
# Round-off, as in sin(πx) at x = 1, lies below this share of the values beside it.
NEGLIGIBLE = 1e-13
# The most scalars that are looked for at either end of a field.
MAX_SCALARS = 8
# The share of each dof's values that is clipped at either end, so that failed solves do not count.
TRIMMED = 0.05
TINY = np.finfo(float).tiny


@dataclass(frozen=True)
class Sizes:
    """How large each dof is, and how it moves, in some samples.

    Attributes:
        magnitudes: |u − median| and |u|, each by sample and dof.
        spread: The mean of the first; 0 for a dof that is constant up to round-off.
        level: The mean of the second.
        ranks: The centred ranks of each dof's values among the samples, scaled to unit length.
    """

    magnitudes: Array
    spread: Array
    level: Array
    ranks: Array

    @classmethod
    def of(cls, rows: Array) -> Self:
        """Measure flat samples."""
        ranks = rankdata(rows, axis=0) - (len(rows) + 1) / 2
        ordered, trimmed = np.sort(rows, axis=0), int(TRIMMED * len(rows))
        rows = rows.clip(ordered[trimmed], ordered[-1 - trimmed])
        magnitudes = np.abs([rows - ordered[len(rows) // 2], rows])
        spread, level = magnitudes.mean(axis=1)
        spread[spread <= NEGLIGIBLE * level] = 0
        return cls(magnitudes, spread, level, ranks / np.linalg.norm(ranks, axis=0).clip(TINY))

    def correlation(self, first: Indices, second: Indices) -> float:
        """The typical strength of the rank correlation between paired dofs, among those that vary."""
        live = (self.spread[first] > 0) & (self.spread[second] > 0)
        products = np.einsum("ij,ij->j", self.ranks[:, first[live]], self.ranks[:, second[live]])
        return float(np.median(np.abs(products))) if live.any() else 0.0

    def logs(self, slices: Indices) -> Array:
        """The logarithms of the spread and of the level of each row of dofs, as two rows."""
        return np.log([sizes[slices].mean(axis=1).clip(TINY) for sizes in (self.spread, self.level)])

    def abrupt(self, slices: Indices, factor: float) -> Array:
        """Which steps from one row of dofs to the next are abrupt, on average and in most single samples."""
        each = np.log(self.magnitudes[:, :, slices].mean(axis=-1).clip(TINY))
        usually = _abrupt(each, factor**0.5).mean(axis=1) >= MOST_SAMPLES
        return (_abrupt(self.logs(slices), factor) & usually).any(axis=0)


def _abrupt(logs: Array, factor: float) -> Array:
    """Which steps along the last axis exceed a factor, and do not continue the steps beside them."""
    steps = np.diff(logs, axis=-1)
    padded = np.pad(steps, [(0, 0)] * (steps.ndim - 1) + [(1, 1)])
    continued = np.maximum(padded[..., :-2] * np.sign(steps), padded[..., 2:] * np.sign(steps))
    return (np.abs(steps) > np.log(factor)) & (np.abs(steps) > ABRUPT * continued)


def are_variables(sizes: Sizes, slices: Indices, short: bool, factor: float | None = None) -> bool:
    """Whether the slices along an axis are variables of different size, rather than points in space or time.

    Args:
        sizes: The sizes of all dofs.
        slices: The dofs of each slice, as rows.
        short: Whether the axis is shorter than those of space usually are beside it.
        factor: By how much sizes must differ, in place of the usual factors.
    """
    few = short and len(slices) <= FEW_CHANNELS
    # Dirichlet values and initial states are constant, and say nothing of size.
    slices = slices[sizes.spread[slices].any(axis=1)]
    if len(slices) < 2:
        return False
    related = np.median([sizes.correlation(*pair) for pair in pairwise(slices)]) > RELATED
    if related or not few:
        levels = sizes.level[slices].mean(axis=1)
        slices = slices[levels > NEGLIGIBLE * maximum_filter1d(levels, 3)] if len(slices) > 3 else slices
    if len(slices) < 2:
        return False
    factor = factor or (UNLIKE if related else UNLIKE_IF_UNRELATED)
    if few and not related:
        return bool(np.abs(np.diff(sizes.logs(slices))).max() > np.log(factor))
    if few and _is_ladder(sizes.logs(slices)[1]):
        return True
    abrupt = sizes.abrupt(slices, factor)
    return bool(abrupt.any() if few or (short and not related) else abrupt.mean() > JAGGED)


def _is_ladder(logs: Array) -> bool:
    """Whether a few sizes span more than a resolved field or a decay in time would: each is then in another unit."""
    steps = np.diff(logs)
    decays = (steps < 0).all() and np.median(-steps) < 0.9 * np.log(UNLIKE)
    return bool(np.ptp(logs) > np.log(LADDER) and not decays)


def interleaved(sizes: Sizes) -> int | None:
    """The number of variables that take turns along a flat sample, if they do."""
    size = len(sizes.spread)
    live = sizes.spread > 0
    logs = np.log(np.where(live, [sizes.spread, sizes.level], 1.0))

    def change_over(lag: int) -> float:
        both = live[lag:] & live[:-lag]
        changes = np.abs(logs[:, lag:] - logs[:, :-lag]).max(axis=0)[both]
        return float(changes.clip(max=np.log(UNLIKE)).mean()) if both.any() else np.inf

    # A period is shorter than the number of repeats, since the rows of a flattened square grid take turns too.
    counts = [count for count in range(2, MAX_CHANNELS + 1) if size % count == 0 and count**2 < size]
    changes = {count: change_over(count) for count in counts}
    # Multiples of the true period change about as little, but its divisors mix variables, and so change far more.
    limit = min(2 * min(changes.values(), default=0.0) + 0.05, 0.75 * change_over(1))
    for count in [count for count in counts if changes[count] <= limit]:
        if are_variables(sizes, np.arange(size).reshape(-1, count).T, short=True):
            return count
    return None


def scalars_at_ends(sizes: Sizes, any_size: bool) -> tuple[int, int]:
    """How many scalars, such as a time or a drag, stand before and after the field in a flat sample.

    Args:
        sizes: The sizes of all dofs.
        any_size: Whether to count scalars as large as the field too, if only they are unrelated to a smooth field.
    """
    live = _live(sizes, np.arange(len(sizes.spread)))
    if len(live) < 2 * MAX_SCALARS:
        return 0, 0

    def count_from(dofs: Indices) -> int:
        for count in range(MAX_SCALARS, 0, -1):
            last, field = dofs[count - 1 : count], dofs[count:]
            if sizes.correlation(last, field[:1]) > RELATED or _is_continuous(sizes, dofs, count, 1):
                continue
            if count > 2 and sizes.correlation(dofs[: count - 1], dofs[1:count]) > SMOOTH:
                continue
            start = field[:MAX_SCALARS]
            smooth = min(sizes.correlation(start[:1], start[1:2]), sizes.correlation(start[:-1], start[1:])) > SMOOTH
            scalars, values = sizes.logs(dofs[:count, None]), sizes.logs(field[:, None])
            above = (scalars[:, -1] - values.max(axis=1)).max()
            below = (values.min(axis=1, keepdims=True) - scalars).max()
            if above > 2 * np.log(UNLIKE) or (smooth and (any_size or max(above, below) > np.log(UNLIKE))):
                return count
        return 0

    before, after = count_from(live), count_from(live[::-1])
    return int(live[before - 1] + 1 if before else 0), int(len(sizes.spread) - live[-after] if after else 0)


def _live(sizes: Sizes, dofs: Indices) -> Indices:
    """The dofs that vary, without round-off zeros, unless those are so many as to be a variable themselves."""
    dofs = dofs[sizes.spread[dofs] > 0]
    solid = sizes.level[dofs] > NEGLIGIBLE * sizes.level[dofs].max(initial=0.0)
    return dofs[solid] if 3 * solid.sum() > 2 * len(dofs) else dofs


def stacked(sizes: Sizes, dofs: Indices) -> list[int]:
    """Where variables that lie end to end along consecutive dofs begin, apart from the first.

    The size of a stretch is that of its largest dof, so zeros on a boundary and the order of a mesh's nodes do not
    matter. A variable begins where the size of the stretch before a dof and after it differ abruptly.
    """
    live = _live(sizes, dofs)
    # No variable is as short as a row of a flattened square grid, which may well be unlike the next row.
    shortest = 1.5 * len(dofs) ** 0.5
    row_lengths = [length for length in range(2, len(dofs) // 6 + 1) if len(dofs) % length == 0]
    logs = np.log([sizes.spread[live], sizes.level[live]])
    cuts: list[int] = []
    for width in sorted({max(3, len(live) // parts) for parts in (6, 12, 24, 48)}, reverse=True):
        for profile in logs:
            for place, falling in _jumps(profile, width):
                cut = _placed(sizes, dofs, int(live[place - 1]) + 1, int(live[place]), falling)
                alone = all(abs(cut - other) >= shortest for other in (dofs[0], *cuts, dofs[-1] + 1))
                if not alone or _is_continuous(sizes, live, place, 1):
                    continue
                lengths = [length for length in row_lengths if length < shortest or (cut - dofs[0]) % length == 0]
                if not any(_is_continuous(sizes, dofs, cut - dofs[0], length) for length in lengths):
                    cuts.append(cut)
    return sorted(cuts)


def _jumps(profile: Array, width: int) -> list[tuple[int, bool]]:
    """The places where the largest of `width` values jumps and then stays, and whether it falls there."""
    found = []
    for falling, values in ((True, profile), (False, profile[::-1])):
        if len(values) < 4 * width:
            continue
        # The largest from each place on, and then of the two stretches on either side of each place.
        ahead = maximum_filter1d(values, width, origin=-(width // 2), mode="nearest")
        places = np.arange(width, len(values) - width + 1)
        far_before, before, after, far_after = (ahead[(places + k * width).clip(0, places[-1])] for k in (-2, -1, 0, 1))
        fall = before - after
        abrupt = fall > ABRUPT * np.maximum(far_before - before, after - far_after)
        # Of the places that see one jump, that at which the last large value has just passed.
        edge = values[places - 1] > after + np.log(2)
        candidates = np.flatnonzero((fall > np.log(UNLIKE)) & abrupt & edge)
        for place in places[candidates[np.argsort(-fall[candidates])]]:
            found.append((int(place if falling else len(values) - place), falling))
    return found


def _is_continuous(sizes: Sizes, dofs: Indices, place: int, length: int) -> bool:
    """Whether one field goes on across a place, if it is a flattened grid with rows of a length.

    It does if no abrupt step lies between the rows on either side, and they move together, mostly agree, are
    of one size, or lie on one steep slope.
    """
    before, after = min(SLOPE_STEPS, place // length), min(SLOPE_STEPS, (len(dofs) - place) // length)
    rows = dofs[place - before * length : place + after * length].reshape(-1, length)
    pair = rows[before - 1 : before + 1]
    if not before or not after or not sizes.spread[pair].any(axis=1).all():
        return False
    # A row of Dirichlet values is no part of a slope.
    solid = sizes.spread[rows].max(axis=1) > 0
    rows, step = rows[solid], int(solid[:before].sum()) - 1
    if sizes.abrupt(rows, UNLIKE_IF_UNRELATED)[step]:
        return False
    first, second = sizes.magnitudes[1][:, pair].mean(axis=-1).T
    agree = np.isclose(first, second, rtol=1 - SMOOTH, atol=0).mean() >= MOST_SAMPLES
    steps = np.diff(sizes.logs(rows)[1])
    steep = steps * np.sign(steps[step]) > np.log(2)
    on_slope = any(
        steep[max(0, start) : start + SLOPE_STEPS].sum() == SLOPE_STEPS for start in range(step - 2, step + 1)
    )
    level = length**2 > len(dofs) / 4 and np.abs(np.diff(sizes.logs(pair))).max() < np.log(UNLIKE_IF_UNRELATED)
    return bool(agree or level or (on_slope and place % length == 0) or sizes.correlation(*pair) > RELATED)


def _placed(sizes: Sizes, dofs: Indices, first: int, last: int, falling: bool) -> int:
    """The cut between two variables, if the dofs from `first` to just before `last` are constant.

    Large constants go with the large variable. Zeros may go with either, so equal lengths are preferred.
    """
    small = sizes.level[last:][:MAX_SCALARS].max() if falling else sizes.level[:first][-MAX_SCALARS:].max()
    large = first + np.flatnonzero(sizes.level[first:last] > UNLIKE * small)
    if len(large):
        first, last = (int(large[-1]) + 1, last) if falling else (first, int(large[0]))
    # Round-off zeros beside the cut are as free as exact ones.
    while first > dofs[0] and sizes.level[first - 1] < NEGLIGIBLE * small:
        first -= 1
    while last < dofs[-1] and sizes.level[last] < NEGLIGIBLE * small:
        last += 1
    for parts in range(2, MAX_CHANNELS + 1):
        even = dofs[:: len(dofs) // parts] if len(dofs) % parts == 0 else dofs[:0]
        if len(between := even[(even >= first) & (even <= last)]):
            return int(between[0])
    return (first + last) // 2
