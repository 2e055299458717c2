"""A learning rate that falls to zero over whatever limits the Trainer: steps, epochs or time."""

import math
from collections.abc import Callable
from typing import Any, Literal

from pytorch_lightning import Callback, Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_dlrom.training.limits import timer_of

# Steps over which the default optimisers' rate rises, while their moments rest on few gradients.
WARM_UP = 20

Shape = Literal["linear", "cosine", "constant"]

# The share of the peak learning rate, by the share of training that is done.
SHAPES: dict[Shape, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: math.cos(math.pi * done / 2) ** 2,
    "constant": lambda done: 1.0,
}


def share_done(trainer: Trainer, step: int, agreed: bool = True) -> float:
    """How much of the training is done after so many steps, by the nearer of the Trainer's limits.

    Args:
        trainer: In a fit.
        step: Optimiser steps so far.
        agreed: Take the first rank's clock, so that all ranks act alike. All must then call this.
    """
    if step == 0:
        return 0.0
    total = trainer.estimated_stepping_batches
    done = step / total if total > 0 else 0.0
    timer = timer_of(trainer)
    if timer is not None and (remaining := timer.time_remaining()) is not None:
        elapsed = timer.time_elapsed()
        done = max(done, elapsed / max(elapsed + remaining, 1e-9))
        done = trainer.strategy.broadcast(done) if agreed else done
    return min(done, 1.0)


class Decay(LRScheduler):
    """lr = peak · shape(share of training done) · min(1, (step + 1) / warm_up). Step it after each optimiser step.

    Args:
        optimizer: Its rates are the peaks. The model's `lr`, which Lightning's finder may set, replaces its
            default rate, but not one that a group of parameters has of its own.
        trainer: Gives the limits and the model.
        shape: How the rate falls.
        warm_up: Steps over which it first rises.
    """

    def __init__(self, optimizer: Optimizer, trainer: Trainer, shape: Shape = "linear", warm_up: int = 1) -> None:
        self.trainer, self.shape, self.warm_up = trainer, shape, warm_up
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        step, given = self.last_epoch, getattr(self.trainer.lightning_module, "requested_lr", None)
        factor = SHAPES[self.shape](share_done(self.trainer, step)) * min(1.0, (step + 1) / self.warm_up)
        # Fine-tuning adds groups on the way, whose first rate is then their peak.
        peaks = [group.setdefault("initial_lr", group["lr"]) for group in self.optimizer.param_groups]
        self.base_lrs += peaks[len(self.base_lrs) :]
        default = self.optimizer.defaults.get("lr")
        return [(given if given and peak == default else peak) * factor for peak in self.base_lrs]

    # Only the step is stored, so that a run can go on with other limits or another rate.
    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.go_to(state_dict["last_epoch"])

    def go_to(self, step: int) -> None:
        """Set the rates that hold after so many optimiser steps."""
        self.last_epoch = step
        self._last_lr = self.get_lr()
        for group, lr in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = lr


class ManualDecay(Callback):
    """Moves the default schedule along under manual optimisation, where Lightning steps no scheduler."""

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        for config in trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, Decay):
                config.scheduler.go_to(trainer.global_step)


class TwoStages(Callback):
    """Trains the autoencoder alone for a share of the training, and then the reduced map alone."""

    def __init__(self, share: float) -> None:
        self.share = share

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        pl_module.stage = 1 if share_done(trainer, trainer.global_step) < self.share else 2

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Optimizer) -> None:
        # Without a gradient, neither momentum nor weight decay moves a network.
        networks = pl_module.networks
        for resting in [networks.reduced_map] if pl_module.stage == 1 else [networks.encoder, networks.decoder]:
            resting.zero_grad()
