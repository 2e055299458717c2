"""The predictors of kernel regression."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

FAMILIES = ("squared exponential", "Matérn 5/2", "Matérn 3/2")
# Rows of a kernel matrix that are formed at once, so that a large batch needs little memory.
BLOCK_ROWS = 128


class _Float64(nn.Module):
    """Moves between devices, but stays in float64: a kernel's large weights cancel in their sum."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(lambda x: moved if (moved := fn(x)).dtype == x.dtype else x.to(moved.device), recurse)


class GaussianProcess(_Float64):
    """x ↦ k(x, centres) · weights, for k = ρ(|w(x) − w(y)|) + a·(1 + x·y), in float64.

    The warp w(x) = s · asinh(b (x − c)) / b gives each feature its own length, and can act like a logarithm.

    Args:
        family: ρ, one of `FAMILIES`.
        scales: s to start from, one for each feature.
    """

    centres: Tensor
    weights: Tensor

    def __init__(self, family: str, scales: Tensor) -> None:
        super().__init__()
        self.family = family
        self.log_scales = nn.Parameter(scales.double().log())
        self.log_bends = nn.Parameter(torch.full_like(self.log_scales, -1.5))
        self.shifts = nn.Parameter(torch.zeros_like(self.log_scales))
        self.log_linear = nn.Parameter(torch.tensor(-2.0, dtype=torch.float64))
        self.register_buffer("centres", torch.zeros(0, len(scales), dtype=torch.float64))
        self.register_buffer("weights", torch.zeros(0, 0, dtype=torch.float64))

    def _warped(self, x: Tensor) -> Tensor:
        bent = (x - self.shifts) * self.log_bends.exp()
        level = -self.shifts * self.log_bends.exp()
        return (_asinh(bent) - _asinh(level)) * (self.log_scales - self.log_bends).exp()

    def covariance(self, x: Tensor, y: Tensor) -> Tensor:
        """k for each pair of rows."""
        a, b = self._warped(x), self._warped(y)
        squared = (a.square().sum(dim=1)[:, None] + b.square().sum(dim=1) - 2 * a @ b.T).clamp_min(1e-30)
        if self.family == FAMILIES[0]:
            smooth = (-squared / 2).exp()
        else:
            r = (squared * (5 if self.family == FAMILIES[1] else 3)).sqrt()
            smooth = (1 + r + r * r / 3 if self.family == FAMILIES[1] else 1 + r) * (-r).exp()
        return smooth + self.log_linear.exp() * (1 + x @ y.T)

    def forward(self, x: Tensor) -> Tensor:
        return self.covariance(x.to(self.centres.dtype), self.centres) @ self.weights


class KernelSum(_Float64):
    """x ↦ Σᵢ weightsᵢ / √(1 + |(x − centresᵢ) metric|²) + x · linear. Entries of x beyond the metric's are ignored."""

    metric: Tensor
    slopes: Tensor
    levels: Tensor
    weights: Tensor
    linear: Tensor

    def __init__(self, metric: Tensor, centres: Tensor, weights: Tensor, linear: Tensor) -> None:
        super().__init__()
        points = centres @ metric
        expanded = {"slopes": -2 * points.T, "levels": 1 + points.square().sum(dim=1)}
        for name, tensor in {"metric": metric, **expanded, "weights": weights, "linear": linear}.items():
            self.register_buffer(name, tensor.double().contiguous())

    def kernel(self, x: Tensor) -> Tensor:
        """The inverse multiquadric between each float64 row and each centre."""
        points = x @ self.metric
        return torch.addmm(self.levels, points, self.slopes).add_(points.square().sum(dim=1, keepdim=True)).rsqrt_()

    def forward(self, x: Tensor) -> Tensor:
        if not torch.compiler.is_exporting() and len(x) > BLOCK_ROWS:
            return torch.cat([self(block) for block in x.split(BLOCK_ROWS)])
        wide = x[:, : len(self.metric)].double()
        return torch.addmm(wide @ self.linear, self.kernel(wide), self.weights).to(x.dtype)


class BilinearKernelSum(KernelSum):
    """A `KernelSum` whose kernel also has the term (x metric · centreᵢ metric) (guess(x) · stateᵢ).

    Where a PDE is linear in its solution, that solution is a bilinear function of itself and the coefficient,
    which takes fewer samples to learn than its power series. A plain sum supplies the guess at it.
    """

    guess_weights: Tensor
    guess_linear: Tensor
    states: Tensor

    def __init__(self, guess: KernelSum, centres: Tensor, states: Tensor, weights: Tensor, linear: Tensor) -> None:
        super().__init__(guess.metric, centres, weights, linear)
        self.register_buffer("guess_weights", guess.weights)
        self.register_buffer("guess_linear", guess.linear)
        self.register_buffer("states", (states.T / -2).contiguous())

    def kernel(self, x: Tensor) -> Tensor:
        plain = super().kernel(x)
        guess = torch.addmm(x @ self.guess_linear, plain, self.guess_weights)
        return plain.addcmul(x @ self.metric @ self.slopes, guess @ self.states)


class Corrected(nn.Module):
    """x ↦ share · network(x) + correction(x)."""

    def __init__(self, network: nn.Module, share: float, correction: nn.Module) -> None:
        super().__init__()
        self.network, self.share, self.correction = network, share, correction

    def around(self, network: nn.Module) -> nn.Module:
        """The same correction of another network. One with no share is left out."""
        return Corrected(network, self.share, self.correction) if self.share else self.correction

    def forward(self, x: Tensor) -> Tensor:
        return self.correction(x).add(self.network(x), alpha=self.share)


def _asinh(x: Tensor) -> Tensor:
    # ONNX Runtime has no asinh in float64.
    sign = torch.where(x < 0, -1.0, 1.0).to(x.dtype)
    return sign * (sign * x + (x * x + 1).sqrt()).log()
