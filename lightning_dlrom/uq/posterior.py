"""The posterior of ξ ~ N(0, I) given noisy observations of any forward map."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Array
from lightning_dlrom.uq.chains import ExactChains
from lightning_dlrom.uq.descent import Descent
from lightning_dlrom.uq.diagnostics import Labels, Sample
from lightning_dlrom.uq.discrepancy import MAX_MODES, Discrepancy
from lightning_dlrom.uq.laplace import Laplace
from lightning_dlrom.uq.likelihood import Forward, Likelihood, Residual, in_blocks, misfit, normal
from lightning_dlrom.uq.modes import Landscape, explore, first_peaks
from lightning_dlrom.uq.reduced import ReducedMap
from lightning_dlrom.uq.sampling import Effort, run_chains, sample, thinning

__all__ = ["Likelihood", "Mode", "Posterior", "infer", "infer_reduced"]

# A batch of 128 costs a small network little more than one sample; the exact chains spend 2400 solves.
CHAINS, STEPS = 128, 3000
EXACT_CHAINS, EXACT_STEPS = 8, 300
# The surrogate's chains then have only to supply their proposals.
PROPOSAL_STEPS = 1000
# Unless the steps are given, the work is doubled up to three times.
ATTEMPTS = 4
# R-hat compares halves of chains.
MIN_CHAINS, MIN_STEPS = 2, 8
# The model of the surrogate's error is tried on so many draws, and fitted to them if it fails, so many times.
CHECK_SOLVES, ERROR_ROUNDS = 16, 4
# Exact chains stick where proposals are too rare, so for them the error's covariance is doubled.
PROPOSAL_MARGIN = 2.0


@dataclass(frozen=True)
class Mode:
    """A part of the posterior that a valley separates from the rest.

    Attributes:
        weight: Its probability: its share of the draws.
        laplace: The Gaussian about its most probable ξ.
        misfit: χ² of the observations there.
    """

    weight: float
    laplace: Laplace
    misfit: float


@dataclass(frozen=True)
class Posterior(Sample):
    """What `infer` finds. Check `mixed` before using it.

    Attributes:
        draws: ξ by chain and draw; or by population and particle, if `tempered`.
        rhat: The largest rank-normalised R-hat over the leading and the best informed directions, and the modes.
        ess: The smallest bulk effective sample size over them.
        acceptance: The share of proposals accepted; with delayed acceptance, by the second stage.
        tempered: Whether the surrogate's posterior needed tempered populations, because its chains did not mix.
        doubt: Why the draws cannot be trusted whatever R-hat says, or None.
        laplace: The Gaussian about the most probable ξ.
        likelihood: What the surrogate's chains used, with its error included.
        modes: Those that hold draws, the heaviest first. If they are not `counted`, one stands for all.
        labels: For each draw, the place of its mode in `modes`.
        counted: False if the modes are too many to list, or the map has no gradient to find them by.
        predict: Maps a batch of ξ to the surrogate's observations, corrected by its measured error.
    """

    laplace: Laplace
    likelihood: Likelihood
    modes: list[Mode]
    labels: Labels
    counted: bool
    predict: Forward


@dataclass(frozen=True)
class _Subspace:
    """The coordinates η = ξQᵀ that a surrogate depends on, for orthonormal `rows` Q; all of ξ if there are none."""

    rows: Tensor | None = None

    def narrow(self, xi: Tensor) -> Tensor:
        return xi if self.rows is None else xi @ self.rows.T

    def widen(self, eta: Tensor, generator: torch.Generator) -> Tensor:
        """ξ with these coordinates, and drawn from the prior in the other directions."""
        if self.rows is None:
            return eta
        xi = normal(eta[..., 0].numel(), self.rows.shape[1], generator).reshape(*eta.shape[:-1], -1)
        return xi.add_((eta - self.narrow(xi)) @ self.rows)

    def lift(self, gaussian: Laplace) -> Laplace:
        if self.rows is None:
            return gaussian
        return replace(gaussian, mean=gaussian.mean @ self.rows, directions=gaussian.directions @ self.rows)


def infer(
    surrogate: Forward,
    likelihood: Likelihood,
    dimension: int,
    true: Forward | None = None,
    exact: bool = False,
    chains: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Posterior:
    """Find the posterior's modes, and draw from it with chains that jump between them, or with tempered populations.

    Args:
        surrogate: The cheap forward map, from a tensor of shape (N, dimension) to shape (N, observations).
        likelihood: The observations and their noise.
        dimension: Of ξ.
        true: The true forward map. If given, a few calls at each mode measure the surrogate's error and correct it.
        exact: Correct the draws with `true` and the noise alone, by delayed acceptance.
        chains: By default 128, or 8 if `exact`.
        steps: After warm-up; by default 3000, or 300 corrected ones if `exact`, doubled until the chains mix
            or three times.
        seed: Of all randomness.
        progress: Show a bar.

    Returns:
        The draws, the modes with their weights, and the Laplace approximations. Check `mixed` before using them.
    """
    return _infer(surrogate, likelihood, dimension, _Subspace(), true, exact, chains, steps, seed, progress)


def infer_reduced(
    reduced: ReducedMap,
    matrix: Any,
    likelihood: Likelihood,
    true: Forward | None = None,
    exact: bool = False,
    seed: int = 0,
    **options: Any,
) -> Posterior:
    """`infer` for the observations matrix · solution of a reduced map.

    In the directions of ξ that the map does not depend on, its posterior is the prior. The chains leave those out.

    Args:
        reduced: The surrogate, with the law.
        matrix: Sparse, of shape (observations, dofs).
        likelihood: The observations and their noise.
        true: As for `infer`.
        exact: As for `infer`.
        seed: Of all randomness.
        **options: `chains`, `steps` and `progress` of `infer`.

    Returns:
        The posterior of all of ξ.
    """
    narrow = reduced.narrowed()
    dimension = narrow.sampler.dimension
    subspace = _Subspace(None if narrow is reduced else torch.from_numpy(narrow.inputs(np.eye(dimension))))
    return _infer(narrow.observed(matrix), likelihood, dimension, subspace, true, exact, seed=seed, **options)


def _infer(
    surrogate: Forward,
    likelihood: Likelihood,
    dimension: int,
    subspace: _Subspace,
    true: Forward | None,
    exact: bool,
    chains: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Posterior:
    """`infer`, for a surrogate of the subspace's coordinates and a true map of all of ξ."""
    usual_chains, usual_steps = (EXACT_CHAINS, EXACT_STEPS) if exact else (CHAINS, STEPS)
    effort = Effort(chains or usual_chains, steps or usual_steps, 1 if steps else ATTEMPTS, progress)
    if effort.chains < MIN_CHAINS or effort.steps < MIN_STEPS or (exact and true is None):
        raise InputError(
            f"Diagnostics need at least {MIN_CHAINS} chains of {MIN_STEPS} steps, and exact sampling needs the true "
            "forward map."
        )
    generator = torch.Generator().manual_seed(seed)
    descent = Descent.of(likelihood.residual(surrogate), dimension)
    if true is None:
        landscape, scouts = explore(descent, first_peaks(descent, generator), generator)
        found, used, forward = sample(landscape, scouts, effort, generator), likelihood, surrogate
    else:
        margin = PROPOSAL_MARGIN if exact else 1.0
        cheap_effort = Effort(CHAINS, PROPOSAL_STEPS, ATTEMPTS, progress) if exact else effort
        error = Discrepancy(surrogate, lambda eta: true(subspace.widen(eta, generator)), likelihood, margin)
        landscape, found = _sample_corrected(descent, error, cheap_effort, generator)
        used, forward = error.likelihood, error.corrected

    if true is not None and exact and found.mixed:
        found = _sample_exactly(found, landscape, likelihood.residual(true), subspace, effort, generator)
    elif subspace.rows is not None:
        every = thinning(found.draws.shape[1], len(found.draws) * subspace.rows.shape[1])
        found = replace(found, draws=subspace.widen(torch.from_numpy(found.draws[:, ::every]), generator).numpy())

    def predict(xi: Tensor) -> Tensor:
        return in_blocks(lambda eta: torch.as_tensor(forward(eta)), subspace.narrow(xi)) + torch.as_tensor(used.bias)

    modes, labels = _weigh(landscape, torch.from_numpy(found.draws), subspace)
    best = subspace.lift(min(landscape.peaks, key=lambda peak: peak.cost).laplace)
    return Posterior(
        **vars(found),
        laplace=best,
        likelihood=used,
        modes=modes,
        labels=labels,
        counted=landscape.complete,
        predict=predict,
    )


