"""The three networks of a DL-ROM, with the fixed maps around them."""

import copy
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

    def fixed(self) -> "Networks":
        """A copy in evaluation mode whose weights are buffers, so that no later optimiser or DDP takes them up."""
        twin = copy.deepcopy(self).eval()
        for layer in twin.modules():
            for name, weight in list(layer.named_parameters(recurse=False)):
                delattr(layer, name)
                layer.register_buffer(name, weight.detach())
        return twin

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


class NetworksWithoutAutoencoder(NetworksThroughEncoder):
    """The same where Ψ′ and Ψ are the identity during training. The last stage of the fit then chooses them."""

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        errors = self._errors(x, y)
        return errors, torch.zeros_like(errors), errors

    def _errors(self, x: Tensor, y: Tensor) -> Tensor:
        return self.squared_norm(self.reduced_map(x) - y)


class NetworksAtSomeDofs(NetworksWithoutAutoencoder):
    """The same for a reduced map that can give any entries of y alone. Training estimates its error from a few."""

    DOFS = 64

    def _errors(self, x: Tensor, y: Tensor) -> Tensor:
        if not self.training:
            return super()._errors(x, y)
        dofs = torch.randint(y.shape[1], (self.DOFS,)).to(y.device)
        return self.squared_norm(self.reduced_map(x, dofs) - y[:, dofs]) * (y.shape[1] / self.DOFS)


class Cast(nn.Module):
    """Gives a batch a dtype, which follows the networks' when that is changed."""

    like: Tensor

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("like", torch.zeros((), dtype=dtype))

    def forward(self, batch: Tensor) -> Tensor:
        return batch.to(self.like.dtype)


class PhysicalNetworks(nn.Module):
    """Ψ′, Ψ and φ with their fixed maps, so that they take and give flat fields in physical units.

    Args:
        phi: μ to n numbers.
        encoder: u to n numbers.
        decoder: n numbers to u.
        latent_dim: n.
    """

    def __init__(self, phi: nn.Module, encoder: nn.Module, decoder: nn.Module, latent_dim: int) -> None:
        super().__init__()
        self.phi, self.encoder, self.decoder, self.latent_dim = phi, encoder, decoder, latent_dim

    @classmethod
    def of(cls, networks: Networks, codec: Codec) -> "PhysicalNetworks":
        """From networks that work between a codec's maps."""
        phi, decoder = in_turn(codec.from_input, networks.phi), in_turn(networks.decoder, codec.to_solution)
        # Coefficients are formed in float64, whatever the networks work in.
        own = [x for x in (*networks.encoder.parameters(), *networks.encoder.buffers()) if x.is_floating_point()]
        encoder = in_turn(codec.from_solution, *[Cast(x.dtype) for x in own[:1]], networks.encoder)
        return cls(phi, encoder, decoder, networks.latent_dim)

    def chain(self) -> nn.Sequential:
        """Ψ∘φ."""
        return in_turn(self.phi, self.decoder)


def in_turn(*layers: nn.Module) -> nn.Sequential:
    """The layers as one flat sequence, which is quicker to query than a nested one."""
    return nn.Sequential(*(part for layer in layers for part in (layer if type(layer) is nn.Sequential else [layer])))


def layers_of(network: Any) -> list[Any]:
    """The layers that a network applies in turn, however its sequences are nested; or else itself alone."""
    is_sequence = getattr(type(network), "forward", None) is nn.Sequential.forward
    return [layer for part in network for layer in layers_of(part)] if is_sequence and len(network) else [network]


class Narrowed(nn.Module):
    """What the last stage of a fit gives if it chooses n.

    Args:
        validated: The networks from the training split alone. Validation errors are theirs.
        final: The same after they have learnt from the validation split too, if they have.
    """

    final: PhysicalNetworks | None

    def __init__(self, validated: PhysicalNetworks, final: PhysicalNetworks | None = None) -> None:
        super().__init__()
        self.validated = validated
        self.register_module("final", final)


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
