"""Finds holes among the training inputs: places that each coordinate reaches alone, but that they do not together."""

import math
from itertools import combinations

import numpy as np
import torch
from scipy.spatial.distance import cdist

from lightning_dlrom.assessment.coordinates import Coordinates, some_rows
from lightning_dlrom.assessment.ranges import upper_limit
from lightning_dlrom.nn.guard import Balls

# Inputs that a check keeps, and that it is measured on. A query's cost grows with the first.
CENTRES, PROBES = 1024, 2048
# Distances are between tanh(x / 2), which is nearly even for a normal x and tames any heavier tail.
SQUASH = 0.5
# Distances to a nearest neighbour have a light tail, so their limit needs a smaller margin than a parameter's.
RARITY = 1.5
# Points closer than this are alike, even where inputs repeat exactly.
LEAST_RADIUS = 0.01
# Holes are worth a slower query if they fill this share of the inputs' box, and would hold more cases than this.
# Those that chance leaves would hold about one.
SMALLEST_HOLE, CHANCE = 0.003, 3
# A pair of coordinates is cut into at most 8 × 8 cells of about 10 cases. One is nearly empty if it holds less than
# a quarter of its due, which by chance happens to a cell that should hold 10 three times in a thousand.
MOST_BINS, CASES_IN_CELL, NEARLY_EMPTY = 8, 10, 0.25
# Each pair that is checked slows a query by a few microseconds.
MOST_PAIRS = 3


def hole_checks(coordinates: Coordinates) -> list[Balls]:
    """Checks of coordinates for the holes that there are: among all leading ones, and in the plane of two."""
    count = coordinates.n_leading
    if count < 2:
        return []
    # A hole in two coordinates is lost among the distances in many.
    planes = _emptiest_pairs(coordinates) if count > 2 else []
    checks = (_hole_check(coordinates, columns) for columns in [list(range(count)), *planes])
    return [check for check in checks if check is not None]


def _hole_check(coordinates: Coordinates, columns: list[int]) -> Balls | None:
    """Flags what is further from all training inputs than those are from the other cases. None if little is."""
    seen, cases = coordinates.seen, coordinates.cases
    centres, probes = (some_rows(len(seen), most) for most in (CENTRES, PROBES))
    if len(np.unique(cases[centres])) < 2:
        return None
    metric = SQUASH * np.eye(seen.shape[1])[:, columns]
    points = np.tanh(seen @ metric)
    distances = cdist(points[probes], points[centres])
    distances[cases[probes, None] == cases[centres]] = np.inf
    radius = max(upper_limit(distances.min(axis=1), cases[probes], RARITY), LEAST_RADIUS)
    check = Balls(metric, points[centres], radius, flag_inside=False)

    # Drawing each coordinate on its own fills the inputs' box, holes and all.
    mixed = np.random.default_rng(0).integers(len(seen), size=(PROBES, seen.shape[1]))
    in_holes = check(torch.from_numpy(np.take_along_axis(seen, mixed, axis=0)).float())
    return check if in_holes.float().mean() > max(SMALLEST_HOLE, CHANCE / coordinates.n_cases) else None


def _emptiest_pairs(coordinates: Coordinates) -> list[list[int]]:
    """The pairs of leading coordinates whose nearly empty cells lack the most, against independent ones."""
    n_cases, rows = coordinates.n_cases, coordinates.seen[some_rows(len(coordinates.seen), PROBES)]
    bins = min(MOST_BINS, math.isqrt(n_cases // CASES_IN_CELL))
    if bins < 2:
        return []
    shares = np.arange(1, bins) / bins
    cells = [np.searchsorted(np.quantile(values, shares), values) for values in rows.T[: coordinates.n_leading]]
    missing = {}
    for first, second in combinations(range(len(cells)), 2):
        found = np.bincount(cells[first] * bins + cells[second], minlength=bins**2).reshape(bins, bins) / len(rows)
        due = np.outer(found.sum(axis=1), found.sum(axis=0))
        missing[first, second] = (due - found)[found < NEARLY_EMPTY * due].sum()
    emptiest = sorted(missing, key=missing.__getitem__, reverse=True)[:MOST_PAIRS]
    return [list(pair) for pair in emptiest if missing[pair]]
