"""The posterior of ξ ~ N(0, I) given noisy observations of any forward map."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Array
from lightning_dlrom.uq.chains import Chains, DelayedAcceptance
from lightning_dlrom.uq.laplace import Laplace, Residual, laplace, objective
from lightning_dlrom.uq.reduced import ReducedMap

Forward = Callable[[Tensor], Any]
"""Maps a batch of ξ to predicted observations, as a tensor or an array."""

MAX_RHAT = 1.05
MIN_ESS = 100
STARTS = 6
KEPT_VALUES = 2**25


@dataclass(frozen=True)
class Likelihood:
    """values = forward(ξ) + bias + e, where e ~ N(0, diag(noise²) + covariance).

    Attributes:
        values: The observations.
        noise: The standard deviation of each.
        bias: The mean of the forward map's own error.
        covariance: The covariance of that error.
    """

    values: Array
    noise: Array
    bias: Array | float = 0.0
    covariance: Array | float = 0.0

    def residual(self, forward: Forward) -> Residual:
        """The whitened residual of a forward map."""
        factor = np.linalg.cholesky(np.diag(np.broadcast_to(self.noise, len(self.values)) ** 2) + self.covariance)
        whitening, target = torch.from_numpy(np.linalg.inv(factor).T), torch.from_numpy(self.values - self.bias)
        return lambda xi: (torch.as_tensor(forward(xi)) - target) @ whitening


@dataclass(frozen=True)
class Posterior:
    """What `infer` finds.

    Attributes:
        draws: ξ by chain and draw.
        laplace: The Gaussian about the most probable ξ.
        likelihood: What the surrogate's chains used, with its error included.
        rhat: The largest rank-normalised R-hat over the leading and the best informed directions.
        ess: The smallest bulk effective sample size over them.
        acceptance: The share of proposals accepted; with delayed acceptance, by the second stage.
    """

    draws: Array
    laplace: Laplace
    likelihood: Likelihood
    rhat: float
    ess: float
    acceptance: float

    @property
    def mixed(self) -> bool:
        """Whether the draws can be trusted as a sample of the posterior."""
        return self.rhat <= MAX_RHAT and self.ess >= MIN_ESS


def diagnose(draws: Array, reference: Laplace) -> tuple[float, float]:
    """R-hat and effective sample size by ArviZ: the worst over leading coordinates and informed directions."""
    from arviz_stats.base import array_stats

    traces = np.moveaxis(np.concatenate([draws[..., :8], draws @ reference.directions[:8].T.numpy()], axis=-1), -1, 0)
    with np.errstate(all="ignore"):  # Chains that never moved have no variance.
        rhat, ess = array_stats.rhat(traces).max(), array_stats.ess(traces).min()
    return float(np.nan_to_num(rhat, nan=1e6, posinf=1e6)), float(np.nan_to_num(ess))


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
    """The most probable ξ, a Laplace approximation, and pCN chains about it. Check `mixed` before using the draws.

    Args:
        surrogate: The cheap forward map.
        likelihood: The observations and their noise.
        dimension: Of ξ.
        true: The true forward map. If given, a few calls measure the surrogate's error, which enters the likelihood.
        exact: Correct the chains with `true` and the noise alone, by delayed acceptance.
        chains: By default 128, or 8 if `exact`.
        steps: After warm-up; by default 3000, or 300 corrected ones if `exact`, doubled until the chains mix
            or three times.
        seed: Of all randomness.
        progress: Show a bar.
    """
    attempts = 1 if steps else 4
    chains, steps = chains or (8 if exact else 128), steps or (300 if exact else 3000)
    if chains < 2 or steps < 8 or (exact and true is None):
        raise InputError(
            "Diagnostics need at least 2 chains of 8 steps, and exact sampling needs the true forward map."
        )
    generator = torch.Generator().manual_seed(seed)

    def normal(count: int) -> Tensor:
        return torch.randn(count, dimension, dtype=torch.float64, generator=generator)

    residual, starts = likelihood.residual(surrogate), normal(STARTS)
    starts[0] = 0
    modes = [laplace(residual, start) for start in starts]
    costs = objective(residual, torch.stack([mode.mean for mode in modes]))
    reference, corrected = modes[int(costs.argmin())], likelihood
    if true is not None:
        # Measured where the posterior lies: over the whole prior the error can be far larger or smaller.
        xi = reference.colour(normal(int(np.clip(2 * len(likelihood.values), 32, 200))))
        errors = (torch.as_tensor(true(xi)) - torch.as_tensor(surrogate(xi))).detach().numpy()
        corrected = replace(likelihood, bias=errors.mean(axis=0), covariance=np.atleast_2d(np.cov(errors.T)))
        residual = corrected.residual(surrogate)
        reference = laplace(residual, reference.mean)

    # Chains start at every likely mode, so that R-hat shows if they cannot pass between them.
    likely = [mode for mode, cost in zip(modes, costs, strict=True) if cost < costs.min() + 8]
    walkers = Chains(
        residual, reference, torch.cat([likely[i % len(likely)].colour(normal(1)) for i in range(chains)]), generator
    )
    walkers.warm_up(max(500, steps // 4))
    stepper: Chains | DelayedAcceptance = walkers
    if exact and true is not None:
        stepper = DelayedAcceptance(
            walkers, likelihood.residual(true), between=min(200, int(10 / walkers.step_size**2))
        )
        for _ in range(steps // 10):
            stepper.step()
    for attempt in range(attempts):
        draws, acceptance = _sample(stepper, walkers, steps * 2**attempt, progress)
        posterior = Posterior(draws, reference, corrected, *diagnose(draws, reference), acceptance)
        # Far from mixed, longer chains will not help either.
        if posterior.mixed or posterior.rhat > 1.5:
            break
    return posterior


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
    """
    narrow = reduced if exact else reduced.narrowed()
    rng, dimension = np.random.default_rng([seed, 3]), narrow.sampler.dimension
    if narrow is reduced:
        return infer(reduced.observed(matrix), likelihood, dimension, true, exact, seed=seed, **options)
    rows = torch.from_numpy(narrow.inputs(np.eye(dimension)))

    def widened(eta: Tensor) -> Tensor:
        xi = torch.from_numpy(rng.standard_normal((*eta.shape[:-1], rows.shape[1])))
        return xi.add_((eta - xi @ rows.T) @ rows)

    solver = None if true is None else lambda eta: true(widened(eta))
    found = infer(narrow.observed(matrix), likelihood, dimension, solver, seed=seed, **options)
    every = _thinning(found.draws.shape[1], len(found.draws) * rows.shape[1])
    reference = replace(found.laplace, mean=found.laplace.mean @ rows, directions=found.laplace.directions @ rows)
    return replace(found, draws=widened(torch.from_numpy(found.draws[:, ::every])).numpy(), laplace=reference)


def _thinning(steps: int, values: int) -> int:
    """Steps between kept draws, each of which has so many values over all chains."""
    return -(-steps // int(np.clip(KEPT_VALUES // values, 8, 500)))


def _sample(stepper: Chains | DelayedAcceptance, walkers: Chains, steps: int, progress: bool) -> tuple[Array, float]:
    """Thinned draws by chain, and the share of steps accepted."""
    every = _thinning(steps, walkers.white.numel())
    draws, accepted = [], torch.zeros(len(walkers.white))
    for step in tqdm(range(steps), "Sampling", disable=not progress, mininterval=0.5):
        accepted += stepper.step()
        if step % every == every - 1:
            draws.append(walkers.xi)
    return torch.stack(draws, dim=1).numpy(), float(accepted.mean() / steps)
