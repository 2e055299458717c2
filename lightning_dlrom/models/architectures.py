"""What prepares a DL-ROM's networks, and the way for networks that work in full space."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import nn

from lightning_dlrom.assessment.advice import Advice
from lightning_dlrom.errors import InputError
from lightning_dlrom.models.loss import Loss
from lightning_dlrom.models.plan import Plan
from lightning_dlrom.models.preparation import Prepared
from lightning_dlrom.nn.bases import SquaredNorm
from lightning_dlrom.nn.networks import Codec, Networks
from lightning_dlrom.snapshots import Side, Snapshots
from lightning_dlrom.training.limits import Limits

# Adam's rate and batch size that were best for the paper's networks; see docs/paper.md.
FULL_SPACE_PLAN = Plan(steps=5000, batch_size=32, lr=1e-3, preconditioned=False, reason="for networks in full space")


@dataclass(frozen=True)
class Request:
    """What a model asks of its architecture.

    Attributes:
        latent_dim: n; None if the architecture is to choose it.
        dtype: Of the networks.
        loss: What they will train on.
        limits: The Trainer's.
        is_extended: Whether a subclass adds to the loss or the answers, which closed-form steps know nothing of.
    """

    latent_dim: int | None
    dtype: torch.dtype
    loss: Loss
    limits: Limits
    is_extended: bool

    @property
    def narrows(self) -> bool:
        """Whether n can wait for the last stage, which fits a linear autoencoder to the answers."""
        joint = self.loss.trains_reduced_map and not self.loss.two_stage
        return self.latent_dim is None and joint and not self.is_extended


class Architecture(ABC):
    """Prepares encoder, decoder and reduced map for a set of snapshots."""

    method = "DL-ROM"
    # Whether `search` can do without n. If not, "auto" takes the advice.
    chooses_latent_dim = False

    def search(self, snapshots: Snapshots, request: Request) -> Prepared:
        """What a fit calls. An architecture may try several ways here, and give the best.

        Args:
            snapshots: The set. Only its training and validation splits may be read.
            request: n, the loss and the limits of the training.

        Returns:
            What `prepare` returns.
        """
        assert request.latent_dim is not None
        return self.prepare(snapshots, request.latent_dim, request.dtype)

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
