"""Recognises inputs unlike those that a surrogate was trained on."""

import torch
from torch import Tensor, nn


class Guard(nn.Module):
    """Flags an input that is far out within the training inputs' leading modes, or has energy outside them.

    Args:
        features: Maps inputs to `modes` whitened coefficients, then to random projections of the rest.
        modes: The number of coefficients.
    """

    limits: Tensor

    def __init__(self, features: nn.Module, modes: int) -> None:
        super().__init__()
        self.features, self.modes = features, modes
        self.register_buffer("limits", torch.full((3,), torch.inf))

    def scores(self, mu: Tensor) -> Tensor:
        """Squares of the largest coefficient, of their norm, and of the norm of the rest."""
        squares = self.features(mu).square()
        inside = squares[:, : self.modes]
        return torch.stack([inside.amax(dim=1), inside.sum(dim=1), squares[:, self.modes :].sum(dim=1)], dim=1)

    def forward(self, mu: Tensor) -> Tensor:
        # Written so that NaN is flagged.
        return ~(self.scores(mu) <= self.limits).all(dim=1)
