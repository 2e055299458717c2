"""Finds rows that repeat one another, exactly or up to rounding."""

import numpy as np
from scipy.spatial import KDTree

from lightning_dlrom.spaces import Array, Indices

# A pair's distance is measured against that to the farthest of this many neighbours, which are sought in a few
# random directions, where a search is quick.
NEIGHBOURS, DIRECTIONS = 8, 3
# Rounding to two or more digits moves a value by less than this share of its column's range.
MAX_MOVE = 0.02
# The ratios of distances that are tried as the limit between copies and mere neighbours.
LIMITS = (3e-2, 1e-2, 3e-3, 1e-3, 1e-4, 1e-5, 1e-6)


def rounded_copies(rows: Array) -> tuple[Indices, Indices]:
    """Pairs of distinct rows of which one is the other rounded.

    Among independent points, in any dimension, at least nine times as many pairs lie at one to ten times a small
    distance as within it. Copies show as a crowd of close pairs with few in that next decade.

    Args:
        rows: Distinct rows of a few numbers.

    Returns:
        The first and the second row of each pair.
    """
    varying = np.ptp(rows, axis=0) > 0
    if len(rows) <= NEIGHBOURS:
        return np.zeros(0, int), np.zeros(0, int)
    low, high = np.quantile(rows[:, varying], [0.02, 0.98], axis=0)
    points = (rows[:, varying] - low) / np.where(high > low, high - low, np.ptp(rows[:, varying], axis=0))
    projected = points
    if points.shape[1] > DIRECTIONS:
        projected = points @ np.random.default_rng(0).standard_normal((points.shape[1], DIRECTIONS))
    nearest = KDTree(projected).query(projected, NEIGHBOURS + 1, p=np.inf)[1]
    distances = np.column_stack([np.abs(points - points[column]).max(axis=1) for column in nearest.T])
    ratios = distances / distances.max(axis=1, keepdims=True).clip(np.finfo(float).tiny)
    ratios[(nearest == np.arange(len(rows))[:, None]) | (distances > 10 * MAX_MOVE)] = np.inf
    for limit in LIMITS:
        close = (ratios <= limit) & (distances <= MAX_MOVE)
        if ((ratios <= 10 * limit) & ~close).sum() <= close.sum() / 2:
            return np.nonzero(close)[0], nearest[close]
    return np.zeros(0, int), np.zeros(0, int)
