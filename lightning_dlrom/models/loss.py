"""The three-term loss of a DL-ROM."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Array


@dataclass(frozen=True)
class Loss:
    """α₁‖u − Ψ(φ(μ))‖² + α₂‖u − Ψ(Ψ′(u))‖² + α₃|Ψ′(u) − φ(μ)|², in the mass norm.

    A relative term is ‖e‖ / max(‖u‖, floor · mean ‖u‖) in place of ‖e‖².

    Args:
        rom: α₁.
        autoencoder: α₂.
        latent: α₃.
        relative_rom: Whether the first term is relative.
        relative_autoencoder: Whether the second term is relative.
        relative_latent: Whether the third is |Ψ′(u) − φ(μ)| / |Ψ′(u)|, with the same floor. Where φ ends in the
            encoder, as a local map does, the third term is taken before the encoder and is like the first.
        floor: Keeps a relative term finite where u vanishes.
        scaled: Measure the first two terms against mean ‖u − ū‖, so that the weights mean the same in any
            units and under any offset. If False they are as printed above.
        two_stage: If above 0, the share of training that fits only the autoencoder (α₁ = α₃ = 0); the rest
            fits only the reduced map (α₁ = α₂ = 0).
    """

    rom: float = 1.0
    autoencoder: float = 1.0
    latent: float = 1.0
    relative_rom: bool = True
    relative_autoencoder: bool = True
    relative_latent: bool = False
    floor: float = 0.05
    scaled: bool = True
    two_stage: float = 0.0

    def __post_init__(self) -> None:
        weights = self.rom, self.autoencoder, self.latent
        if not (min(weights) >= 0 and max(weights) > 0 and self.floor > 0 and 0 <= self.two_stage < 1):
            raise InputError(
                "Loss weights must not be negative or all zero, the floor must be positive, and "
                f"two_stage in [0, 1): {self}."
            )

    def weights(self, progress: float) -> tuple[float, float, float]:
        """(α₁, α₂, α₃) once a share of the training is done."""
        if not self.two_stage:
            return self.rom, self.autoencoder, self.latent
        return (0.0, self.autoencoder, 0.0) if progress < self.two_stage else (0.0, 0.0, self.latent)

    def factors(self, norms: Array, deviations: Array, unit: float) -> Array:
        """What multiplies ‖e‖ (column 0) and ‖e‖² (column 1) of each sample.

        Args:
            norms: ‖u‖ of each sample, in the norm that errors will be in.
            deviations: ‖u − ū‖, likewise.
            unit: What 1 in that norm is in the mass norm.
        """
        size = norms.mean() or 1.0
        spread = deviations.mean() if deviations.mean() > 1e-12 * size else size
        relative = (size / spread if self.scaled else 1.0) / np.maximum(norms, self.floor * size)
        return np.column_stack([relative, np.full_like(norms, spread**-2 if self.scaled else unit**2)])

    @staticmethod
    def term(squared: Tensor, factors: Tensor, relative: bool) -> Tensor:
        """The mean of one term over a batch, from ‖e‖² of each sample."""
        # The tiny addend keeps the gradient of the root finite at an exact fit.
        values = (squared + 1e-24).sqrt() if relative else squared
        return torch.dot(values, factors[:, 0 if relative else 1]) / len(values)
