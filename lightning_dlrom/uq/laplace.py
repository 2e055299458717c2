"""Gaussians that fit a posterior at its peaks, alone and in a mixture."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

# A direction with a smaller singular value changes the prior's variance by less than 0.01%.
MIN_SLOPE = 1e-2
# Bounds the cost of averaging many Gaussians.
MAX_AVERAGED_DIRECTIONS = 512


def jacobian(function: Callable[[Tensor], Tensor], xi: Tensor, n_outputs: int | None = None) -> Tensor:
    """∂f/∂ξ by autograd, for a torch map f of batches: one matrix for a point ξ, or one for each row of ξ."""
    rows = torch.atleast_2d(xi)
    n_outputs = n_outputs or function(rows[:1]).shape[1]
    # Copy i of a point gives the gradient of output i.
    copies = rows.repeat_interleave(n_outputs, dim=0).requires_grad_()
    values = function(copies).reshape(len(rows), n_outputs, n_outputs)
    gradients = torch.autograd.grad(values.diagonal(dim1=1, dim2=2).sum(), copies)[0]
    return gradients.reshape(*xi.shape[:-1], n_outputs, -1)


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

    @classmethod
    def at(cls, mean: Tensor, jacobian: Tensor) -> "Laplace":
        """With C⁻¹ = I + JᵀJ, the Gauss-Newton Hessian for the Jacobian J of the whitened residual."""
        _, slopes, directions = torch.linalg.svd(jacobian, full_matrices=False)
        informed = slopes > MIN_SLOPE
        return cls(mean, directions[informed], slopes[informed] ** 2)

    @classmethod
    def average(cls, parts: Sequence["Laplace"]) -> "Laplace":
        """About the first one's mean, with the mean of their precisions: narrow wherever any of them is."""
        parts = parts[: max(1, MAX_AVERAGED_DIRECTIONS // max(1, len(parts[0].precisions)))]
        roots = torch.cat([part.precisions.sqrt()[:, None] * part.directions for part in parts])
        return cls.at(parts[0].mean, roots / len(parts) ** 0.5)

    @property
    def log_volume(self) -> float:
        """log √det C."""
        return -float(self.precisions.log1p().sum()) / 2

    @cached_property
    def _shrinking(self) -> Tensor:
        return self.directions.T * ((1 + self.precisions).rsqrt() - 1)

    @cached_property
    def _stretching(self) -> Tensor:
        return self.directions.T * ((1 + self.precisions).sqrt() - 1)

    def colour(self, white: Tensor) -> Tensor:
        """Standard normal rows to samples."""
        return torch.addmm(self.mean + white, white @ self._shrinking, self.directions)

    def whiten(self, xi: Tensor) -> Tensor:
        """The inverse of `colour`."""
        shift = xi - self.mean
        return torch.addmm(shift, shift @ self._stretching, self.directions)


class Mixture:
    """q = Σₖ weightsₖ gₖ for Gaussians gₖ. Densities leave out the factor (2π)^(−d/2), as `objective` does.

    Args:
        parts: The Gaussians.
        weights: They sum to one.
    """

    def __init__(self, parts: Sequence[Laplace], weights: Tensor) -> None:
        self.parts, self.weights = parts, weights
        self._means = torch.stack([part.mean for part in parts])
        # Padded with zeros to one rank, so that all parts are evaluated in one product.
        self._precisions = pad_sequence([part.precisions for part in parts], batch_first=True)
        directions = pad_sequence([part.directions for part in parts], batch_first=True)
        self._directions = directions.flatten(0, 1)
        self._projected_means = (directions * self._means[:, None]).sum(dim=2)
        self._log_heights = weights.log() + self._precisions.log1p().sum(dim=1) / 2

    @classmethod
    def single(cls, part: Laplace) -> "Mixture":
        """One Gaussian alone."""
        return cls([part], torch.ones(1, dtype=torch.float64))

    def _projected(self, x: Tensor) -> Tensor:
        """By row, part and direction."""
        return (x @ self._directions.T).reshape(len(x), *self._precisions.shape)

    def _scaled(self, x: Tensor, which: Tensor, power: float) -> Tensor:
        chosen = which[:, None, None] == torch.arange(len(self.parts))[:, None]
        change = self._projected(x) * ((1 + self._precisions) ** power - 1) * chosen
        return torch.addmm(x, change.flatten(1), self._directions)

    def colour(self, white: Tensor, which: Tensor) -> Tensor:
        """Standard normal rows to samples, each of the part that `which` gives."""
        if len(self.parts) == 1:
            return self.parts[0].colour(white)
        return self._means[which] + self._scaled(white, which, -0.5)

    def whiten(self, xi: Tensor, which: Tensor) -> Tensor:
        """The inverse of `colour`."""
        return self._scaled(xi - self._means[which], which, 0.5)

    def log_terms(self, xi: Tensor) -> Tensor:
        """log(weightsₖ gₖ(ξ)), by row and part."""
        informed = ((self._projected(xi) - self._projected_means).square() * self._precisions).sum(dim=2)
        return self._log_heights - (torch.cdist(xi, self._means).square() + informed) / 2

    def log_density(self, xi: Tensor) -> Tensor:
        """log q of each row."""
        return self.log_terms(xi).logsumexp(dim=1)

    def choose(self, count: int, generator: torch.Generator) -> Tensor:
        """Parts at random, by their weights."""
        return torch.multinomial(self.weights, count, replacement=True, generator=generator)
