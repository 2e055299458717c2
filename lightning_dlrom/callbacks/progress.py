"""One progress bar for a whole training. Lightning's own cost more than a small model's steps."""

from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ProgressBar
from tqdm.auto import tqdm


class Progress(ProgressBar):
    """Shows the share of the steps or time that is done, and the last validation error."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled, self._bar = True, tqdm(disable=True)

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        self._bar = tqdm(desc="Training", total=1.0, bar_format=layout, mininterval=0.5, disable=not self._enabled)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        if pl_module.batches_seen % 10 == 0:
            self._bar.update(max(0.0, min(pl_module.progress, 0.999) - self._bar.n))

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        error = next((x for key, x in trainer.callback_metrics.items() if key.endswith("/normalized")), None)
        if error is not None:
            self._bar.set_postfix_str(f"step {trainer.global_step}, validation error {float(error):.3%}", refresh=False)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._bar.n = 1.0
        self._bar.close()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self._bar.close()
