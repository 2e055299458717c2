"""Kernel ridge regression, which is also the mean of a Gaussian process. `kernel_tuning` chooses its kernel."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_dlrom.nn.kernels import BilinearKernelSum, IteratedKernelSum, KernelSum, Warp

# Weights of the kernel's linear and bilinear terms, for inputs and states of size about 1. Set on Darcy's
# validation split.
LINEAR = 0.01
BILINEAR = 0.005
# Shares of the diagonal that are added, in turn, until round-off lets the factorisation through.
JITTERS = (1e-14, 1e-12, 1e-10, 1e-8, 1e-4)


@dataclass(frozen=True)
class Kernel:
    """k(x, y) = ρ(|(w(x) − w(y)) metric|) + linear · x·y + constant.

    The regression of targets t on rows X is x ↦ k(x, X) (k(X, X) + ridge · I)⁻¹ t. All is in float64.

    Attributes:
        metric: A square matrix.
        ridge: The variance of the targets' noise.
        profile: ρ, one of `nn.kernels.PROFILES`.
        warp: w, if it is not the identity.
        linear: The weight of the linear term.
        constant: The constant term.
        bilinear: The weight of the term that `fit_bilinear` adds. Above the usual one, its guess is iterated.
    """

    metric: Tensor
    ridge: Tensor | float
    profile: str = "inverse multiquadric"
    warp: Warp | None = None
    linear: Tensor | float = LINEAR
    constant: Tensor | float | None = None
    bilinear: float = BILINEAR

    def matrix(self, x: Tensor) -> Tensor:
        """k between each pair of rows, without the ridge."""
        nothing = x.new_zeros(0)
        radial = KernelSum(self.metric, x, nothing, nothing, None, self.profile, self.warp).kernel(x)
        if self.constant is None:
            return radial.addmm_(self.linear * x, x.T)
        return torch.addmm(radial + self.constant, self.linear * x, x.T)

    def fit(self, x: Tensor, targets: Tensor) -> KernelSum:
        """The regression of targets on rows x, as a layer."""
        return self.predictor(x, torch.cholesky_solve(targets, cholesky(self.matrix(x), self.ridge)))

    def predictor(self, centres: Tensor, weights: Tensor) -> KernelSum:
        """The layer x ↦ k(x, centres) · weights."""
        bias = None if self.constant is None else self.constant * weights.sum(dim=0)
        return KernelSum(
            self.metric, centres, weights, self.linear * centres.T @ weights, bias, self.profile, self.warp
        )

    def fit_bilinear(self, guess: KernelSum, x: Tensor, states: Tensor, targets: Tensor) -> BilinearKernelSum:
        """The regression with products of x and the states as well, given `guess`, the `fit` of those states."""
        points = x @ self.metric
        scaled = states * (self.bilinear / (spread(points) * spread(states)) ** 2)
        matrix = self.matrix(x).addcmul_(points @ points.T, states @ scaled.T)
        layer = BilinearKernelSum
        if self.bilinear > BILINEAR:
            layer, targets = IteratedKernelSum, torch.cat([targets, states], dim=1)
        weights = torch.cholesky_solve(targets, cholesky(matrix, self.ridge))
        return layer(guess, x, scaled, weights, self.linear * x.T @ weights)

    def shares(self, x: Tensor, queries: Tensor) -> Tensor:
        """The matrix S for which S t is the regression of any targets t at some queries, taken about their mean."""
        matrix, count = self.matrix(torch.cat([x, queries])), len(x)
        shares = torch.cholesky_solve(matrix[:count, count:], cholesky(matrix[:count, :count], self.ridge)).T
        return shares + (1 - shares.sum(dim=1, keepdim=True)) / count

    def left_out_residuals(self, x: Tensor, targets: Tensor) -> Tensor:
        """What the regression on all other rows misses at each row: (K⁻¹t)ᵢ / (K⁻¹)ᵢᵢ (Rippa 1999)."""
        factor = cholesky(self.matrix(x), self.ridge)
        return torch.cholesky_solve(targets, factor) / torch.cholesky_inverse(factor).diagonal()[:, None]


def cholesky(matrix: Tensor, ridge: Tensor | float) -> Tensor:
    """The factor of a kernel matrix plus a ridge, and as little more as round-off demands. The matrix is changed."""
    diagonal = matrix.diagonal().clone()
    for jitter in JITTERS:
        matrix.diagonal().copy_(diagonal + ridge + jitter * diagonal.mean())
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if not failed:
            break
    return factor


def spread(rows: Tensor) -> float:
    """The root mean square distance of rows from their mean, or 1 if they are all the same."""
    return float(rows.var(dim=0, correction=0).sum().sqrt()) or 1.0
