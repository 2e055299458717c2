"""Kernel ridge regression with a metric that is learnt from the fit's own gradients."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_dlrom.nn.kernels import BilinearKernelSum, KernelSum

METRIC_CENTRES = 1600
SEARCH_CENTRES = 1024
# Weights of the kernel's terms, for inputs and states of size about 1.
LINEAR = 0.01
BILINEAR = 0.005


@dataclass(frozen=True)
class Kernel:
    """k(x, y) = 1/√(1 + |(x − y) metric|²) + a x·y, with a ridge on its diagonal."""

    metric: Tensor
    ridge: float

    def _matrix(self, x: Tensor) -> Tensor:
        nothing = x.new_zeros(0)
        return KernelSum(self.metric, x, nothing, nothing).kernel(x).addmm_(x, x.T, alpha=LINEAR)

    def _solved(self, matrix: Tensor, x: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        weights = torch.cholesky_solve(targets, cholesky(matrix, self.ridge))
        return weights, LINEAR * x.T @ weights

    def fit(self, x: Tensor, targets: Tensor) -> KernelSum:
        """The regression of targets on rows x."""
        return KernelSum(self.metric, x, *self._solved(self._matrix(x), x, targets))

    def refit(self, guess: KernelSum, x: Tensor, states: Tensor, targets: Tensor) -> BilinearKernelSum:
        """The regression with products of x and the states as well, given the `fit` of those states."""
        points = x @ self.metric
        scaled = states * (BILINEAR / (_spread(points) * _spread(states)) ** 2)
        matrix = self._matrix(x).addcmul_(points @ points.T, states @ scaled.T)
        return BilinearKernelSum(guess, x, scaled, *self._solved(matrix, x, targets))

    def left_out_error(self, x: Tensor, targets: Tensor) -> float:
        """The mean error at each row when all the others are fitted."""
        inverse = torch.cholesky_inverse(cholesky(self._matrix(x), self.ridge))
        return float(((inverse @ targets).norm(dim=1) / inverse.diagonal()).mean().nan_to_num(torch.inf))


def cholesky(matrix: Tensor, ridge: Tensor | float) -> Tensor:
    """The factor of a kernel matrix plus a ridge, and as little more as round-off demands. The matrix is changed."""
    diagonal = matrix.diagonal().clone()
    for floor in (1e-14, 1e-12, 1e-10, 1e-8, 1e-4):
        matrix.diagonal().copy_(diagonal + ridge + floor * diagonal.mean())
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if not failed:
            break
    return factor


def tuned(x: Tensor, targets: Tensor) -> Kernel:
    """A kernel that is short along the directions in which the targets bend, and long in the others."""
    x, targets = x[:METRIC_CENTRES], targets[:METRIC_CENTRES]
    first = Kernel(torch.eye(x.shape[1]).to(x) * (0.2 / _spread(x)), 1e-9)
    metric = _bending(first.fit(x, targets), x)
    second = Kernel(metric * (0.15 / _spread(x @ metric)), 1e-9)
    return _descended(second, x[:SEARCH_CENTRES], targets[:SEARCH_CENTRES])


def _spread(rows: Tensor) -> float:
    return float(rows.var(dim=0, correction=0).sum().sqrt()) or 1.0


def _bending(fit: KernelSum, x: Tensor) -> Tensor:
    """A power of the covariance of the fit's gradients over its centres x.

    This is the average gradient outer product (Radhakrishnan et al., Science 2024), without the mean gradient,
    which the kernel's linear term follows anyway. Random mixtures of the outputs stand in for whole Jacobians.
    """
    points, slopes, generator = x @ fit.metric, fit.kernel(x) ** 3, torch.Generator().manual_seed(0)
    mean = fit.weights.T @ (slopes.sum(dim=1, keepdim=True) * points - slopes @ points) / len(x)
    covariance = x.new_zeros(fit.metric.shape)
    for _ in range(4):
        mixtures = torch.randn(fit.weights.shape, generator=generator, dtype=x.dtype)
        pulls = (mixtures @ fit.weights.T).mul_(slopes)
        gradients = (pulls @ points - pulls.sum(dim=1, keepdim=True) * points - mixtures @ mean) @ fit.metric.T
        covariance += gradients.T @ gradients
    values, vectors = torch.linalg.eigh(covariance)
    return vectors * values.clamp_min(1e-12 * values[-1]) ** 0.3 if values[-1] > 0 else fit.metric


def _descended(kernel: Kernel, x: Tensor, targets: Tensor) -> Kernel:
    """Change the length and then the ridge by steps, as long as that lowers the leave-one-out error."""
    lowest = kernel.left_out_error(x, targets)
    for longer, stiffer in ((1.0, 30.0), (2.0, 1.0)):
        for sign in (1, -1):
            start = kernel
            for _ in range(6):
                trial = Kernel(kernel.metric / longer**sign, kernel.ridge * stiffer**sign)
                if not (error := trial.left_out_error(x, targets)) < 0.995 * lowest:
                    break
                kernel, lowest = trial, error
            if kernel is not start:
                break
    return kernel
