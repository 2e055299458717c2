"""The search for a posterior's modes: by descents from the prior, and by small tempered populations."""

import math
from functools import cached_property

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from torch import Tensor

from lightning_dlrom.errors import InputError
from lightning_dlrom.uq.descent import STEP_LENGTHS, Descent, Peak, centres, distinct
from lightning_dlrom.uq.laplace import Laplace, Mixture
from lightning_dlrom.uq.likelihood import in_blocks, normal, objective
from lightning_dlrom.uq.tempering import Populations, temper

# Starts are as many as so many evaluations an iteration pay for: about a tenth of the default chains' work in all.
START_BUDGET = 3200
# With the most, a basin that holds 1% of the prior is missed once in fifty runs, if the scouts miss it too.
MIN_STARTS, MAX_STARTS = 8, 512
# On large meshes they are fewer, so that their Jacobians and line searches take 128 MB.
START_VALUES = 2**24
# Every fourth start is twice as far out, for modes in the prior's tails.
WIDE_EVERY, WIDE_SCALE = 4, 2.0
# The scouts take another tenth of the chains' work.
SCOUT_POPULATIONS, SCOUT_SIZE, SCOUT_MOVES = 4, 128, 4
# A peak that is e¹² below the best in both height and mass is left out, even if its Gaussian is off a hundredfold.
NEGLIGIBLE_LOG = 12.0
# The search goes on, twice at most, while the modes that it has not seen may weigh more than this.
MAX_UNSEEN, MAX_DOUBLINGS = 0.01, 2
# The cost of a step of the chains grows with the Gaussians in their mixture.
MAX_PARTS = 64
# This much of the mixture is spread evenly, in case the Laplace approximation weighs a peak too lightly.
EVEN_SHARE = 0.3
# Peaks are one mode unless the density between them falls e times below the lower one.
MIN_BARRIER = 1.0
# A ridge between two peaks may bow by this share of their distance; a third of a circle bows by 0.29.
MAX_BOW = 0.3
# Newton steps that bring a point onto a nearby ridge.
PROJECTION_STEPS = 4


def likely(peaks: list[Peak]) -> list[Peak]:
    """The peaks that may matter, the heaviest first."""
    lowest, heaviest = min(peak.cost for peak in peaks), max(peak.log_mass for peak in peaks)
    kept = [peak for peak in peaks if min(peak.cost - lowest, heaviest - peak.log_mass) < NEGLIGIBLE_LOG]
    return sorted(kept, key=lambda peak: -peak.log_mass)


def common_shape(peaks: list[Peak]) -> Laplace:
    """A Gaussian that is narrow in every direction that the data inform at a likely peak."""
    return Laplace.average([peak.laplace for peak in likely(peaks)])


class Landscape:
    """The likely peaks of a posterior, grouped into modes. A ridge or a ring is one mode of many peaks.

    Args:
        descent: Of this posterior.
        peaks: All that were found.

    Attributes:
        found: All the peaks.
        peaks: The likely ones, the heaviest first.
        mode_of: The number of each one's mode.
    """

    def __init__(self, descent: Descent, peaks: list[Peak]) -> None:
        self.descent, self.found, self.peaks = descent, peaks, likely(peaks)
        self._masses = torch.tensor([peak.log_mass for peak in self.peaks], dtype=torch.float64).softmax(dim=0)
        self.mode_of = _connected(descent, self.peaks)
        self.n_modes = int(self.mode_of.max()) + 1

    @cached_property
    def complete(self) -> bool:
        """Whether all modes seem to be found: those not seen weigh about as much as those seen once (Good 1953)."""
        hits = np.bincount(self.mode_of, [peak.hits for peak in self.peaks])
        unseen = self._masses.numpy()[hits[self.mode_of] == 1].sum()
        return self.descent.slopes != "none" and self.n_modes <= MAX_PARTS and bool(unseen <= MAX_UNSEEN)

    @cached_property
    def mixture(self) -> Mixture:
        """The Gaussians of the heaviest peaks, with one of each mode first."""
        firsts = set(np.unique(self.mode_of, return_index=True)[1].tolist())
        chosen = sorted(range(len(self.peaks)), key=lambda i: i not in firsts)[:MAX_PARTS]
        masses = self._masses[chosen] / self._masses[chosen].sum()
        return Mixture([self.peaks[i].laplace for i in chosen], (1 - EVEN_SHARE) * masses + EVEN_SHARE / len(chosen))

    def labels(self, xi: Tensor) -> Tensor:
        """The mode that each ξ along the last axis belongs to."""
        if self.n_modes == 1:
            return torch.zeros(xi.shape[:-1], dtype=torch.long)
        every = Mixture([peak.laplace for peak in self.peaks], self._masses)
        nearest = in_blocks(lambda rows: every.log_terms(rows).argmax(dim=1), xi.flatten(0, -2))
        return torch.from_numpy(self.mode_of)[nearest].reshape(xi.shape[:-1])

    def log_masses(self, count: int, generator: torch.Generator) -> Tensor:
        """The log of each mode's share of the evidence, by importance sampling from the mixture.

        The weights are truncated (Ionides 2008), so this errs on the low side where the Gaussians fit badly.
        """
        xi = self.mixture.colour(
            normal(count, self.descent.dimension, generator), self.mixture.choose(count, generator)
        )
        log_weights = -objective(self.descent.residual, xi) - in_blocks(self.mixture.log_density, xi)
        log_weights = log_weights.clamp_max(log_weights.logsumexp(dim=0) - math.log(count) / 2)
        labels = self.labels(xi)
        sums = [log_weights[labels == mode].logsumexp(dim=0) for mode in range(self.n_modes)]
        return torch.stack(sums) - math.log(count)


