"""Logs how monotone and bilipschitz a model is on real inputs."""

from dataclasses import asdict
from typing import Any

from pytorch_lightning import Callback, Trainer

from lightning_dlrom.assessment.errors import on_arrays
from lightning_dlrom.assessment.invertibility import Invertibility
from lightning_dlrom.callbacks.tracking import log_results
from lightning_dlrom.namespace import PytorchLightningOnly


class InvertibilityMonitor(PytorchLightningOnly, Callback):
    """Logs `Invertibility` estimates of the snapshots before a fit, and of the model after it.

    It works with any model of this library whose inputs and outputs lie in one space.

    Attributes:
        estimates: What was logged, under "data" and "model".
    """

    def __init__(self) -> None:
        self.estimates: dict[str, Invertibility] = {}

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._log(trainer, "data", Invertibility.of_snapshots(pl_module.snapshots))

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        inputs = pl_module.snapshots.inputs
        self._log(
            trainer,
            "model",
            Invertibility.of_map(on_arrays(pl_module, pl_module.device), next(inputs.blocks("train")), inputs.space),
        )

    def _log(self, trainer: Trainer, name: str, estimate: Invertibility) -> None:
        self.estimates[name] = estimate
        if trainer.is_global_zero:
            log_results(
                trainer.loggers,
                trainer.global_step,
                {f"invertibility/{name}/{k}": x for k, x in asdict(estimate).items()},
            )
