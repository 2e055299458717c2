"""What a family of reduced maps φ is given, and what it gives back."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, Self

import torch
from torch import nn

from lightning_dlrom.choices import Choices
from lightning_dlrom.models.coding import Coding
from lightning_dlrom.models.features import TrainVal, input_transform
from lightning_dlrom.models.plan import Plan
from lightning_dlrom.nn.dense import Chart
from lightning_dlrom.nn.networks import Networks
from lightning_dlrom.reduction import Basis
from lightning_dlrom.snapshots import Side, Snapshots

# A field's modes stop at this relative tail, which is below the errors that the shipped recipes reach.
INPUT_TOLERANCE = 2e-5
# The most input modes, and twice as many from LARGE_SET samples on. Set on rough Darcy's validation split.
INPUT_MODES = 128
LARGE_SET = 3000


@dataclass(frozen=True)
class Task:
    """All that is settled before φ is built.

    Attributes:
        snapshots: The set. Only its training and validation splits may be read.
        inputs: Its inputs, with the logarithm taken where that was chosen.
        latent_dim: n.
        basis: The solutions' basis, whose coefficients y the autoencoder works on.
        chart: Centres and scales y. The encoder starts as its first n values.
        targets: chart(y) of the snapshots.
        autoencoder_size: The number of weights in encoder and decoder.
        dtype: Of the networks.
        width: The hidden width that the user asked for, if any.
        depth: The number of hidden layers asked for.
        input_rank: The number of input modes asked for, if any.
        whiten: Whether the user asked for those modes to be whitened, if they said.
        choices: The record to which a family adds what it decides.
    """

    snapshots: Snapshots
    inputs: Side
    latent_dim: int
    basis: Basis
    chart: Chart
    targets: TrainVal
    autoencoder_size: int
    dtype: torch.dtype
    width: int | None
    depth: int
    input_rank: int | None
    whiten: bool | None
    choices: Choices

    def features(self) -> tuple[nn.Module, TrainVal]:
        """The usual fixed transform of the input: standardised parameters, or a field's leading modes.

        Returns:
            The layer from flat inputs to features, and its values on the snapshots.
        """
        most = self.input_rank or INPUT_MODES * (2 if self.inputs.n_augmented >= LARGE_SET else 1)
        tolerance = 0.0 if self.input_rank else INPUT_TOLERANCE
        layer = input_transform(self.inputs, most, tolerance, self.dtype, self.whiten, self.choices)
        return layer, TrainVal.of(layer, self.snapshots.inputs)


@dataclass(frozen=True)
class ReducedMap:
    """φ(μ) = network(transform(μ)), and how to train it.

    Attributes:
        transform: Of a batch of flat inputs in physical units. It is fixed, and applied once to each snapshot.
        network: What is trained.
        plan: How to train it.
        joined_by: `Networks` if the network gives the n latent numbers. `NetworksThroughEncoder` if it gives the
            solution's coefficients y, so that φ ends in the encoder.
        coding: If the network gives a whole field, the shape functions whose coefficients it gives.
    """

    transform: nn.Module
    network: nn.Module
    plan: Plan = field(default_factory=Plan)
    joined_by: type[Networks] = Networks
    coding: Coding | None = None


class Family(ABC):
    """A kind of network for φ. A subclass, best a dataclass, needs only `build`.

    Attributes:
        name: What runs call it, if not by its class.
        needs_free_n: Whether it trains on parts of a solution. With a given n it cannot, and enters no trials.
        least_modes: Where n is free, the modes that it gives at least, if it may be far better than a kernel.
    """

    name: ClassVar[str] = ""
    needs_free_n: ClassVar[bool] = False
    least_modes: ClassVar[int] = 1

    @abstractmethod
    def build(self, task: Task) -> ReducedMap:
        """The untrained φ. Raise `InputError` for data that this family does not apply to.

        Args:
            task: The snapshots, n and the solutions' basis.

        Returns:
            A fixed transform of inputs of shape (N, input size), and a network from its result to shape (N, n).
        """

    @classmethod
    def candidates(cls, snapshots: Snapshots) -> list[Self]:
        """The members that should enter the trials on these data; none if the family does not apply to them.

        Args:
            snapshots: The set. Only its training and validation splits may be read.

        Returns:
            An instance for each size to try; by default one, with the default arguments.
        """
        return [cls()]

    def takes_amplitude(self) -> bool:
        """Whether φ gains when a log-amplitude is split off the solutions."""
        return True

    def output_rank(self, latent_dim: int) -> int | None:
        """The most modes that the solutions' basis should have, if the family limits them."""
        return None

    @property
    def label(self) -> str:
        """Its name in the record of choices."""
        return self.name or type(self).__name__
