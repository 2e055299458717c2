"""Logs the errors that a model's validation and test steps have counted."""

import math
from typing import Any

from pytorch_lightning import Callback, Trainer


class ErrorLog(Callback):
    """Logs `val/NAME/FIGURE` and `test/NAME/FIGURE` at the end of each pass. They count every sample once."""

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._log(trainer, pl_module, "val")

    def on_test_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._log(trainer, pl_module, "test")

    def _log(self, trainer: Trainer, pl_module: Any, prefix: str) -> None:
        values = {
            f"{prefix}/{name}/{key}": math.nan if value is None else value
            for name, figures in pl_module.counted_errors().items()
            for key, value in figures.items()
        }
        # The values are the same on all ranks already.
        pl_module.log_dict(values, batch_size=1, sync_dist=trainer.world_size > 1, reduce_fx="max")
