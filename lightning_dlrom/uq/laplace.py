"""The most probable ξ ~ N(0, I) given observations, and the Gaussian that fits the posterior there."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Residual = Callable[[Tensor], Tensor]
"""Maps a batch of ξ to whitened residuals r, so that the negative log-likelihood is |r|² / 2."""


@dataclass(frozen=True)
class Laplace:
    """N(mean, C), where C⁻¹ = I + Σ precisionsᵢ vᵢvᵢᵀ for the orthonormal `directions` vᵢ that the data inform."""

    mean: Tensor
    directions: Tensor
    precisions: Tensor

    @classmethod
    def prior(cls, dimension: int) -> "Laplace":
        """N(0, I)."""
        zero = torch.zeros(dimension, dtype=torch.float64)
        return cls(zero, zero.new_zeros(0, dimension), zero[:0])

    def _scaled(self, x: Tensor, power: float) -> Tensor:
        return torch.addmm(x, (x @ self.directions.T) * ((1 + self.precisions) ** power - 1), self.directions)

    def colour(self, white: Tensor) -> Tensor:
        """Standard normal rows to samples."""
        return self.mean + self._scaled(white, -0.5)

    def whiten(self, xi: Tensor) -> Tensor:
        """The inverse of `colour`."""
        return self._scaled(xi - self.mean, 0.5)


def jacobian(residual: Residual, xi: Tensor) -> Tensor:
    """At one ξ: by autograd, or by central differences if the map is not differentiable torch."""
    probe = residual(xi[None].clone().requires_grad_())
    if probe.requires_grad:
        copies = xi.repeat(probe.shape[1], 1).requires_grad_()
        return torch.autograd.grad(residual(copies).trace(), copies)[0]
    steps = 1e-4 * torch.eye(len(xi), dtype=xi.dtype)
    return ((residual(xi + steps) - residual(xi - steps)) / 2e-4).T


def objective(residual: Residual, xi: Tensor) -> Tensor:
    """The negative log-posterior of each row, up to a constant."""
    with torch.no_grad():
        return ((residual(xi).square().sum(dim=1) + xi.square().sum(dim=1)) / 2).nan_to_num(torch.inf, torch.inf)


def laplace(residual: Residual, start: Tensor, iterations: int = 60) -> Laplace:
    """Gauss-Newton with a line search from `start`, and the Gauss-Newton Hessian where it ends."""
    xi, lengths = start, torch.cat([0.5 ** torch.arange(14.0), torch.zeros(1)]).to(start)[:, None]
    for _ in range(iterations):
        left, values, directions = torch.linalg.svd(jacobian(residual, xi), full_matrices=False)
        with torch.no_grad():
            linearised = values * (directions @ xi) - left.T @ residual(xi[None])[0]
        trials = xi + lengths * ((linearised * values / (1 + values**2)) @ directions - xi)
        costs = objective(residual, trials)
        xi = trials[costs.argmin()]
        if costs[-1] - costs.min() < 1e-5:
            break
    informed = values > 1e-2
    return Laplace(xi, directions[informed], values[informed] ** 2)
