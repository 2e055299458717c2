"""Keeps the course of a training for the report."""

import math
from typing import Any

from pytorch_lightning import Callback, Trainer

KEY = "training_curve"


class TrainingCurve(Callback):
    """Notes the loss and the validation error after each validation. A checkpoint holds them for a resumed fit.

    Attributes:
        points: The step, the last logged loss and the `centered` validation error; NaN where one is not logged.
    """

    def __init__(self) -> None:
        self.points: list[list[float]] = []

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        logged = trainer.callback_metrics
        error = next((x for key, x in logged.items() if key.endswith("/centered")), math.nan)
        if trainer.global_step > (self.points[-1][0] if self.points else 0):
            self.points.append([trainer.global_step, float(logged.get("train/loss", math.nan)), float(error)])

    # Not `state_dict`, for which Lightning would warn every Trainer that lacks this callback.
    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[KEY] = list(self.points)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self.points = list(checkpoint.get(KEY, []))
