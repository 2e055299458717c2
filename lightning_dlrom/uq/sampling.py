"""Draws of a posterior whose modes have been searched for: by chains if they mix, or else by tempered populations."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from lightning_dlrom.uq.chains import Chains, ExactChains
from lightning_dlrom.uq.diagnostics import MAX_RHAT, Sample, diagnose
from lightning_dlrom.uq.laplace import Laplace, Mixture
from lightning_dlrom.uq.likelihood import normal, objective
from lightning_dlrom.uq.modes import NEGLIGIBLE_LOG, Landscape, common_shape
from lightning_dlrom.uq.tempering import Populations, temper

# Draws are thinned to 256 MB, and to between these many in a chain.
KEPT_VALUES = 2**25
MIN_KEPT, MAX_KEPT = 8, 500
# Chains start in the posterior already, so their warm-up has only to tune β.
TUNING_STEPS = 100
# One step in so many is run first and thrown away.
BURN_IN = 20
# Enough populations to estimate the variance between them to a third.
POPULATIONS = 16
# A particle for every two steps that the chains had. Fewer than the least lose modes; the most weigh one to 2%.
STEPS_PER_PARTICLE, MIN_SIZE, MAX_SIZE = 2, 32, 1024
# Moves at each stage: a random walk in a few dimensions forgets its start in about so many.
MOVES = 8
# Steps with jumps, which let the populations into a narrow mode that tempering passed by.
FINAL_JUMPS = 20
# Draws for importance sampling: a rough figure to judge the scouts, and a finer one to judge the populations.
ROUGH_DRAWS, FINE_DRAWS = 512, 4096
# Populations have lost a mode if it weighs more than twice their share of it, and this much besides.
LOST_WEIGHT = 0.005


@dataclass(frozen=True)
class Effort:
    """How much to sample.

    Attributes:
        chains: How many.
        steps: Of each, at the first attempt.
        attempts: Each does twice the work of the one before.
        progress: Show a bar.
    """

    chains: int
    steps: int
    attempts: int
    progress: bool


def thinning(steps: int, values: int) -> int:
    """Steps between kept draws, each of which has so many values over all chains."""
    return math.ceil(steps / np.clip(KEPT_VALUES // values, MIN_KEPT, MAX_KEPT))


def sample(landscape: Landscape, scouts: Populations, effort: Effort, generator: torch.Generator) -> Sample:
    """Chains and populations take turns, with more work each time, until one of them can be trusted.

    Args:
        landscape: The modes.
        scouts: Half of the chains start from these, so that R-hat shows a mode or ridge that the Gaussians miss.
        effort: How much to sample.
        generator: The source of randomness.

    Returns:
        The first sample that has mixed, or else the one that came nearest.
    """
    reference = landscape.mixture if landscape.complete else Mixture.single(landscape.peaks[0].laplace)
    chains = Chains(
        landscape.descent.residual, reference, _starts(landscape, scouts, effort.chains, generator), generator
    )
    chains.tune(TUNING_STEPS)
    methods = [
        run_chains(chains, effort, landscape.peaks[0].laplace, landscape.labels),
        _run_populations(landscape, chains.step_size, effort, generator),
    ]
    failed = []
    for _ in range(effort.attempts):
        for method in methods:
            if (found := next(method, None)) is None:
                continue
            if found.mixed:
                return found
            failed.append(found)
    return min(failed, key=lambda found: found.rhat)


def run_chains(
    chains: Chains | ExactChains, effort: Effort, reference: Laplace, labels: Callable[[Tensor], Tensor]
) -> Iterator[Sample]:
    """Ever longer runs of the chains, for as long as a longer one might mix."""
    for _ in range(effort.steps // BURN_IN):
        chains.step()
    for attempt in range(effort.attempts):
        steps = effort.steps * 2**attempt
        every, kept, accepted = thinning(steps, chains.xi.numel()), [], torch.zeros(effort.chains)
        for step in tqdm(range(1, steps + 1), "Sampling", disable=not effort.progress, mininterval=0.5):
            accepted += chains.step()
            if step % every == 0:
                kept.append(chains.xi)
        draws = torch.stack(kept, dim=1)
        rhat, ess = diagnose(draws.numpy(), reference, labels(draws).numpy())
        yield Sample(draws.numpy(), rhat, ess, float(accepted.mean() / steps), tempered=False, doubt=None)
        if _hopeless(rhat, effort.attempts - attempt - 1):
            return


def _hopeless(rhat: float, doublings: int) -> bool:
    """R-hat² − 1 falls like 1 / work. Would the work that is left fall short of the limit, by more than twice?"""
    return (rhat**2 - 1) / 2**doublings > 2 * (MAX_RHAT**2 - 1)


def _starts(landscape: Landscape, scouts: Populations, count: int, generator: torch.Generator) -> Tensor:
    """By turns, a draw from each Gaussian and a particle from each population of scouts."""
    mixture, particles = landscape.mixture, scouts.particles
    parts = torch.arange(count) // 2 % len(mixture.parts)
    starts = mixture.colour(normal(count, landscape.descent.dimension, generator), parts)
    # Where the map fails, start from the peak itself.
    failed = objective(landscape.descent.residual, starts).isinf()
    starts[failed] = mixture.colour(torch.zeros_like(starts), parts)[failed]
    if landscape.complete:
        # Scouts that found next to none of the evidence are caught in a hollow that does not matter.
        known = landscape.log_masses(ROUGH_DRAWS, generator).logsumexp(dim=0)
        particles = particles[scouts.log_evidence > known - NEGLIGIBLE_LOG / 2]
    scouted = particles.transpose(0, 1).flatten(0, 1)[: count // 2]
    starts[1 : 2 * len(scouted) : 2] = scouted
    return starts


def _run_populations(
    landscape: Landscape, step_size: float, effort: Effort, generator: torch.Generator
) -> Iterator[Sample]:
    """Ever more thorough runs of independent tempered populations, for as long as another might agree."""
    residual, dimension = landscape.descent.residual, landscape.descent.dimension
    particles = min(effort.chains * effort.steps // STEPS_PER_PARTICLE, KEPT_VALUES // (4 * dimension))
    size, shape = min(particles // POPULATIONS, MAX_SIZE), common_shape(landscape.peaks)
    for attempt in range(effort.attempts if size >= MIN_SIZE else 0):
        found = temper(residual, shape, POPULATIONS, size, MOVES * 2**attempt, generator)
        if landscape.complete and landscape.n_modes > 1:
            chains = Chains(residual, landscape.mixture, found.particles.flatten(0, 1), generator)
            chains.step_size = step_size
            for _ in range(FINAL_JUMPS * 2**attempt):
                chains.step()
            found = replace(found, particles=chains.xi.reshape(found.particles.shape))
        labels = landscape.labels(found.particles)
        rhat, ess = diagnose(found.particles.numpy(), shape, labels.numpy())
        # Related particles are not neighbours in the list, so only the variance between populations shows them.
        ess = min(ess, POPULATIONS / max(rhat**2 - 1 + 1 / size, 1 / size))
        doubt = _lost_mode(landscape, found, labels, generator)
        yield Sample(found.particles.numpy(), rhat, ess, found.acceptance, tempered=True, doubt=doubt)
        if _hopeless(rhat, effort.attempts - attempt - 1):
            return


def _lost_mode(landscape: Landscape, found: Populations, labels: Tensor, generator: torch.Generator) -> str | None:
    """Populations can agree and yet all miss a narrow mode. Importance sampling about its peak shows that."""
    log_evidence = found.log_evidence.logsumexp(dim=0) - math.log(POPULATIONS)
    weights = (landscape.log_masses(FINE_DRAWS, generator) - log_evidence).exp()
    shares = torch.bincount(labels.flatten(), minlength=landscape.n_modes) / labels.numel()
    lost = bool((weights > 2 * shares + LOST_WEIGHT).any())
    return "a narrow mode was found that the draws do not cover" if lost else None
