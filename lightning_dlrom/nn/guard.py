"""Recognises inputs unlike those that a surrogate was trained on."""

import torch
from torch import Tensor, nn


class Guard(nn.Module):
    """Flags an input that is far out within the training inputs' leading modes, or has energy outside them.

    Args:
        features: Maps inputs to `modes` whitened coefficients, then to random projections of the rest.
        modes: The number of coefficients.
        projections: The number of projections.
    """

    sums: Tensor
    limits: Tensor

    def __init__(self, features: nn.Module, modes: int, projections: int) -> None:
        super().__init__()
        self.features = features
        inside = torch.cat([torch.eye(modes), torch.ones(modes, 1)], dim=1)
        self.register_buffer("sums", torch.block_diag(inside, torch.ones(projections, 1)))
        self.register_buffer("limits", torch.full((modes + 2,), torch.inf))

    def scores(self, mu: Tensor) -> Tensor:
        """Squares of each coefficient, of their norm, and of the norm of the rest."""
        return self.features(mu).square() @ self.sums

    def forward(self, mu: Tensor) -> Tensor:
        # Written so that NaN is flagged.
        return ~(self.scores(mu) <= self.limits).all(dim=1)
