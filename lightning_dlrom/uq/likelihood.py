"""Observations with Gaussian noise, and what a value of ξ ~ N(0, I) costs given them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_dlrom.spaces import Array

Forward = Callable[[Tensor], Any]
"""Maps a batch of ξ to predicted observations, as a tensor or an array."""

Residual = Callable[[Tensor], Tensor]
"""Maps a batch of ξ to whitened residuals r, so that the negative log-likelihood is |r|² / 2."""

# A forward map gets about 8 MB of ξ at a time, but no fewer rows than the default chains, and no more than pay.
BLOCK_VALUES = 2**20
MIN_BLOCK, MAX_BLOCK = 128, 2048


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

    def whitening(self) -> Tensor:
        """The matrix W for which the rows eW are standard normal."""
        factor = np.linalg.cholesky(np.diag(np.broadcast_to(self.noise, len(self.values)) ** 2) + self.covariance)
        return torch.from_numpy(np.linalg.inv(factor).T)

    def residual(self, forward: Forward) -> Residual:
        """The whitened residual of a forward map."""
        whitening, target = self.whitening().double(), torch.from_numpy(self.values - self.bias).double()
        return lambda xi: (torch.as_tensor(forward(xi)) - target) @ whitening


def block_size(dimension: int) -> int:
    """How many rows of ξ to evaluate at a time."""
    return min(max(BLOCK_VALUES // dimension, MIN_BLOCK), MAX_BLOCK)


def in_blocks(function: Callable[[Tensor], Tensor], xi: Tensor) -> Tensor:
    """function(ξ) without gradients, a block of rows at a time."""
    size = block_size(xi.shape[1])
    with torch.no_grad():
        return function(xi) if len(xi) <= size else torch.cat([function(block) for block in xi.split(size)])


def misfit(residual: Residual, xi: Tensor) -> Tensor:
    """The negative log-likelihood |r|² / 2 of each row; infinite where the map gives NaN."""
    return (in_blocks(residual, xi).square().sum(dim=1) / 2).nan_to_num(torch.inf, torch.inf)


def objective(residual: Residual, xi: Tensor) -> Tensor:
    """The negative log-posterior (|r|² + |ξ|²) / 2 of each row, up to a constant."""
    return misfit(residual, xi) + xi.square().sum(dim=1) / 2


def normal(count: int, dimension: int, generator: torch.Generator) -> Tensor:
    """Rows of ξ from the prior. They are drawn in float32, which is several times quicker."""
    return torch.randn(count, dimension, generator=generator, dtype=torch.float32).double()


def uniform(count: int, generator: torch.Generator) -> Tensor:
    """Numbers between 0 and 1."""
    return torch.rand(count, dtype=torch.float64, generator=generator)
