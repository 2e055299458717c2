"""The waves in which a neural operator filters its features: eigenfunctions of −Δ on the patches, and their slopes.

A filter analyses a feature in one set of waves and rebuilds it in another. With the slopes as the second set it
takes a gradient, and with them as the first a divergence. Each such pair is a group of features.
"""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np
import scipy.linalg
from scipy.spatial.distance import cdist

from lightning_dlrom.models.patches import GridPatches, Patches
from lightning_dlrom.spaces import Array

# A smooth filter is a sum of so many bumps in log |k|, each times the harmonics of k's direction up to the second.
BUMPS = 8
# On a mesh, the upper half of the eigenfunctions follow the patches more than the domain.
RESOLVED_SHARE = 0.5
# The radius of the Gaussian that couples patches of a mesh, as a share of their spacing.
COUPLING_RADIUS = 0.7


@dataclass(frozen=True)
class Waves:
    """The fixed arguments of a `nn.operators.Filter`, which describes them."""

    analyses: list[Array]
    syntheses: list[Array]
    repeats: list[int]
    profiles: Array
    identity: Array


def _groups(dimension: int) -> list[tuple[int, ...]]:
    """The axis along which the analysing and the rebuilding waves are differentiated; −1 for none."""
    return list(product(range(-1, dimension), repeat=2))


def grid_waves(patches: GridPatches, periods: tuple[int | None, ...], held: bool) -> Waves:
    """Products of sines and cosines.

    Args:
        patches: Of a grid.
        periods: Of each axis, in points; None for a bounded one.
        held: Whether the waves vanish at the walls, or else their slopes do.
    """
    groups, analyses, syntheses, numbers = _groups(len(periods)), [], [], []
    for axis, (count, stride, period) in enumerate(zip(patches.counts, patches.strides, periods, strict=True)):
        waves, slopes, wavenumbers = _on_ring(count, period / stride) if period else _between_walls(count, held)
        duals = [np.linalg.pinv(each, rtol=1e-6).T for each in (waves, slopes)]
        analyses.append(np.array([duals[first == axis] for first, _ in groups]))
        syntheses.append(np.array([(waves, slopes)[second == axis] for _, second in groups]))
        numbers.append(wavenumbers)
    vectors = np.stack(np.meshgrid(*numbers, indexing="ij"), axis=-1).reshape(-1, len(periods))
    return Waves(analyses, syntheses, [2 if period else 1 for period in periods], *_profiles(vectors))


def _on_ring(count: int, period: float) -> tuple[Array, Array, Array]:
    """Cosines followed by sines, their slopes divided by k, and each k."""
    wavenumbers = np.arange(math.floor(period / 2) + 1.0)
    phases = np.outer(wavenumbers, np.arange(count)) * (2 * np.pi / period)
    waves = np.vstack([np.cos(phases), np.sin(phases)])
    # The constant has no slope, and neither has a wave that alternates from patch to patch.
    has_slope = np.tile((wavenumbers > 0) & (2 * wavenumbers < period), 2)[:, None]
    return waves, has_slope * np.vstack([-np.sin(phases), np.cos(phases)]), wavenumbers


def _between_walls(count: int, held: bool) -> tuple[Array, Array, Array]:
    """Sines or cosines, the other of the two as their slopes, and each k in whole waves."""
    phases = np.outer(np.arange(count), np.arange(count) + 0.5) * (np.pi / count)
    waves, slopes = (np.sin, np.cos) if held else (np.cos, np.sin)
    return waves(phases), slopes(phases), np.arange(count) / 2


def mesh_waves(patches: Patches, masses: Array, walls: Array) -> Waves:
    """Eigenfunctions of a Laplacian between the patches' centres. It needs no cells, so any element will do.

    Args:
        patches: Of any domain.
        masses: Of each patch.
        walls: The distance from each centre to the nearest point at which the waves vanish; infinite for none.
    """
    centres, spacings = patches.centres, patches.spacings
    distances = cdist(centres, centres)
    nearness = masses * np.exp(-((distances / COUPLING_RADIUS) ** 2) / np.outer(spacings, spacings))
    np.fill_diagonal(nearness, 0)
    # Scaled so that Σⱼ couplingᵢⱼ |xⱼ − xᵢ|² = 2 · dimension · massᵢ, as it is for −Δ.
    coupling = nearness * (centres.shape[1] * masses / (nearness * distances**2).sum(axis=1))[:, None]
    coupling = coupling + coupling.T
    to_wall = np.where(walls < spacings, masses / (spacings * np.maximum(walls, spacings / 10)), 0)
    laplacian = np.diag(coupling.sum(axis=1) + to_wall) - coupling
    count = max(2, int(RESOLVED_SHARE * len(centres)))
    values, modes = scipy.linalg.eigh(laplacian, np.diag(masses), subset_by_index=(0, count - 1))

    # A domain in several pieces has several constants, so the scale is that of the first wave that varies.
    wavenumbers = np.sqrt(values.clip(0))
    lowest = wavenumbers[wavenumbers > 1e-3 * wavenumbers[-1]][:2].max()
    slopes = [gradient @ modes / np.hypot(wavenumbers, lowest / 3) for gradient in _gradients(centres, nearness)]
    sets, groups = [*slopes, modes], _groups(centres.shape[1])
    analyses = np.array([sets[first].T * masses for first, _ in groups])
    syntheses = np.array([sets[second].T for _, second in groups])
    return Waves([analyses], [syntheses], [1], *_profiles(wavenumbers[:, None] / (2 * lowest)))


def _gradients(centres: Array, nearness: Array) -> list[Array]:
    """For each axis, the matrix that gives slopes at the centres, by weighted least squares."""
    offsets = centres[None] - centres[:, None]
    weighted = offsets * nearness[..., None]
    # On a surface in space there is next to no extent across it, and so no slope.
    matrices = np.linalg.pinv(weighted.mT @ offsets, rtol=1e-2) @ weighted.mT
    return [matrix - np.diag(matrix.sum(axis=1)) for matrix in matrices.transpose(1, 0, 2)]


def _profiles(vectors: Array) -> tuple[Array, Array]:
    """Smooth functions of some wave vectors as rows, and the weights with which they add up to 1."""
    lengths = np.linalg.norm(vectors, axis=1)
    scales = np.log1p(lengths) / np.log1p(lengths.max(initial=1.0)) * (BUMPS - 1)
    bumps = np.exp(-((scales - np.arange(BUMPS)[:, None]) ** 2))
    directions, dimension = vectors.T / np.maximum(lengths, 1e-9), vectors.shape[1]
    harmonics = [np.ones(len(vectors))]
    if dimension > 1:
        pairs = [(i, j) for i in range(dimension) for j in range(i, dimension)][:-1]
        harmonics += [directions[i] * directions[j] - (i == j) * (lengths > 0) / dimension for i, j in pairs]
        harmonics += list(directions)
    profiles = np.vstack([bumps / bumps.sum(axis=0) * harmonic for harmonic in harmonics])
    return profiles, (np.arange(len(profiles)) < BUMPS).astype(float)
