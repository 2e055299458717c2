"""Rough Gaussian fields on large meshes, in time and memory near-linear in the points."""

from collections.abc import Callable

import numpy as np
from scipy.spatial import KDTree

from lightning_dlrom.nn.samplers import ConditionalSampler
from lightning_dlrom.spaces import Array, Indices

NEIGHBOURS = 30


def conditional_sampler(
    covariance: Callable[[Array, Array], Array], points: Array, mean: Array, positions: Array | None = None
) -> ConditionalSampler:
    """Visit the points in a fixed random order, and draw each given its nearest earlier ones.

    On a periodic domain, `positions` stand for the points in telling which are near.
    """
    order = np.random.default_rng(0).permutation(len(points))
    points = points[order]
    neighbours = _earlier_neighbours(points if positions is None else positions[order])
    weights, deviations = np.zeros(neighbours.shape), np.zeros(len(points))
    for block in np.array_split(np.arange(len(points)), len(points) // 2048 + 1):
        here, near, real = points[block], points[neighbours[block]], neighbours[block] >= 0
        variance = covariance(here, here)
        among = covariance(near[:, :, None], near[:, None]) * (real[:, :, None] & real[:, None])
        among += np.eye(NEIGHBOURS) * np.where(real, 1e-10 * variance.max(), 1.0)[:, None]
        towards = covariance(near, here[:, None]) * real
        weights[block] = np.linalg.solve(among, towards[..., None])[..., 0]
        deviations[block] = np.sqrt((variance - (weights[block] * towards).sum(axis=1)).clip(0))

    # Points of one depth in the graph of dependencies can be drawn together.
    depth = np.zeros(len(points) + 1, np.int64)
    for point, row in enumerate(neighbours):
        depth[point] = depth[row].max() + 1
    schedule = np.argsort(depth[:-1], kind="stable")
    place = np.argsort(schedule)
    stages = np.append(np.unique(depth[schedule], return_index=True)[1], len(points))
    return ConditionalSampler(
        mean, place[neighbours[schedule]], weights[schedule], deviations[schedule], place[np.argsort(order)], stages
    )


def _earlier_neighbours(points: Array) -> Indices:
    """The nearest points that come before each one, padded with −1."""
    neighbours = np.full((len(points), NEIGHBOURS), -1)
    start = 1
    while start < len(points):
        stop = min(len(points), start + min(start // 2 + 1, 2**15))
        found = KDTree(points[:stop]).query(points[start:stop], k=min(stop, 3 * NEIGHBOURS))[1]
        later = found >= np.arange(start, stop)[:, None]
        first = np.argsort(later, axis=1, kind="stable")[:, :NEIGHBOURS]
        neighbours[start:stop, : first.shape[1]] = np.take_along_axis(np.where(later, -1, found), first, axis=1)
        start = stop
    return neighbours
