"""The three networks of a DL-ROM, with the fixed maps around them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dlrom.nn.bases import Reshape
from lightning_dlrom.nn.kernels import Corrected

Term = Callable[[Tensor], Tensor]
"""Turns a squared distance for each sample into a term of the loss."""


class Codec(nn.Module):
    """Fixed maps between flat fields in physical units and what the networks work on.

    Args:
        from_input: μ to the reduced map's input x.
        from_solution: u to the encoder's input y.
        to_solution: y back to u.
        weights: One for each dof. An error in y has the norm ‖weights · e‖ of its error e in u.
        offset: If y holds orthonormal coefficients of u − offset, that offset; None in full space.
        projection: An encoder and a decoder of y that project it on its first n entries, if it holds coefficients.
    """

    weights: Tensor
    offset: Tensor | None
    projection: nn.ModuleList | None

    def __init__(
        self,
        from_input: nn.Module,
        from_solution: nn.Module,
        to_solution: nn.Module,
        weights: Any,
        offset: Any = None,
        projection: nn.ModuleList | None = None,
    ) -> None:
        super().__init__()
        self.from_input, self.from_solution, self.to_solution = from_input, from_solution, to_solution
        self.register_buffer("weights", torch.tensor(weights, dtype=torch.float64))
        self.register_buffer("offset", None if offset is None else torch.tensor(offset, dtype=torch.float64))
        self.register_module("projection", projection)

    @classmethod
    def reshaping(cls, inputs: tuple[int, ...], outputs: tuple[int, ...], weights: Any, dtype: torch.dtype) -> "Codec":
        """For networks in full space: x and y are μ and u in the given shapes."""
        flat = Reshape((math.prod(outputs),), dtype)
        return cls(Reshape(inputs, dtype), Reshape(outputs, dtype), flat, weights)


class Networks(nn.Module):
    """Encoder Ψ′, decoder Ψ and reduced map φ.

    Args:
        encoder: y to n numbers.
        decoder: n numbers to y.
        reduced_map: x to n numbers.
        squared_norm: The squared norm of each y.
        latent_dim: n.
    """

    def __init__(
        self, encoder: nn.Module, decoder: nn.Module, reduced_map: nn.Module, squared_norm: nn.Module, latent_dim: int
    ) -> None:
        super().__init__()
        self.encoder, self.decoder, self.reduced_map = encoder, decoder, reduced_map
        self.squared_norm, self.latent_dim = squared_norm, latent_dim

    @property
    def phi(self) -> nn.Module:
        """All of φ: x to n numbers."""
        return self.reduced_map

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """‖y − Ψ(φ(x))‖², ‖y − Ψ(Ψ′(y))‖² and the reduced map's squared mismatch, for each sample."""
        codes, mismatch = self._codes(x, y)
        # One call of the decoder serves both terms.
        errors = self.squared_norm(self.decoder(codes).flatten(1) - y.flatten(1).repeat(2, 1))
        return errors[: len(y)], errors[len(y) :], mismatch

    def _codes(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """φ(x) and Ψ′(y) end to end, and the mismatch |Ψ′(y) − φ(x)|²."""
        mapped, code = self.reduced_map(x), self.encoder(y)
        return torch.cat([mapped, code]), (mapped - code).flatten(1).to(y.dtype).square().sum(dim=1)

    def third_term(self, mismatch: Tensor, of_codes: Term, of_fields: Term) -> Tensor:
        """The loss's term for the mismatch, given how distances between codes and between fields count."""
        return of_codes(mismatch)


class NetworksThroughEncoder(Networks):
    """The same for a reduced map that predicts y itself: φ = Ψ′∘(reduced map). Its mismatch is taken in y."""

    @property
    def phi(self) -> nn.Module:
        return nn.Sequential(self.reduced_map, self.encoder)

    def _codes(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        mapped = self.reduced_map(x)
        return self.encoder(torch.cat([mapped, y])), self.squared_norm(mapped - y)

    def third_term(self, mismatch: Tensor, of_codes: Term, of_fields: Term) -> Tensor:
        return of_fields(mismatch)


class Finish(nn.Module):
    """What the closed-form steps after training change in the networks.

    Args:
        projected: Whether the codec's projection replaces the trained autoencoder.
        kernel: If given, φ becomes share · φ + kernel.
        share: See `kernel`.
    """

    kernel: nn.Module | None

    def __init__(self, projected: bool = False, kernel: nn.Module | None = None, share: float = 1.0) -> None:
        super().__init__()
        self.projected, self.share = projected, share
        self.register_module("kernel", kernel)

    def applied_to(self, networks: Networks, codec: Codec) -> Networks:
        """The finished networks. They share their weights with the trained ones."""
        encoder, decoder, phi = networks.encoder, networks.decoder, networks.phi
        if self.projected and codec.projection is not None:
            encoder, decoder = codec.projection
            phi = nn.Sequential(phi, networks.decoder, encoder)
        if self.kernel is not None:
            phi = Corrected(phi, self.share, self.kernel) if self.share else self.kernel
        return Networks(encoder, decoder, phi, networks.squared_norm, networks.latent_dim)
