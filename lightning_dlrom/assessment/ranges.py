"""Where new values of one number will fall, judged from a sample: its ends, and the gaps between them."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from lightning_dlrom.spaces import Array, Indices

# A limit is passed this many times more rarely than the largest value seen. For a uniform law that is a margin of
# eight spacings, which takes in the law's true end in 99 of 100 samples.
RARITY = 4
# The fewest and most values that describe a tail. More would loosen the limit of a bounded law.
TAIL = (5, 12)
# A tail is light if it reaches at most this many times as far as a normal one would. 19 of 20 normal samples are.
LIGHT = 1.3
# A gap is 1.25 times as wide as the 8 spacings on either side together. By chance, one in 2.25¹⁶ ≈ 400,000 is.
GAP_NEIGHBOURS, GAP_RATIO = 8, 1.25
# A number takes levels if its values recur in this many cases on average.
REPEATS = 3
# Levels that lie closer than this share of their range, as time steps do, stand for the values between them.
CLOSE_LEVELS = 1 / 8
# The share of a gap, on each side, that still counts as its edge.
EDGE = 0.02


def upper_limit(values: Array, cases: Indices, rarity: float = RARITY) -> float:
    """A limit that a new case passes about `rarity` times more rarely than it passes the largest value seen.

    The k largest cases are taken to follow a power law (Hill's estimator), which errs on the wide side for any
    lighter tail. With S the sum of their logarithmic excesses, the limit lies S (rarity^(1/k) − 1) beyond the largest.

    Args:
        values: The sample.
        cases: The case that each value belongs to. Only the largest value of a case counts.
        rarity: At least 1.

    >>> round(upper_limit(np.linspace(0, 1, 400), np.arange(400)), 2)
    1.02
    """
    peaks = _peaks(values, cases)
    k = min(int(np.clip(math.sqrt(len(peaks)) / 2, *TAIL)), len(peaks) - 1)
    threshold, excess = peaks[k], peaks[:k] - peaks[k]
    if not excess.any():
        return float(peaks[0])
    # A power law needs an origin. The second term serves a number that is nearly always the same.
    base = max(threshold - np.quantile(peaks, 0.25), np.median(excess[excess > 0]))
    logs = np.log1p(excess / base)
    return float(threshold + base * np.expm1(logs[0] + logs.sum() * (rarity ** (1 / k) - 1)))


def ends(values: Array, cases: Indices, rarity: float = RARITY) -> tuple[float, float]:
    """The lower and upper limit of a sample: as in `upper_limit`, but closer on a side whose tail is light."""
    low, high = (min(upper_limit(x, cases, rarity), _normal_limit(_peaks(x, cases), rarity)) for x in (-values, values))
    return -low, high


def _peaks(values: Array, cases: Indices) -> Array:
    """The largest value of each case, in decreasing order."""
    order = np.argsort(-values)
    firsts = np.unique(cases[order], return_index=True)[1]
    return values[order[np.sort(firsts)]]


def _normal_limit(peaks: Array, rarity: float) -> float:
    """The limit for a tail no heavier than a normal one; infinite if the sample's is heavier.

    The largest of n normal values lies about z = Φ⁻¹(n / (n + 1)) deviations above the median. There the tail falls
    as the distance from the median to the power −z², and further out faster.
    """
    z, (median, decile) = ndtri(len(peaks) / (len(peaks) + 1)), np.quantile(peaks, [0.5, 0.9])
    reach = peaks[0] - median
    if not 0 < reach * ndtri(0.9) <= LIGHT * z * (decile - median):
        return math.inf
    return float(median + reach * rarity ** (1 / z**2))


def gaps(values: Array, cases: Indices, rarity: float = RARITY) -> list[tuple[float, float]]:
    """The open intervals inside a sample's range where new cases will not fall.

    >>> gaps(np.tile([0.0, 1.0], 10), np.arange(20))
    [(0.02, 0.98)]
    """
    cuts = _cuts(values, cases)
    cluster = np.searchsorted(cuts, values)
    found = []
    for number in range(len(cuts)):
        below, above = cluster == number, cluster == number + 1
        left, right = values[below].max(), values[above].min()
        start = max(upper_limit(values[below], cases[below], rarity), left + EDGE * (right - left))
        stop = min(-upper_limit(-values[above], cases[above], rarity), right - EDGE * (right - left))
        if start < stop:
            found.append((float(start), float(stop)))
    return found


def _cuts(values: Array, cases: Indices) -> Array:
    """The last value before each empty stretch that is too wide to be chance."""
    # Sorted, with a value counted once for each case that has it.
    order = np.lexsort((cases, values))
    is_new = np.append(True, (np.diff(values[order]) != 0) | (np.diff(cases[order]) != 0))
    points = values[order][is_new]
    levels = np.unique(points)
    if len(points) < REPEATS * len(levels):
        return points[:-1][_stands_out(points)]
    return levels[:-1][_stands_out(levels) | (np.diff(levels) > CLOSE_LEVELS * np.ptp(levels))]


def _stands_out(points: Array) -> NDArray[np.bool_]:
    """Whether each spacing of sorted points is far wider than those around it. Those in the tails never are."""
    padded = np.pad(points, GAP_NEIGHBOURS, constant_values=(-np.inf, np.inf))
    spacings, reach = np.diff(points), 2 * GAP_NEIGHBOURS + 1
    around = padded[reach:] - padded[:-reach] - spacings
    return spacings > GAP_RATIO * around
