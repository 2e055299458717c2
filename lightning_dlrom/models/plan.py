"""How a built model trains."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from pytorch_lightning import Callback

# The share of the peak learning rate, by the share of training that is done.
SCHEDULES = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: math.cos(math.pi * done / 2) ** 2,
    "constant": lambda done: 1.0,
}


@dataclass(frozen=True)
class Plan:
    """An architecture's choices, which hold unless the user makes others.

    Attributes:
        steps: How long to train.
        batch_size: On each device.
        lr: The peak learning rate.
        weight_decay: Decoupled.
        preconditioned: Whether the optimiser is SOAP, which pays off on small matrices, or AdamW.
        single_thread: Whether to train on one CPU thread.
        betas: The optimiser's decay rates, if not its own.
        kernel_features: How many of the reduced map's leading inputs a kernel may correct it from.
    """

    steps: int
    batch_size: int
    lr: float
    weight_decay: float = 0.0
    preconditioned: bool = True
    single_thread: bool = False
    betas: tuple[float, float] | None = None
    kernel_features: int = 0


class CPUSettings(Callback):
    """Sets the CPU up for a model's plan while it trains, and puts it back however training ends."""

    threads = 0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self.threads = torch.get_num_threads()
        # Small networks gain nothing from more threads, and lose much when other runs share the cores.
        torch.set_num_threads(1 if pl_module.plan.single_thread else self.threads)
        # Optimiser moments of idle weights decay into denormals, which are slow.
        torch.set_flush_denormal(True)

    def on_train_end(self, *_: Any) -> None:
        if self.threads:
            torch.set_num_threads(self.threads)
            torch.set_flush_denormal(False)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.on_train_end()
