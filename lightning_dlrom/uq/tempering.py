"""Tempered sequential Monte Carlo (Del Moral, Doucet and Jasra 2006), in independent populations.

Particles from the prior pass through the densities prior · likelihoodᵗ as t rises from 0 to 1. At each stage they are
reweighted, resampled and moved. Modes part slowly on the way, so each keeps its share of the particles, whatever
its shape.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_dlrom.uq.laplace import Laplace
from lightning_dlrom.uq.likelihood import Residual, misfit, normal, uniform

# A stage raises t as far as leaves this share of the particles effective; one half is the usual least.
EFFECTIVE_SHARE = 0.6
# Ten times what Darcy with 25 sensors at 1% noise takes. The last stage goes to t = 1 whatever that costs.
MAX_STAGES = 200
# Near the best rate for a random walk in a few dimensions.
TARGET_ACCEPTANCE = 0.3
# Steps are spread over this many octaves, to suit modes of unequal widths.
STEP_OCTAVES = 6


@dataclass(frozen=True)
class Populations:
    """What `temper` gives.

    Attributes:
        particles: ξ by population and particle, in random order.
        log_evidence: Each population's estimate of the log of the likelihood's mean over the prior.
        acceptance: The share of the last stage's moves that were accepted.
    """

    particles: Tensor
    log_evidence: Tensor
    acceptance: float


def temper(
    residual: Residual, shape: Laplace, count: int, size: int, moves: int, generator: torch.Generator
) -> Populations:
    """Carry populations from the prior to the posterior. They share only the stages and the length of the steps.

    Args:
        residual: Gives the likelihood.
        shape: Steps are short in the directions in which this Gaussian is narrow.
        count: Of populations.
        size: Particles in each.
        moves: Metropolis steps of each particle at each stage.
        generator: The source of randomness.

    Returns:
        The particles at t = 1, and the evidence.
    """
    xi = normal(count * size, len(shape.mean), generator)
    misfits, log_evidence = misfit(residual, xi), torch.zeros(count, dtype=torch.float64)
    t, step, acceptance = 0.0, 1.0, 0.0
    for stage in range(1, MAX_STAGES + 1):
        by_population = misfits.reshape(count, size).clamp_max(torch.finfo(misfits.dtype).max)
        rise = 1 - t if stage == MAX_STAGES else _largest_rise(by_population, 1 - t)
        last, t = rise == 1 - t, t + rise
        log_evidence += (-rise * by_population).logsumexp(dim=1) - math.log(size)
        parents = _resampled((-rise * by_population).softmax(dim=1), generator)
        xi, misfits = xi[parents], misfits[parents]
        for _ in range(moves):
            proposal = _proposal(xi, shape, t, step, generator)
            proposed = misfit(residual, proposal)
            accepted = uniform(len(xi), generator).log() < t * (misfits - proposed)
            xi, misfits = torch.where(accepted[:, None], proposal, xi), torch.where(accepted, proposed, misfits)
            acceptance = float(accepted.double().mean())
            step = min(step * 4.0 ** (acceptance - TARGET_ACCEPTANCE), 2.0**STEP_OCTAVES)
        if last:
            break
    particles = xi.reshape(count, size, -1)[:, torch.randperm(size, generator=generator)]
    return Populations(particles, log_evidence, acceptance)


def _largest_rise(misfits: Tensor, most: float) -> float:
    """The rise in t, to within a third, whose weights w leave (Σw)² / Σw² at `EFFECTIVE_SHARE` of the particles."""
    # Particles where the map fails are lost however small the rise is.
    alive = (misfits < torch.finfo(misfits.dtype).max).sum(dim=1).double().mean()
    rise = most
    while (1 / (-rise * misfits).softmax(dim=1).square().sum(dim=1)).mean() < EFFECTIVE_SHARE * alive:
        rise /= 1.5
    return rise


def _resampled(weights: Tensor, generator: torch.Generator) -> Tensor:
    """Systematic resampling within each row. Returns the parents' places in the flat list of all particles."""
    count, size = weights.shape
    marks = (torch.arange(size) + uniform(count, generator)[:, None]) / size
    parents = torch.searchsorted(weights.cumsum(dim=1), marks).clamp_max(size - 1)
    return (parents + size * torch.arange(count)[:, None]).flatten()


def _proposal(xi: Tensor, shape: Laplace, t: float, step: float, generator: torch.Generator) -> Tensor:
    """ξ′ = √(1 − s²) ξ + s η, with s = step / √(1 + t · precision) in each direction (Law 2014).

    It leaves the prior invariant, so only the likelihood decides whether it is accepted.
    """
    steps = step * 2 ** (STEP_OCTAVES * (uniform(len(xi), generator)[:, None] - 0.5))
    free, informed = steps.clamp_max(1), (steps / (1 + t * shape.precisions).sqrt()).clamp_max(1)
    keep_free, keep_informed = (1 - free**2).sqrt(), (1 - informed**2).sqrt()
    noise = normal(len(xi), xi.shape[1], generator)
    along = (keep_informed - keep_free) * (xi @ shape.directions.T) + (informed - free) * (noise @ shape.directions.T)
    return torch.addmm(keep_free * xi + free * noise, along, shape.directions)
