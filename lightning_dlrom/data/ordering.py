"""Whether the order of some values fits the nodes that they are said to lie at. Near nodes should have near values."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse as sp
from scipy.spatial import KDTree
from scipy.special import j0

from lightning_dlrom.spaces import Array, Indices

# Means over this many nodes are good to a few per cent.
PROBES = 512
# With fewer nodes than a 7 × 7 grid's, or fewer samples, sound fields are as rough as shuffled ones.
MIN_NODES, MIN_SAMPLES = 49, 8
# Values of unit size that agree to this many decimals are equal, even if they were stored in single precision.
DECIMALS = 4
# Of two layouts of a flat sample, the right one is at least this many times smoother.
SMOOTHER = 2.0
# A wave is rebuilt at a node from this many neighbours for each axis, which span about two of the shortest waves.
WAVE_NEIGHBOURS = 8
# The wave numbers that are tried, in radians between nodes: from 20 nodes a wavelength to 2, 10% apart.
WAVE_NUMBERS = np.geomspace(np.pi / 10, np.pi, 25)
# The share of a wave's variance that may be at other wave numbers, so that those between two tried ones fit too.
OFF_WAVE = 0.01
# Of their variance, waves from 3 nodes a wavelength on leave at most 0.25 unexplained, and 0.13 on large meshes.
# Shuffled values leave more than 1, and most banded orders 0.3 to 0.7.
UNEXPLAINED_IF_SHUFFLED, UNEXPLAINED_IF_BANDED = 0.6, 0.2


class Roughness(NamedTuple):
    """Three ratios of squares that tell misplaced values from those that are truly rough.

    Attributes:
        steps: Differences between neighbours, over those between any two nodes. It is near 0 in a resolved field.
        surprise: What a node's own value leaves unexplained of its neighbours' mean, over the same for independent
            values. It is near 0 in a resolved field, and in a wave however short.
        twins: The distance to a node's twin, over that to a neighbour. The twin has the nearest values in half of the
            samples, and both distances are taken in the other half. It is near 1 in noise and in rough random fields.
    """

    steps: float
    surprise: float
    twins: float

    def is_beyond(self, limit: "Roughness") -> bool:
        """Whether the values are rougher than a limit, and have nearer twins."""
        return self.steps > limit.steps and self.surprise > limit.surprise and self.twins < limit.twins


# Both limits were measured on smooth fields, waves, fronts, grains and noise, on meshes of 81 to 1681 nodes: in their
# own order, shuffled, and in the banded orders that solvers use.
SHUFFLED = Roughness(steps=0.65, surprise=0.65, twins=0.3)
# A banded order keeps some neighbours together. Below this many nodes along an axis, a sharp front looks the same.
BANDED, BANDED_FROM = Roughness(steps=0.25, surprise=0.45, twins=0.03), 16


@dataclass(frozen=True)
class Neighbours:
    """Some nodes, and those beside each.

    Attributes:
        probes: Their numbers.
        near: The numbers of each one's neighbours, as rows.
    """

    probes: Indices
    near: Indices

    @classmethod
    def in_space(cls, nodes: Array) -> Self:
        """The nearest nodes: two for each axis, as on a grid."""
        probes, count = _probes(len(nodes)), min(2 * nodes.shape[1], len(nodes) - 1)
        return cls(probes, KDTree(nodes).query(nodes[probes], k=range(2, count + 2))[1])

    @classmethod
    def in_matrix(cls, mass: sp.csr_array) -> Self:
        """The dof that a mass matrix couples most strongly to each; itself if there is none."""
        probes = _probes(mass.shape[0])
        couplings = abs(mass - sp.diags_array(mass.diagonal())).tocsr()[probes]
        return cls(probes, np.where(couplings.sum(axis=1) > 0, couplings.argmax(axis=1), probes)[:, None])

    def steps(self, values: Array) -> Array:
        """Squared differences between neighbours, for values with a row for each node."""
        return (values[self.near] - values[self.probes, None]) ** 2


def _probes(count: int) -> Indices:
    return np.random.default_rng(0).permutation(count)[:PROBES]


def smoothest(rows: Array, neighbours: dict[int, Neighbours]) -> tuple[int, int] | None:
    """The shape in which flat samples of several values for each node are clearly smoothest, if there is one.

    Args:
        rows: The samples.
        neighbours: For each possible number of nodes, their neighbours.

    Returns:
        (nodes, k) if the k values of a node lie together, or (k, nodes) if the nodes of each value do.
    """
    roughness = {}
    for nodes, near in neighbours.items():
        count = rows.shape[1] // nodes
        roughness[nodes, count] = near.steps(rows.reshape(-1, nodes, count).transpose(1, 0, 2)).mean()
        roughness[count, nodes] = near.steps(rows.reshape(-1, count, nodes).transpose(2, 0, 1)).mean()
    best, *others = sorted(roughness, key=roughness.__getitem__)
    return best if all(SMOOTHER * roughness[best] < roughness[other] for other in others) else None


def is_misplaced(values: Array, nodes: Array) -> bool:
    """Whether values plainly belong to these nodes in another order.

    They do if they are rough here, yet every node has a near twin somewhere else, as the nodes of a smooth field have.
    Short waves are like that too, and are spared.

    Args:
        values: A row for each node, and a column for each sample.
        nodes: The position of each node.
    """
    # Every sample gets the same weight, so that a solve that blew up does not decide.
    moves = np.nan_to_num(values - np.median(values, axis=1, keepdims=True))
    moves /= np.linalg.norm(moves, axis=0).clip(np.finfo(float).tiny)
    spread = np.linalg.norm(moves, axis=1)
    # Dirichlet nodes, far tails and masked nodes show nothing.
    varies = spread > 10.0**-DECIMALS * spread.max()
    if varies.sum() < MIN_NODES or values.shape[1] < MIN_SAMPLES:
        return False
    moves, neighbours = moves[varies], Neighbours.in_space(nodes[varies])
    is_large = len(moves) >= BANDED_FROM ** nodes.shape[1]
    limits = [SHUFFLED, BANDED] if is_large else [SHUFFLED]
    # A smooth field times a rough coefficient is smooth again once each node is scaled by its own spread.
    views = (_roughness(view, neighbours) for view in (moves, moves / spread[varies, None]))
    is_rough = all(any(map(roughness.is_beyond, limits)) for roughness in views)
    most = UNEXPLAINED_IF_BANDED if is_large else UNEXPLAINED_IF_SHUFFLED
    return is_rough and unexplained_by_waves(moves, nodes[varies]) > most


def _roughness(values: Array, neighbours: Neighbours) -> Roughness:
    values = ((values - values.mean(axis=0)) / np.sqrt((values**2).mean())).round(DECIMALS)
    own, steps = values[neighbours.probes], neighbours.steps(values).mean()
    variance = (own**2).mean()
    if not steps or not variance:
        return Roughness(0.0, 0.0, 1.0)

    around = values[neighbours.near].mean(axis=1)
    multiple = (around * own).sum(axis=0) / (own * own).sum(axis=0).clip(np.finfo(float).tiny)
    # Of independent values, a mean of k has 1 / k of their variance, and a difference has twice their variance.
    surprise = neighbours.near.shape[1] * ((around - multiple * own) ** 2).mean() / variance

    return Roughness(steps / (2 * variance), surprise, _twins(values, neighbours))


def _twins(values: Array, neighbours: Neighbours) -> float:
    """Among many nodes some match by chance, but not also in samples that they were not chosen by."""
    # Equal rows, as within one grain or along a line of symmetry, count once.
    distinct = np.unique(values, axis=0)
    own, choosing, judging = values[neighbours.probes], np.s_[:, ::2], np.s_[:, 1::2]
    twins = distinct[KDTree(distinct[choosing]).query(own[choosing], k=2)[1][:, 1]]
    to_twins = ((twins - own)[judging] ** 2).mean(axis=1)
    to_neighbours = neighbours.steps(values[judging]).mean(axis=(1, 2))
    return float(np.median(to_twins) / max(np.median(to_neighbours), np.finfo(float).tiny))


def unexplained_by_waves(values: Array, nodes: Array) -> float:
    """The share of the values' variance that their neighbours do not give, if each sample is a wave of one length.

    Waves of wave number k from all directions have the covariance cos(kr), J₀(kr) or sin(kr) / kr in one, two or three
    dimensions. Kriging with it rebuilds any solution of Helmholtz's equation from a few nodes a wavelength.

    Args:
        values: A row for each node, and a column for each sample.
        nodes: The position of each node.
    """
    dimension, probes = nodes.shape[1], _probes(len(nodes))
    covariance = (np.cos, j0, lambda phase: np.sinc(phase / np.pi))[dimension - 1]
    reach, near = KDTree(nodes).query(nodes[probes], k=range(2, WAVE_NEIGHBOURS * dimension + 2))
    between = np.linalg.norm(nodes[near][:, :, None] - nodes[near][:, None], axis=-1)
    # On a grid, the 2d nearest nodes are one step away. A discontinuous field has several nodes at one point.
    spacing = np.median(reach[:, 2 * dimension - 1]) or reach.mean()
    own, around = values[probes], values[near]
    errors = []
    for k in WAVE_NUMBERS / spacing:
        gram = covariance(k * between) + OFF_WAVE * np.eye(near.shape[1])
        weights = np.linalg.solve(gram, covariance(k * reach)[:, :, None])
        errors.append(((own - (weights * around).sum(axis=1)) ** 2).sum(axis=0))
    return float(np.min(errors, axis=0).sum() / ((own - own.mean(axis=0)) ** 2).sum())
