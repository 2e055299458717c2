"""The three networks of a DL-ROM, with the fixed maps around them."""

from typing import Any

import torch
from torch import Tensor, nn


class Codec(nn.Module):
    """Fixed maps between flat fields in physical units and what the networks work on.

    Args:
        reader: μ to the reduced map's input.
        packer: u to the encoder's input y.
        writer: y back to u.
        weights: Errors in y have the norm ‖weights · e‖.
        offset: If y holds orthonormal coefficients of u − offset, that offset; None in full space.
    """

    weights: Tensor
    offset: Tensor | None

    def __init__(self, reader: nn.Module, packer: nn.Module, writer: nn.Module, weights: Any, offset: Any) -> None:
        super().__init__()
        self.reader, self.packer, self.writer = reader, packer, writer
        self.register_buffer("weights", torch.tensor(weights, dtype=torch.float64))
        self.register_buffer("offset", None if offset is None else torch.tensor(offset, dtype=torch.float64))


class Networks(nn.Module):
    """Encoder Ψ′, decoder Ψ and reduced map φ.

    Args:
        encoder: y to n numbers.
        decoder: n numbers to y.
        reduced_map: The input to n numbers; or, if `through_encoder`, to y, and the encoder follows it.
        squared_norm: The squared norm of each y.
        latent_dim: n.
        through_encoder: See `reduced_map`.
    """

    def __init__(
        self,
        encoder: nn.Module,
        decoder: nn.Module,
        reduced_map: nn.Module,
        squared_norm: nn.Module,
        latent_dim: int,
        through_encoder: bool = False,
    ) -> None:
        super().__init__()
        self.encoder, self.decoder, self.reduced_map = encoder, decoder, reduced_map
        self.squared_norm, self.latent_dim, self.through_encoder = squared_norm, latent_dim, through_encoder

    @property
    def phi(self) -> nn.Module:
        """All of φ: the input to n numbers."""
        return nn.Sequential(self.reduced_map, self.encoder) if self.through_encoder else self.reduced_map

    def forward(self, mu: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """‖y − Ψ(φ(μ))‖², ‖y − Ψ(Ψ′(y))‖² and |Ψ′(y) − φ(μ)|² of each sample.

        If the encoder follows the reduced map, the last is taken before it, in the norm of y.
        """
        count, target, mapped = len(y), y.flatten(1), self.reduced_map(mu)
        if self.through_encoder:
            codes = self.encoder(torch.cat([mapped, y]))
            mismatch = self.squared_norm(mapped - y)
        else:
            code = self.encoder(y)
            codes = torch.cat([mapped, code])
            mismatch = (mapped - code).flatten(1).to(y.dtype).square().sum(dim=1)
        # One call of the decoder serves both terms.
        errors = self.squared_norm(self.decoder(codes).flatten(1) - target.repeat(2, 1))
        return errors[:count], errors[count:], mismatch
