"""Keeps one recent checkpoint, and turns SIGTERM and Ctrl-C into a clean stop."""

import signal
import threading
import time
from pathlib import Path
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO

from lightning_dlrom.errors import Interrupted
from lightning_dlrom.surrogate.saving import save_tensors

# A save waits this long for the end of an epoch, which leaves it time within SLURM's 30 s after SIGTERM.
LONG_EPOCH_SECONDS = 10.0
# Within an epoch the clock is read every so many steps, since the ranks must agree on it.
STEPS_BETWEEN_LOOKS = 10
# The first save comes early, so that a folder that cannot be written to shows at once.
FIRST_SAVE_SECONDS = 1.0
# Saves are at least so many times their own length apart, and so take under 2% of the time.
SPACING = 50


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes as surrogates are written: whole or not at all, with a clear error on a full disk."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        save_tensors(Path(path), checkpoint)


class LastCheckpoint(Checkpoint):
    """Saves to one file every few seconds, at the end of training, and when a signal asks to stop.

    Args:
        path: The file.
        options: The run's options, which the checkpoint keeps.
        seconds: The least time between saves. Slow saves are spaced to take under 2% of the time.
    """

    def __init__(self, path: Path, options: dict[str, Any], seconds: float = 5.0) -> None:
        self.path, self.options, self.seconds = path, options, seconds
        self._due, self._signal = 0.0, 0

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._due = time.monotonic() + min(self.seconds, FIRST_SAVE_SECONDS)
        if threading.current_thread() is threading.main_thread():
            # Lightning puts back the handlers from before the fit when it ends.
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, self._note)

    def _note(self, number: int, frame: Any) -> None:
        self._signal, self._due = number, min(self._due, time.monotonic())

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        # Lightning resumes exactly only between epochs, so only a long epoch is cut into.
        batches = trainer.accumulate_grad_batches  # of one step
        if batch_idx % (STEPS_BETWEEN_LOOKS * batches) == batches - 1 and not trainer.is_last_batch:
            self._act(trainer, pl_module, time.monotonic() - LONG_EPOCH_SECONDS)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._act(trainer, pl_module, time.monotonic())

    def _act(self, trainer: Trainer, pl_module: Any, now: float) -> None:
        if trainer.strategy.reduce_boolean_decision(now >= self._due, all=False):
            self._save(trainer, pl_module)
            if trainer.strategy.reduce_boolean_decision(bool(self._signal), all=False):
                raise Interrupted(self._signal or signal.SIGTERM)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._save(trainer, pl_module)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["options"] = self.options

    def _save(self, trainer: Trainer, pl_module: Any) -> None:
        start = time.monotonic()
        trainer.save_checkpoint(self.path, weights_only=False)
        self._due = time.monotonic() + max(self.seconds, SPACING * (time.monotonic() - start))
