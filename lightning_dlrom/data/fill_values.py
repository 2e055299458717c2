"""Finds the numbers that a file uses for "no value", such as −9999, where it does not declare them.

Being the same in every sample is not enough: so are boundary values, coordinates and material constants.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_dlrom.spaces import Array

# The nines of Fortran and GIS files, the −999.25 of well logs, and the ends of the integer types.
_NINES = [10.0**digits - 1 for digits in range(4, 10)] + [9999.9, 9999.99, 99999.9, 9.99e8, 9.999e9]
_NEGATIVE = [99, 99.9, 99.99, 999, 999.9, 999.99, 999.999, 999.25, 2**15 - 1, 2**15, 2**31, *_NINES]
# In single precision, as which they may have been stored.
CONVENTIONAL = np.array([*_NINES, 2**15 - 1, 2**16 - 1, 2**31, *np.negative(_NEGATIVE)], np.float32)
# A coordinate may pass through such a number, but then other constants lie within this share of it.
ISOLATED = 0.1
# A constant of this many times all other values leaves them 0.1% of a squared norm if it fills half of the points.
FAR = 30.0
# From here on lie the fill values of NetCDF (1e37), of the CF conventions and NumPy (1e20), and the largest floats.
HUGE = 1e20
# Or else people type a power of ten, from this one on.
ROUND = 1e6


def find_fill_values(sample: Array, shape: tuple[int, ...], is_output: bool) -> list[float]:
    """The fill values in some samples.

    Args:
        sample: Flat samples, none of them uniform.
        shape: The shape of one.
        is_output: Whether they are solutions. Inputs may jump by any factor, as at a stiff inclusion.

    Returns:
        The values, exactly as they stand in the samples.
    """
    sample = np.where(np.isfinite(sample), sample, np.nan)
    low, high = np.fmin.reduce(sample), np.fmax.reduce(sample)
    if not (low < high).any():
        return []
    constant = np.where(low == high, low, np.nan)
    constants = np.unique(low[low == high])
    found = [v for v in constants[_conventional(constants)] if (np.abs(constants - v) < ISOLATED * abs(v)).sum() == 1]

    rest = np.where(np.isin(sample, found), np.nan, sample) if found else sample
    for value in {np.nanmin(rest), np.nanmax(rest)}:
        is_value = rest == value
        # One failed solve may hold anything, and is not a matter of masks.
        if is_value.any(axis=1).mean() < 0.5 or np.isnan(others := np.where(is_value, np.nan, rest)).all():
            continue
        # The typical sample's largest value, which a blown-up one does not move.
        size = np.nanmedian(np.fmax.reduce(np.abs(others), axis=1))
        is_round = abs(value) >= ROUND and np.log10(abs(value)).round(6) % 1 == 0 and (is_output or value < 0)
        stays = not (is_value & (constant != value)).any()
        is_patch = is_output and stays and _is_patch((constant == value).reshape(shape))
        is_far = abs(value) / FAR > size > 0 and (abs(value) >= np.float32(HUGE) or is_round or is_patch)
        # A mask that moves from sample to sample has no constant points, and is found only to be refused.
        if is_far or (_conventional(value) and abs(value) / 2 > size > 0):
            found.append(value)
    return sorted(map(float, found))


def _conventional(values: Any) -> NDArray[np.bool_]:
    return np.isin(np.float32(np.clip(values, -HUGE, HUGE)), CONVENTIONAL)


def _is_patch(where: NDArray[np.bool_]) -> bool:
    """Whether some points of a sample are neither whole variables nor whole sides of a grid."""
    where = where.squeeze()
    if where.ndim > 1:
        axes = set(range(where.ndim))
        slices = sum(where.all(axis=tuple(axes - {axis}), keepdims=True) for axis in axes)
        return bool((where & (slices == 0)).any())
    # The variables of a flat sample take turns, or lie at one of its ends.
    places = np.flatnonzero(where)
    if len(places) < 2:
        return False
    steps = np.diff(places)
    return bool(np.ptp(steps) > 0 or (places[0] >= steps[0] and places[-1] + steps[0] < len(where)))
