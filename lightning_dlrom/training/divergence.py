"""Logs the training loss, and stops a training that has diverged."""

import math
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from torch import Tensor

from lightning_dlrom.errors import TrainingError

# A loss that rose this many times above its start (or above 1, its size for a useless model) has blown up.
# Training has not recovered if it ends this many times above its best validation error.
BLOW_UP, UNRECOVERED = 100, 2
# Batches between checks if the Trainer logs nothing; it is Lightning's default for `log_every_n_steps`.
DEFAULT_INTERVAL = 50


def diverged(step: int, sign: str) -> TrainingError:
    """The error to raise."""
    return TrainingError(f"Training diverged by step {step}: {sign}. Lower --model.lr.")


class DivergenceCheck(Callback):
    """Collects losses and checks them in bulk, since reading each one costs a good part of a step.

    Attributes:
        history: The "first" loss and the "peak" of the means so far.
    """

    def __init__(self) -> None:
        self.history: dict[str, float] = {}
        self._recent: list[Tensor] = []

    def state_dict(self) -> dict[str, Any]:
        return dict(self.history)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history = dict(state_dict)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
        if loss is None:
            return
        self._recent.append(loss)
        batches = trainer.fit_loop.total_batch_idx + 1
        if batches % (trainer.log_every_n_steps or DEFAULT_INTERVAL) == 0:  # type: ignore[attr-defined]
            pl_module.log("train/loss", self._mean(trainer), batch_size=1)

    def _mean(self, trainer: Trainer) -> float:
        """The mean of the recent losses over all ranks, which must be finite."""
        # Lightning has divided each loss by the number of batches in a step.
        losses, self._recent = torch.stack(self._recent).detach().double() * trainer.accumulate_grad_batches, []
        first, mean = (float(trainer.strategy.reduce(x)) for x in (losses[0].clone(), losses.mean()))
        if not math.isfinite(mean):
            raise diverged(trainer.global_step, "the loss is not finite")
        self.history.setdefault("first", first)
        self.history["peak"] = max(self.history.get("peak", 0.0), mean)
        return mean

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # So that no checkpoint is replaced by a useless one.
        if not all(checkpoint["state_dict"][name].isfinite().all() for name, _ in pl_module.named_parameters()):
            raise diverged(trainer.global_step, "the weights are not finite")

    def check_end(self, trainer: Trainer, last: float, best: float) -> None:
        """Raise if the last validation error is not finite, or is still far from the best after a blow-up."""
        if self._recent:
            self._mean(trainer)
        if not math.isfinite(last):
            raise diverged(trainer.global_step, "the validation error is not finite")
        peak = self.history.get("peak", 0.0)
        if peak > BLOW_UP * max(self.history.get("first", 0.0), 1.0) and last > UNRECOVERED * best:
            raise diverged(trainer.global_step, f"the loss rose to {peak:.3g} and did not recover")
