"""Which cases train, validate, calibrate and test."""

from fractions import Fraction

import numpy as np

from lightning_dlrom.errors import InputError
from lightning_dlrom.snapshots import Split
from lightning_dlrom.spaces import Indices

Splits = dict[Split, Indices]

# A conformal bound at level q is finite from q / (1 − q) cases on, and the default level is 95%.
CASES_FOR_BOUND = 19
# From this many cases on, setting those aside still leaves training more than half.
BOUND_FROM = 60
# The first index that each split may take. Calibration starts late, so that the smallest sets train instead.
FIRST_TAKEN: dict[Split, int] = {"test": 1, "val": 1, "calibration": 4}


def split_by_index(indices: Indices, test: float, val: float, calibration: float) -> Splits:
    """Positions of each split within `indices`, for given shares of the whole.

    Each split in turn takes evenly spaced samples from those that are left. So a sample's split depends on its
    index alone, and a larger set extends the splits of a smaller one.

    >>> {name: len(part) for name, part in split_by_index(np.arange(5000), 0.1, 0.05, 0.05).items()}
    {'test': 500, 'val': 250, 'calibration': 250, 'train': 4000}
    """
    if min(test, val, calibration) < 0 or val == 0 or test + val + calibration >= 1:
        raise InputError(
            f"The test, validation and calibration fractions ({test}, {val}, {calibration}) must sum to less "
            "than 1 and not be negative, and validation needs more than 0."
        )
    splits: Splits = {}
    positions, share_left = np.arange(len(indices)), Fraction(1)
    # A sample's place among all the indices, present or not, that no split has taken yet.
    places = np.asarray(indices, np.int64)
    for (name, first), fraction in zip(FIRST_TAKEN.items(), (test, val, calibration), strict=True):
        share = Fraction(fraction).limit_denominator(1000)
        taken_before = _taken_among(places - first, share / share_left)
        taken = _taken_among(places - first + 1, share / share_left) > taken_before
        splits[name] = positions[taken]
        positions, places, share_left = positions[~taken], (places - taken_before)[~taken], share_left - share
    return {**splits, "train": positions}


def _taken_among(counts: Indices, share: Fraction) -> Indices:
    """⌈count · share⌉, in exact arithmetic."""
    return (counts.clip(0) * share.numerator + share.denominator - 1) // share.denominator


def split_cases(cases: Indices, shares: tuple[float, float, float], seed: int) -> Splits:
    """Shuffle whole cases into splits.

    Args:
        cases: The case of each row, numbered from 0 without gaps.
        shares: The shares of the cases that go to the test, to validation and to calibration.
        seed: Fixes the shuffle.

    Returns:
        The increasing rows of each split.
    """
    order = np.random.default_rng(seed).permutation(int(cases.max()) + 1)
    places = split_by_index(np.arange(len(order)), *shares)
    return {name: np.flatnonzero(np.isin(cases, order[at])) for name, at in places.items()}


def with_enough_calibration(
    splits: Splits, groups: Indices | None = None, own_test: bool = False, latest: bool = False
) -> Splits:
    """Splits in which just enough training cases calibrate instead for the 95% bound to be finite.

    >>> splits = with_enough_calibration(split_by_index(np.arange(60), 0.1, 0.05, 0.05))
    >>> {name: len(part) for name, part in splits.items()}
    {'test': 6, 'val': 3, 'calibration': 13, 'train': 38}

    Args:
        splits: The increasing rows of each split.
        groups: The case of each row; None if all rows are independent.
        own_test: Whether the test is the user's own. It may follow another law, so it does not calibrate.
        latest: Whether to take the last training cases, which a smaller set of the same draws has not trained on.
    """
    cases = {name: rows if groups is None else groups[rows] for name, rows in splits.items()}
    held_out = len(np.unique(cases["calibration"])) + (0 if own_test else len(np.unique(cases["test"])))
    missing, training = CASES_FOR_BOUND - held_out, np.unique(cases["train"])
    if not 0 < missing <= len(training) // 2:
        return splits
    # Otherwise at random, since files are often sorted by a parameter.
    taken = training[-missing:] if latest else np.random.default_rng(0).choice(training, missing, replace=False)
    moved = np.isin(cases["train"], taken)
    calibration = np.union1d(splits["calibration"], splits["train"][moved])
    return {**splits, "calibration": calibration, "train": splits["train"][~moved]}
