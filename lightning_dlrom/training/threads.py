"""The CPU's settings during a training."""

from typing import Any

import torch
from pytorch_lightning import Callback


class CPUSettings(Callback):
    """Sets the CPU up for a model's plan while it trains, and puts it back however training ends."""

    threads = 0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self.threads = torch.get_num_threads()
        # Small networks gain nothing from more threads, and lose much when other runs share the cores.
        torch.set_num_threads(pl_module.threads or (1 if pl_module.plan.single_thread else self.threads))
        # Optimiser moments of idle weights decay into denormals, which are slow.
        torch.set_flush_denormal(True)

    def on_train_end(self, *_: Any) -> None:
        if self.threads:
            torch.set_num_threads(self.threads)
            torch.set_flush_denormal(False)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.on_train_end()
