"""How a prepared model trains."""

import math
from dataclasses import dataclass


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

    @property
    def insists_on_kernel(self) -> bool:
        """Whether a kernel is to be taken whatever it does to the validation error."""
        return math.isinf(self.kernel_worthwhile)
