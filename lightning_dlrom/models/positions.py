"""Features that tell a shared network where it is."""

import numpy as np

from lightning_dlrom.models.domain import Domain
from lightning_dlrom.snapshots import Side
from lightning_dlrom.spaces import Array, Indices

# Layers at the walls, as the box's length over their thickness. Solutions often change quickly there.
WALL_LAYERS = (8, 64)
# The mean of N samples scatters with a variance of 1/N of theirs. So many times that is no longer chance.
BEYOND_CHANCE = 5.0


def box_features(points: Array, domain: Domain) -> Array:
    """Rows of size about 1: for a ring its sine and cosine, and else the coordinate and layers at both walls."""
    low, lengths = domain.points.min(axis=0), np.ptp(domain.points, axis=0)
    shares = ((points - low) / np.where(lengths > 0, lengths, 1.0)).T
    rows = []
    for axis, (share, period) in enumerate(zip(shares, domain.periods, strict=True)):
        if period and domain.grid:
            angle = 2 * np.pi * share * (domain.grid[axis] - 1) / period
            rows += [np.sin(angle), np.cos(angle)]
        else:
            layers = [2 * np.exp(-steepness * x) for steepness in WALL_LAYERS for x in (share, 1 - share)]
            rows += [12**0.5 * (share - 0.5), *layers]
    return np.array(rows)


def mean_and_spread(outputs: Side, dofs: Indices) -> tuple[Array, Array]:
    """The training solutions' mean and standard deviation at some dofs by channel and point, each of size about 1."""
    mean = outputs.mean[dofs] - outputs.mean[dofs].mean(axis=1, keepdims=True)
    unit = outputs.frame.unit[dofs]
    return mean / np.maximum(mean.std(), 0.1 * unit), outputs.deviations[dofs] / unit


def varies_with_position(outputs: Side, domain: Domain) -> bool:
    """Whether the solutions' mean or spread differs from place to place by more than sampling error."""
    chance = BEYOND_CHANCE / len(outputs.splits["train"])
    return any(
        (values / outputs.frame.unit)[each.dofs].var(axis=1).mean() > chance
        for each in domain.outputs
        for values in (outputs.mean, outputs.deviations)
    )