def affordable_starts(descent: Descent) -> int:
    """How many descents to run at once."""
    values = descent.dimension * (descent.n_readings + len(STEP_LENGTHS))
    return max(min(START_BUDGET // descent.jacobian_cost, START_VALUES // values, MAX_STARTS), MIN_STARTS)


def first_peaks(descent: Descent, generator: torch.Generator) -> list[Peak]:
    """The peaks that descents from the prior reach."""
    starts = _starts(affordable_starts(descent), descent.dimension, generator)
    starts[0] = 0
    if not (peaks := descent.peaks(starts)):
        raise InputError("The likelihood is not finite at any input tried. Check the forward map, readings and noise.")
    return peaks


def explore(descent: Descent, peaks: list[Peak], generator: torch.Generator) -> tuple[Landscape, Populations]:
    """Look for the peaks that the first descents missed.

    Args:
        descent: Of the posterior.
        peaks: Those known so far.
        generator: The source of randomness.

    Returns:
        All that is then known, and the scouts: tempered populations, which need no gradient and cross rough ground.
    """
    scouts = temper(descent.residual, common_shape(peaks), SCOUT_POPULATIONS, SCOUT_SIZE, SCOUT_MOVES, generator)
    particles, count = scouts.particles.flatten(0, 1).unique(dim=0), affordable_starts(descent)
    # Descend from the scouts where the posterior most exceeds the known Gaussians.
    explained = objective(descent.residual, particles) + Landscape(descent, peaks).mixture.log_density(particles)
    unexplained = particles[explained.argsort()[: count // 4]]
    landscape = Landscape(descent, distinct(peaks + descent.peaks(unexplained)))
    for doubling in range(MAX_DOUBLINGS):
        if landscape.complete or landscape.n_modes > MAX_PARTS or descent.slopes == "none":
            break
        more = descent.peaks(_starts(count * 2**doubling, descent.dimension, generator))
        landscape = Landscape(descent, distinct(landscape.found + more))
    return landscape, scouts


def _starts(count: int, dimension: int, generator: torch.Generator) -> Tensor:
    starts = normal(count, dimension, generator)
    starts[::WIDE_EVERY] *= WIDE_SCALE
    return starts


def _connected(descent: Descent, peaks: list[Peak]) -> np.ndarray:
    """A number for each peak, shared by those that no valley parts. Neighbours in the shortest tree are tried."""
    if len(peaks) == 1:
        return np.zeros(1, np.int64)
    points, costs = centres(peaks), torch.tensor([peak.cost for peak in peaks], dtype=torch.float64)
    # SciPy reads a tiny distance as no edge, and adding a constant leaves the tree as it is.
    first, second = minimum_spanning_tree(1 + torch.cdist(points, points).numpy()).nonzero()
    a, b, ceiling = points[first], points[second], torch.maximum(costs[first], costs[second]) + MIN_BARRIER

    along = torch.stack([objective(descent.residual, torch.lerp(a, b, share)) for share in (0.25, 0.5, 0.75)])
    straight = (along < ceiling).all(dim=0)
    on_ridge = middle = (a + b) / 2
    for _ in range(PROJECTION_STEPS):
        on_ridge = descent.step(on_ridge, anchor=on_ridge)
    nearby = (on_ridge - middle).norm(dim=1) < MAX_BOW * (a - b).norm(dim=1)
    joined = (straight | (nearby & (objective(descent.residual, on_ridge) < ceiling))).numpy()

    links = coo_array((np.ones(joined.sum()), (first[joined], second[joined])), shape=(len(peaks), len(peaks)))
    return connected_components(links, directed=False)[1].astype(np.int64)
