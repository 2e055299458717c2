"""The three-term loss of a DL-ROM."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_dlrom.errors import InputError
from lightning_dlrom.nn.networks import Networks

# Added under a root, it keeps the gradient finite at an exact fit.
TINY = 1e-24


@dataclass(frozen=True)
class Scales:
    """Turns errors into terms of the loss.

    Attributes:
        relative: Multiplies ‖e‖ / ‖u‖.
        squared: Multiplies ‖e‖².
        least_norm: The floor under ‖u‖.
    """

    relative: float
    squared: float
    least_norm: float

    def term(self, squared_errors: Tensor, norms: Tensor, relative: bool) -> Tensor:
        """The mean of one term over a batch, from ‖e‖² and ‖u‖ of each sample."""
        if not relative:
            return self.squared * squared_errors.mean()
        factors = (self.relative / len(norms)) / norms.clamp_min(self.least_norm)
        return torch.dot((squared_errors + TINY).sqrt(), factors)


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
        relative_latent: Whether the third is |Ψ′(u) − φ(μ)| / |Ψ′(u)|, with the same floor. Some reduced maps, such
            as a local map, predict a whole solution and then encode it. For those the third term is that
            solution's error, relative if the first term is, and this option has no effect.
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

    def weights(self, stage: int) -> tuple[float, float, float]:
        """(α₁, α₂, α₃); with `two_stage`, in stage 1 or 2."""
        if not self.two_stage:
            return self.rom, self.autoencoder, self.latent
        return (0.0, self.autoencoder, 0.0) if stage == 1 else (0.0, 0.0, self.latent)

    @property
    def trains_reduced_map(self) -> bool:
        """Whether any term holds φ."""
        return bool(self.rom or self.latent)

    def scales(self, norm: float, deviation: float, unit: float) -> Scales:
        """The constants of the terms for one set.

        Args:
            norm: The mean of ‖u‖, in the norm that errors will be in.
            deviation: The mean of ‖u − ū‖, likewise.
            unit: What 1 in that norm is in the mass norm.
        """
        size = norm or 1.0
        spread = deviation if deviation > 1e-12 * size else size  # Constant solutions have no spread.
        if self.scaled:
            return Scales(size / spread, spread**-2, self.floor * size)
        return Scales(1.0, float(unit) ** 2, self.floor * size)

    def total(
        self, networks: Networks, batch: Any, squared: tuple[Tensor, ...], scales: Scales, stage: int = 1
    ) -> Tensor:
        """The three terms together.

        Args:
            networks: They say how the third term is taken.
            batch: `Encoded` snapshots.
            squared: ‖u − Ψ(φ(μ))‖², ‖u − Ψ(Ψ′(u))‖² and the reduced map's squared mismatch, for each sample.
            scales: Of the set.
            stage: 1 or 2, with `two_stage`.
        """
        (rom, autoencoder, mismatch), norms, alphas = squared, batch.sizes[:, 0], self.weights(stage)

        def of_codes(squared: Tensor) -> Tensor:
            return self.latent_term(squared, networks.encoder(batch.y) if self.relative_latent else None)

        def of_fields(squared: Tensor) -> Tensor:
            return scales.term(squared + batch.outside, norms, self.relative_rom)

        with torch.autocast(norms.device.type, enabled=False):
            return (
                alphas[0] * scales.term(rom, norms, self.relative_rom)
                + alphas[1] * scales.term(autoencoder, norms, self.relative_autoencoder)
                + alphas[2] * networks.third_term(mismatch, of_codes, of_fields)
            )

    def latent_term(self, mismatch: Tensor, codes: Tensor | None) -> Tensor:
        """The mean third term from |Ψ′(u) − φ(μ)|² of each sample; relative to the codes Ψ′(u), if they are given."""
        if codes is None:
            return mismatch.mean()
        sizes = codes.detach().flatten(1).norm(dim=1)
        return ((mismatch + TINY).sqrt() / sizes.clamp_min(self.floor * sizes.mean() + TINY**0.5)).mean()
