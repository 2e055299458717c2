"""What prepares a DL-ROM's networks, and the way for networks that work in full space."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import nn

from lightning_dlrom.assessment.advice import Advice
from lightning_dlrom.choices import Choices
from lightning_dlrom.errors import InputError
from lightning_dlrom.models.plan import Plan
from lightning_dlrom.models.preparation import Prepared
from lightning_dlrom.nn.bases import SquaredNorm
from lightning_dlrom.nn.networks import Codec, Networks
from lightning_dlrom.snapshots import Side, Snapshots

# Adam's rate and batch size that were best for the paper's networks; see docs/paper.md.
FULL_SPACE_PLAN = Plan(steps=5000, batch_size=32, lr=1e-3, preconditioned=False, reason="for networks in full space")


class Architecture(ABC):
    """Prepares encoder, decoder and reduced map for a set of snapshots."""

    method = "DL-ROM"

    @abstractmethod
    def prepare(self, snapshots: Snapshots, latent_dim: int, dtype: torch.dtype) -> Prepared:
        """The first stage of a fit, which needs no Trainer.

        Args:
            snapshots: The set. Only its training and validation splits may be read.
            latent_dim: n.
            dtype: Of the networks.

        Returns:
            The fixed transforms, the untrained networks, how to train them, and the choices made.
        """

    def fixed_latent_dim(self, snapshots: Snapshots) -> int | None:
        """n, if the networks exist already."""
        return None

    def advised(self, advice: Advice) -> int:
        """The n to take for "auto"."""
        return advice.latent_dim

    def rivals(self, snapshots: Snapshots, choices: Choices) -> dict[str, Any]:
        """By name, the architectures that `compare` should also try if φ limits one with these choices."""
        return {}


class FullSpace(Architecture):
    """Any three modules, on batches in physical units and in the shape of a sample."""

    def __init__(self, encoder: nn.Module, decoder: nn.Module, reduced_map: nn.Module) -> None:
        self.encoder, self.decoder, self.reduced_map = encoder, decoder, reduced_map

    def fixed_latent_dim(self, snapshots: Snapshots) -> int:
        code = _tried("encoder", self.encoder, _example(snapshots.outputs))
        mapped = _tried("reduced map", self.reduced_map, _example(snapshots.inputs))
        decoded = _tried("decoder", self.decoder, code)
        if mapped.shape != code.shape or decoded[0].numel() != snapshots.outputs.space.size:
            raise InputError(
                "Encoder and reduced map must give the same shape, and the decoder "
                f"{snapshots.outputs.space.size} values a "
                f"sample. They give {tuple(code.shape[1:])}, {tuple(mapped.shape[1:])} and {tuple(decoded.shape[1:])}."
            )
        return code[0].numel()

    def prepare(self, snapshots: Snapshots, latent_dim: int, dtype: torch.dtype) -> Prepared:
        inputs, outputs = snapshots.inputs.space, snapshots.outputs
        weights, gram = outputs.balance()
        networks = Networks(self.encoder, self.decoder, self.reduced_map, SquaredNorm(gram, dtype), latent_dim)
        codec = Codec.reshaping(inputs.shape, outputs.space.shape, weights, dtype)
        return Prepared(codec, networks.to(dtype), FULL_SPACE_PLAN, {})


def _example(side: Side) -> torch.Tensor:
    return torch.from_numpy(side.take(side.splits["train"][:1])).reshape(1, *side.space.shape)


def _tried(name: str, network: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    like, training = next(network.parameters(), torch.zeros(())), network.training
    try:
        with torch.no_grad():
            return network.eval()(batch.to(like))
    except RuntimeError as error:
        raise InputError(f"The {name} cannot take a batch of shape {tuple(batch.shape)}: {error}") from error
    finally:
        network.train(training)
