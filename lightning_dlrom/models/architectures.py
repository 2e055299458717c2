"""What builds a DL-ROM's networks, and the way for networks that work in full space."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import nn

from lightning_dlrom.assessment.advice import Advice
from lightning_dlrom.errors import InputError
from lightning_dlrom.models.plan import Plan
from lightning_dlrom.nn.bases import Reshape, SquaredNorm
from lightning_dlrom.nn.networks import Codec, Networks
from lightning_dlrom.snapshots import Side, Snapshots

Built = tuple[Codec, Networks, Plan]


class Architecture(ABC):
    """Builds encoder, decoder and reduced map for a set of snapshots."""

    method = "DL-ROM"

    @abstractmethod
    def build(self, snapshots: Snapshots, latent_dim: int, dtype: torch.dtype) -> Built:
        """The fixed maps, the networks, and how to train them. Only the training split may be read."""

    def fixed_latent_dim(self, snapshots: Snapshots) -> int | None:
        """n, if the networks exist already."""
        return None

    def advised(self, advice: Advice) -> int:
        """The n to take for "auto"."""
        return advice.latent_dim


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

    def build(self, snapshots: Snapshots, latent_dim: int, dtype: torch.dtype) -> Built:
        inputs, outputs = snapshots.inputs.space, snapshots.outputs.space
        maps = Reshape(inputs.shape, dtype), Reshape(outputs.shape, dtype), Reshape((outputs.size,), dtype)
        networks = Networks(self.encoder, self.decoder, self.reduced_map, SquaredNorm(outputs.gram, dtype), latent_dim)
        return (
            Codec(*maps, np.ones(outputs.size), None),
            networks.to(dtype),
            Plan(steps=5000, batch_size=32, lr=1e-3, preconditioned=False),
        )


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
