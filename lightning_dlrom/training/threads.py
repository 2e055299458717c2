"""The CPU's settings during a training."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from pytorch_lightning import Callback


@contextmanager
def cpu_settings(threads: int | None) -> Iterator[None]:
    """So many threads, or as many as now, and no denormals: idle weights' moments decay into those, which are slow."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_num_threads(before)
        torch.set_flush_denormal(False)


class CPUSettings(Callback):
    """Sets the CPU up for a model's plan while it trains, and puts it back however training ends."""

    _undo: ExitStack | None = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._undo = ExitStack()
        # Small networks gain nothing from more threads, and lose much when other runs share the cores.
        self._undo.enter_context(cpu_settings(pl_module.threads or (1 if pl_module.plan.single_thread else None)))

    def on_train_end(self, *_: Any) -> None:
        if self._undo is not None:
            self._undo.close()
        self._undo = None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.on_train_end()

    def __getstate__(self) -> dict[str, Any]:
        return {}  # A context that is open cannot be copied.
