"""The surrogate's own error, measured by true solves at every mode, and taken out of the likelihood."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from scipy.stats.qmc import MultivariateNormalQMC
from torch import Tensor

from lightning_dlrom.errors import SolverError
from lightning_dlrom.uq.descent import SAME_PEAK, Descent, Peak, centres, distinct
from lightning_dlrom.uq.laplace import Laplace
from lightning_dlrom.uq.likelihood import Forward, Likelihood, in_blocks, normal
from lightning_dlrom.uq.modes import NEGLIGIBLE_LOG, affordable_starts, common_shape, first_peaks, likely

# Solves at a mode: two for each reading, to estimate a covariance, within these limits; for so many modes at most.
MIN_SOLVES, MAX_SOLVES, MAX_MODES = 32, 200, 4
# If the data inform few directions, the error is measured over the whole prior too: two points along each of them.
PRIOR_SOLVES, FEW_DIRECTIONS = 32, 5
# So many peaks are followed, at one solve each a round. A round cuts the distance left by the error in the slopes.
MAX_FOLLOWED, FOLLOWING_ROUNDS = 32, 6
# Smoothing to try, in units of the kernel between nearest neighbours: from interpolation to little more than a mean.
NUGGETS = (1e-6, 0.1, 1.0, 10.0)
# How much more than the others the informed directions count in a distance: from alike to nearly alone.
EMPHASES = (1.0, 1e2, 1e4)
# Errors at new draws may exceed those expected threefold, as a covariance from 2m samples alone makes them twofold;
# and by a χ² that shifts the posterior by a third of its spread at most.
MAX_EXCESS, HARMLESS_CHI2 = 3.0, 0.1


class _Regression:
    """x ↦ c − Σ wᵢ |x − xᵢ|^1.5, where (K + nugget · I) w + c = values and Σw = 0.

    This kernel has no length scale, so it serves both within a narrow mode and between far ones.

    Args:
        metric: Distances are in its standard deviations.
        points: The xᵢ.
        values: One row for each.
        nugget: In units of the kernel between nearest neighbours.

    Attributes:
        left_out: The error at each point of the fit without it: wᵢ / (A⁻¹)ᵢᵢ for the system's matrix A (Rippa 1999).
    """

    def __init__(self, metric: Laplace, points: Tensor, values: Tensor, nugget: float) -> None:
        self.metric, self.nodes, count = metric, metric.whiten(points), len(points)
        kernel, identity = self._kernel(self.nodes), torch.eye(count, dtype=torch.float64)
        # The nearest point to each is itself, so take the second.
        nearest = float((-kernel).kthvalue(min(2, count), dim=1).values.median())
        system = torch.ones(count + 1, count + 1, dtype=torch.float64)
        system[:count, :count], system[count, count] = kernel + nugget * nearest * identity, 0
        inverse, mean = torch.linalg.inv(system), values.mean(dim=0)
        solution = inverse[:, :count] @ (values - mean)
        self.weights, self.constant = solution[:count], solution[count] + mean
        self.left_out = self.weights / inverse.diagonal()[:count, None]

    def _kernel(self, x: Tensor) -> Tensor:
        lengths = x.square().sum(dim=1, keepdim=True) + self.nodes.square().sum(dim=1)
        squares = torch.addmm(lengths, x, self.nodes.T, alpha=-2)
        distances = squares.clamp_min(torch.finfo(x.dtype).tiny).sqrt()  # At zero the root has no gradient.
        return -distances * distances.sqrt()

    def __call__(self, xi: Tensor) -> Tensor:
        return torch.addmm(self.constant, self._kernel(self.metric.whiten(xi)), self.weights)


class Discrepancy:
    """A model of true(ξ) − surrogate(ξ): a kernel regression through the solves, and Gaussian noise for the rest.

    Args:
        surrogate: The cheap forward map.
        true: The true one.
        likelihood: The observations and their noise.
        margin: A factor on the covariance.

    Attributes:
        likelihood: With the error's mean and the covariance of what the regression leaves, for `corrected`.
    """

    def __init__(self, surrogate: Forward, true: Forward, likelihood: Likelihood, margin: float = 1.0) -> None:
        self.surrogate, self.true, self.likelihood = surrogate, true, replace(likelihood, bias=0.0, covariance=0.0)
        self.margin = margin
        self.solves_per_mode = int(np.clip(2 * len(likelihood.values), MIN_SOLVES, MAX_SOLVES))
        self._by_noise = self.likelihood.whitening().double()
        self._bias = torch.zeros(len(likelihood.values), dtype=torch.float64)
        self._regression: _Regression
        self._solved: list[tuple[Tensor, Tensor]] = []

    def corrected(self, xi: Tensor) -> Tensor:
        """The surrogate's predictions plus their error, less the bias that `likelihood` holds."""
        return torch.as_tensor(self.surrogate(xi)) + self._regression(xi) - self._bias

    def measure_at_peaks(self, descent: Descent, generator: torch.Generator) -> tuple[Descent, list[Peak]]:
        """Find the peaks, follow each to where the true map has it, and measure the error around the likely ones.

        A peak that fits the readings badly is followed too, since that may be the surrogate's fault.

        Returns:
            The descent on the corrected posterior, and its peaks.
        """
        descent, peaks = self._measure_over_prior(descent, first_peaks(descent, generator), generator)
        # No fit to the readings makes up for a place that the prior rules out.
        reach = peaks[0].cost + NEGLIGIBLE_LOG
        peaks = [peak for peak in peaks if peak.laplace.mean.square().sum() / 2 < reach]
        most = min(MAX_FOLLOWED, affordable_starts(descent))
        for _ in range(FOLLOWING_ROUNDS):
            if not (moved := [peak for peak in peaks[:most] if not self._solved_at(peak)]):
                break
            self._try_solves(centres(moved))
            descent = self._interpolate(descent, common_shape(peaks))
            peaks = descent.refined(peaks)
        around = likely(peaks)
        count = self.solves_per_mode * min(len(around), MAX_MODES)
        white = normal(count, descent.dimension, generator).tensor_split(min(len(around), count))
        cloud = torch.cat([peak.laplace.colour(rows) for peak, rows in zip(around, white, strict=False)])
        return self.measure_at_draws(descent, peaks, cloud)

    def _measure_over_prior(
        self, descent: Descent, peaks: list[Peak], generator: torch.Generator
    ) -> tuple[Descent, list[Peak]]:
        """Look for modes of which the surrogate has no trace, where a few solves can cover the prior."""
        shape = common_shape(peaks)
        # The data say more than the prior along these.
        informed = shape.directions[shape.precisions > 1]
        if not 0 < len(informed) <= FEW_DIRECTIONS:
            return descent, peaks
        self._try_solves(_spread_along(informed, generator))
        metric = Laplace(shape.mean, informed, informed.new_full((len(informed),), EMPHASES[-1]))
        descent = self._interpolate(descent, metric)
        return descent, distinct(descent.refined(peaks) + first_peaks(descent, generator))

    def holds_at(self, draws: Tensor) -> bool:
        """Solve at these draws of the posterior. Are the errors there as small as the likelihood expects?"""
        self._solve(draws)
        xi, errors = self._solved[-1]
        whitening = self.likelihood.whitening()
        expected = (torch.as_tensor(self.likelihood.covariance) * (whitening @ whitening.T)).sum()
        chi2 = ((errors - self._regression(xi)) @ whitening).square().sum(dim=1).mean()
        return bool(chi2 <= MAX_EXCESS * expected + HARMLESS_CHI2)

    def measure_at_draws(self, descent: Descent, peaks: list[Peak], draws: Tensor) -> tuple[Descent, list[Peak]]:
        """Solve at these draws, and fit the regression that best predicts each of them from all other solves.

        Returns:
            The descent on the corrected posterior, and where it moves the peaks.
        """
        count, shape = self._solve(draws), common_shape(peaks)
        xi, errors = self._all_solves()
        # In these metrics modes are far apart, however many directions the data leave free.
        metrics = [replace(shape, precisions=emphasis * shape.precisions) for emphasis in EMPHASES]
        fits = [_Regression(metric, xi, errors, nugget) for metric in metrics for nugget in NUGGETS]
        self._regression = min(fits, key=lambda fit: float((fit.left_out[-count:] @ self._by_noise).square().sum()))
        self._bias, left = errors[-count:].mean(dim=0), self._regression.left_out[-count:]
        covariance = self.margin * left.T @ left / count
        self.likelihood = replace(self.likelihood, bias=self._bias.numpy(), covariance=covariance.numpy())
        descent = replace(descent, residual=self.likelihood.residual(self.corrected))
        return descent, descent.refined(peaks)

    def _interpolate(self, descent: Descent, metric: Laplace) -> Descent:
        """The descent on the posterior whose map passes through all solves so far."""
        if not self._solved:
            return descent
        self._regression = _Regression(metric, *self._all_solves(), NUGGETS[0])
        return replace(descent, residual=self.likelihood.residual(self.corrected))

    def _all_solves(self) -> tuple[Tensor, Tensor]:
        return torch.cat([xi for xi, _ in self._solved]), torch.cat([errors for _, errors in self._solved])

    def _cheap(self, xi: Tensor) -> Tensor:
        return in_blocks(lambda rows: torch.as_tensor(self.surrogate(rows)).double(), xi)

    def _solve(self, xi: Tensor) -> int:
        """Record the errors at these rows. Returns how many are finite."""
        xi = xi.unique(dim=0)
        errors = torch.as_tensor(self.true(xi)).detach() - self._cheap(xi)
        finite = errors.isfinite().all(dim=1)
        if not finite.any():
            raise SolverError("The true forward map is not finite where the surrogate's posterior lies.")
        self._solved.append((xi[finite], errors[finite]))
        return int(finite.sum())

    def _try_solves(self, xi: Tensor) -> None:
        """Record the errors at rows that may lie far from the posterior, where the solver is allowed to fail."""
        try:
            self._solve(xi)
        except SolverError:
            for row in xi.split(1):
                with suppress(SolverError):
                    self._solve(row)

    def _solved_at(self, peak: Peak) -> bool:
        return any(peak.laplace.whiten(xi).norm(dim=1).min() < SAME_PEAK for xi, _ in self._solved)


def _spread_along(directions: Tensor, generator: torch.Generator) -> Tensor:
    """Points that are spread evenly over the prior along these orthonormal rows, and are zero in other directions."""
    seed = int(torch.randint(2**31, (), generator=generator))
    sobol = MultivariateNormalQMC(np.zeros(len(directions)), rng=seed)
    return torch.from_numpy(sobol.random(PRIOR_SOLVES)) @ directions
