"""One progress bar for a whole training. Lightning's own cost more than a small model's steps."""

from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ProgressBar
from tqdm.auto import tqdm

from lightning_dlrom.training.schedule import share_done


class Progress(ProgressBar):
    """Shows the share of the steps or time that is done, and the last validation error."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: Any = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        self._bar = tqdm(desc="Training", total=1.0, bar_format=layout, mininterval=0.5, disable=not self._enabled)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        if self._bar is not None and trainer.global_step % 10 == 0:
            done = share_done(trainer, trainer.global_step, agreed=False)
            self._bar.update(max(0.0, min(done, 0.999) - self._bar.n))

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        # The other ratios divide by the solutions' size, so an offset such as 101325 Pa would hide every error.
        error = next((x for key, x in trainer.callback_metrics.items() if key.endswith("/centered")), None)
        if self._bar is not None and error is not None and error.isfinite():
            text = f"step {trainer.global_step}, centered validation error {float(error):.3%}"
            self._bar.set_postfix_str(text, refresh=False)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._bar.n = 1.0
        self._close()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None  # A bar cannot be copied, nor sent to another process.
