"""The predictor of Gaussian process regression."""

import torch
from torch import Tensor, nn

FAMILIES = ("squared exponential", "Matérn 5/2", "Matérn 3/2")


class GaussianProcess(nn.Module):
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


def _asinh(x: Tensor) -> Tensor:
    # ONNX Runtime has no asinh in float64.
    sign = torch.where(x < 0, -1.0, 1.0).to(x.dtype)
    return sign * (sign * x + (x * x + 1).sqrt()).log()