def _some(draws: Array, count: int, generator: torch.Generator) -> Tensor:
    """So many of the draws, at random."""
    rows = torch.from_numpy(draws).flatten(0, 1)
    return rows[torch.randint(len(rows), (count,), generator=generator)]


def _sample_corrected(
    descent: Descent, error: Discrepancy, effort: Effort, generator: torch.Generator
) -> tuple[Landscape, Sample]:
    """Sample with the surrogate's error taken out, until true solves at the draws bear the model of that error out."""
    descent, peaks = error.measure_at_peaks(descent, generator)
    for rounds_left in reversed(range(ERROR_ROUNDS)):
        landscape, scouts = explore(descent, peaks, generator)
        found = sample(landscape, scouts, effort, generator)
        if not found.mixed or error.holds_at(_some(found.draws, CHECK_SOLVES, generator)):
            return landscape, found
        if rounds_left:
            count = error.solves_per_mode * min(landscape.n_modes + 1, MAX_MODES)
            descent, peaks = error.measure_at_draws(descent, landscape.found, _some(found.draws, count, generator))
    return landscape, replace(found, doubt="the surrogate's error changes too fast for a few solves to measure it")


def _sample_exactly(
    cheap: Sample,
    landscape: Landscape,
    true_residual: Residual,
    subspace: _Subspace,
    effort: Effort,
    generator: torch.Generator,
) -> Sample:
    """Draws of the true posterior, in all of ξ, with those of the surrogate's as proposals."""

    def propose(count: int) -> tuple[Tensor, Tensor]:
        eta = _some(cheap.draws, count, generator)
        xi = subspace.widen(eta, generator)
        return xi, misfit(true_residual, xi) - misfit(landscape.descent.residual, eta)

    chains, reference = ExactChains(propose, effort.chains, generator), subspace.lift(landscape.peaks[0].laplace)
    for found in run_chains(chains, effort, reference, lambda xi: landscape.labels(subspace.narrow(xi))):
        # The proposals are a finite sample themselves, so the two variances add.
        found = replace(found, ess=found.ess * cheap.ess / (found.ess + cheap.ess), tempered=cheap.tempered)
        if found.mixed:
            break
    return found


def _weigh(landscape: Landscape, draws: Tensor, subspace: _Subspace) -> tuple[list[Mode], Labels]:
    """The modes that hold draws, the heaviest first, and each draw's place among them."""
    mode_of, labels = np.zeros_like(landscape.mode_of), np.zeros(draws.shape[:2], np.int64)
    if landscape.complete and landscape.n_modes > 1:
        mode_of, labels = landscape.mode_of, landscape.labels(subspace.narrow(draws)).numpy()
    counts = np.bincount(labels.ravel())
    order, modes = np.argsort(-counts, kind="stable"), []
    for number in order[counts[order] > 0]:
        peaks = [peak for peak, mode in zip(landscape.peaks, mode_of, strict=True) if mode == number]
        top = min(peaks, key=lambda peak: peak.cost).laplace
        chi2 = 2 * float(misfit(landscape.descent.residual, top.mean[None]))
        modes.append(Mode(float(counts[number] / labels.size), subspace.lift(top), chi2))
    return modes, np.argsort(order)[labels]
