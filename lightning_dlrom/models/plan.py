"""How a prepared model trains."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.training.soap import SOAP

# The main training takes about so long on two cores from so many samples on, which keeps a whole fit to a minute.
# A smaller set is learnt sooner; the seconds fall as this power of its size.
SECONDS, LARGE_SET, SIZE_POWER = 32.0, 900, 0.15
# A sample's answer takes about this share of the time that it takes in a training step.
QUERY_SHARE = 0.25
# The answers for all validations should take at most so long, and so should those for each step of finishing.
ANSWERING_SECONDS = 2.0


def planned_seconds(snapshots: Snapshots) -> float:
    """How long a network that keeps gaining from further steps should train, on two cores."""
    return SECONDS * min(1.0, snapshots.inputs.n_augmented / LARGE_SET) ** SIZE_POWER


@dataclass(frozen=True)
class Plan:
    """What suits a model's networks. Each entry holds unless the user sets it.

    Attributes:
        steps: How long `fit` trains.
        batch_size: On each device.
        lr: The peak learning rate.
        weight_decay: Decoupled, as in AdamW.
        preconditioned: Whether the optimiser is SOAP, which pays off on small matrices, or AdamW.
        single_thread: Whether to train on one CPU thread.
        betas: The optimiser's decay rates, if not its own.
        kernel_features: How many of the reduced map's leading inputs a kernel may correct it from; 0 for no kernel.
        kernel_worthwhile: The share of the validation error that a kernel must get below. The default is where
            the gain outweighs a dense map's queries becoming several times dearer.
        kernel_bilinear: Whether to try a kernel with products of input and solution too.
        reason: Why these suit the networks, as a phrase for the record of choices.
        step_seconds: About what a step takes on two cores. It makes trials equally long.
        query_seconds: About what an answer takes in a batch. It limits how many validation and finishing ask for.
        trains: False if no network would add to the kernel, so that a fit ends after one step.
        narrows: Whether n is left to the last stage.
    """

    steps: int = 3000
    batch_size: int = 128
    lr: float = 5e-3
    weight_decay: float = 0.0
    preconditioned: bool = True
    single_thread: bool = False
    betas: tuple[float, float] | None = None
    kernel_features: int = 0
    kernel_worthwhile: float = 0.85
    kernel_bilinear: bool = True
    reason: str = "the default of these networks"
    step_seconds: float = 2e-3
    query_seconds: float = 1e-5
    trains: bool = True
    narrows: bool = False

    def optimizer(self, parameters: list[Tensor], lr: float | None = None, decay: float | None = None) -> Any:
        """The default optimiser, at the plan's rate and weight decay unless others are given."""
        kind = SOAP if self.preconditioned else torch.optim.AdamW
        betas: dict[str, Any] = {"betas": self.betas} if self.betas else {}
        return kind(parameters, lr or self.lr, weight_decay=self.weight_decay if decay is None else decay, **betas)

    @property
    def affordable_answers(self) -> int:
        """How many answers of the networks take `ANSWERING_SECONDS`."""
        return round(ANSWERING_SECONDS / self.query_seconds)

    @property
    def insists_on_kernel(self) -> bool:
        """Whether a kernel is to be taken whatever it does to the validation error."""
        return math.isinf(self.kernel_worthwhile)
