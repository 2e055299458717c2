"""Where a surrogate's network narrows to its latent numbers, and the encoder that maps solutions there."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import nn

from lightning_dlrom.errors import InputError
from lightning_dlrom.nn.bases import Reshape
from lightning_dlrom.nn.networks import PhysicalNetworks, layers_of
from lightning_dlrom.storage.frozen import freeze, thaw


class Bottleneck(nn.Module):
    """Cuts a network Ψ∘φ in two, so that a file holds neither half twice.

    Args:
        depth: How many of the network's last layers are Ψ.
        entry: Gives flat latent numbers the shape and the dtype that Ψ takes.
        encoder: Ψ′, of flat solutions. Or else why there is none.
    """

    def __init__(self, depth: int, entry: Any, encoder: nn.Module | str) -> None:
        super().__init__()
        self.depth, self.entry, self.encoder = depth, entry, encoder

    @classmethod
    def of(cls, networks: PhysicalNetworks, example: Any) -> Self:
        """That of any network that ends in `networks.decoder`, given an array with one flat input for `phi`."""
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            code = networks.eval().phi(torch.tensor(example))
        return cls(len(layers_of(networks.decoder)), Reshape(code.shape[1:], code.dtype), networks.encoder)

    @property
    def size(self) -> int:
        """n."""
        return int(math.prod(self.entry.shape))

    def phi(self, network: nn.Module) -> nn.Module:
        """The network's layers from flat inputs to latent numbers."""
        return nn.Sequential(*layers_of(network)[: -self.depth], nn.Flatten())

    def decoder(self, network: nn.Module) -> nn.Module:
        """Its layers from there to flat solutions."""
        return nn.Sequential(self.entry, *layers_of(network)[-self.depth :])

    def flat_encoder(self) -> nn.Module:
        """From flat solutions to latent numbers."""
        if isinstance(self.encoder, str):
            raise InputError(self.encoder)
        return nn.Sequential(self.encoder, nn.Flatten())

    def moved(self, back: Callable[[], nn.Module]) -> "Bottleneck":
        """That of the network followed by one layer to another mesh, given what makes a layer from there back."""
        try:
            encoder: nn.Module | str = nn.Sequential(back(), self.flat_encoder())
        except InputError as error:  # The other mesh may be a few sensors, which is no reason to refuse it.
            encoder = f"This surrogate comes from `on`, and cannot encode solutions on its new mesh. {error}"
        return Bottleneck(self.depth + 1, self.entry, encoder)


def frozen_bottleneck(bottleneck: Bottleneck | str) -> Any:
    """A bottleneck as plain data; or the reason why there is none."""
    if isinstance(bottleneck, str):
        return bottleneck
    encoder = bottleneck.encoder if isinstance(bottleneck.encoder, str) else freeze(bottleneck.encoder)
    return {"depth": bottleneck.depth, "entry": freeze(bottleneck.entry), "encoder": encoder}


def thawed_bottleneck(frozen: Any, classes: Iterable[type[nn.Module]]) -> Bottleneck | str:
    """The inverse of `frozen_bottleneck`."""
    if isinstance(frozen, str):
        return frozen
    encoder = frozen["encoder"]
    try:
        encoder = encoder if isinstance(encoder, str) else thaw(encoder, classes)
    except InputError as error:  # Only `encode` needs the class of a user's encoder.
        encoder = str(error)
    return Bottleneck(frozen["depth"], thaw(frozen["entry"]), encoder)
