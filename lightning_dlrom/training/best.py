"""Ends a fit with the weights that were best on validation, finished and calibrated."""

import math
from collections.abc import Iterable
from pickle import UnpicklingError
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import Tensor

from lightning_dlrom.choices import Choice, announce
from lightning_dlrom.training.devices import on_cpu
from lightning_dlrom.training.divergence import DivergenceCheck
from lightning_dlrom.training.overrides import Overrides

Weights = dict[str, Tensor]


class BestWeights(Callback):
    """Scores the model at the start, after each validation and at the end, and keeps the best weights.

    Outside training, and in a checkpoint's `state_dict`, a model has its best weights. The last ones belong
    with the optimiser's moments, so they are this callback's state.

    The score gives way to the user. The present weights are kept if a subclass trains on a loss that the score does
    not stand for, or if a callback sets them at the end. They are also what a checkpoint with a monitor holds,
    and the best of those files is finished at the end, like the model.

    Args:
        divergence: Is asked at the end whether the training is usable.
        overrides: Is asked what the user's code has done.
    """

    def __init__(self, divergence: DivergenceCheck, overrides: Overrides) -> None:
        self.divergence, self.overrides = divergence, overrides
        self._earlier_best: Weights | None = None
        self._best: Weights | None = None
        self._last: Weights | None = None
        self._rng: Tensor | None = None
        self._cuda_rng: Tensor | None = None
        self._lowest, self._latest = math.inf, (-1, math.nan)
        self._finished: Any = None
        self._training: Any = None

    def state_dict(self) -> dict[str, Any]:
        last = self._last if self._training is None else self._training.weights()
        monitored = self._training is not None and _monitors(self._training.trainer)
        return {
            "last": last,
            "best": self._best if monitored else None,
            "rng": torch.get_rng_state(),
            "cuda_rng": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._last, self._rng = state_dict["last"], state_dict["rng"]
        self._earlier_best, self._cuda_rng = state_dict.get("best"), state_dict.get("cuda_rng")

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.strategy.root_device.type != "cpu":
            checkpoint.update(on_cpu(checkpoint))

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._training = pl_module
        pl_module.unfinish()
        if self._earlier_best is not None:
            pl_module.load_weights(self._earlier_best)
        self._consider(trainer, pl_module)
        if self._last is not None:
            pl_module.load_weights(self._last)
            self._latest = -1, math.nan
        if self._rng is not None:
            torch.set_rng_state(self._rng.cpu())
        if self._cuda_rng is not None and trainer.strategy.root_device.type == "cuda":
            torch.cuda.set_rng_state(self._cuda_rng.cpu())

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self._training is not None:
            self._consider(trainer, pl_module)

    def _consider(self, trainer: Trainer, pl_module: Any) -> float:
        """Weigh the present weights against the best, once for each step. Returns their score."""
        if self._latest[0] != trainer.global_step:
            score = trainer.strategy.broadcast(pl_module.validation_score())
            self._latest = trainer.global_step, score
            if score < self._lowest or self.overrides.own_loss:
                self._keep(pl_module)
                self._lowest = min(self._lowest, score)
        return self._latest[1]

    def _keep(self, pl_module: Any) -> None:
        self._best, self._finished = pl_module.weights(), None

    def result(self, trainer: Trainer, pl_module: Any) -> Weights:
        """What a checkpoint's `state_dict` should have in place of the model's present entries."""
        if self._training is None or self._best is None:
            return on_cpu(pl_module.state_dict())  # A callback may have put in an unfinished copy's.
        if trainer.fit_loop.done:  # Lightning saves its last checkpoint before `on_train_end`.
            return self._finish(trainer, pl_module).state_dict()
        return {} if self.overrides.own_loss or _monitors(trainer) else on_cpu(self._best)

    def _finish(self, trainer: Trainer, pl_module: Any) -> Any:
        """A finished copy of the model with the best weights."""
        last = self._consider(trainer, pl_module)
        self.divergence.check_end(trainer, last, self._lowest)
        if self._finished is None:
            self._finished = self._finished_copy(trainer, pl_module, self._best)
        self._finished.steps_taken = trainer.global_step
        return self._finished

    def _finished_copy(self, trainer: Trainer, pl_module: Any, weights: Any) -> Any:
        twin = pl_module.copy_on_cpu()
        twin.load_weights(weights)
        twin.steps_taken = trainer.global_step
        twin.trainer = trainer  # A subclass's `extra_loss` may ask it for the epoch.
        twin.finish_training(self.overrides.own_loss)
        if self.overrides.own_loss:
            twin.choices["weights"] = Choice("last", "the subclass trains on a loss of its own", "extra_loss")
        return twin

    def _finish_file(self, trainer: Trainer, pl_module: Any, path: str, names: Iterable[str]) -> None:
        """Give a checkpoint from before the end its closed-form steps and bounds, for the weights that it holds."""
        files: Any = trainer.strategy.checkpoint_io
        try:
            checkpoint = files.load_checkpoint(path, weights_only=True)
        except (FileNotFoundError, UnpicklingError):  # It is gone, or holds objects that only code could load.
            return
        state = checkpoint["state_dict"]
        twin = self._finished_copy(trainer, pl_module, {name: state[name] for name in names if name in state})
        twin.steps_taken = checkpoint["global_step"]
        state.update(twin.state_dict())
        files.save_checkpoint(checkpoint, path)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        last = pl_module.weights()
        self._consider(trainer, pl_module)
        if self.overrides.has_replaced(last):
            self._keep(pl_module)
        finished = self._finish(trainer, pl_module)
        if trainer.is_global_zero:
            announce({name: choice for name, choice in finished.choices.items() if name not in pl_module.choices})
            for path in filter(None, (picker.best_model_path for picker in _monitors(trainer))):
                self._finish_file(trainer, pl_module, path, last)
        trainer.strategy.barrier()  # No rank may read those files before they are finished.
        self._last, self._training, self._finished = last, None, None
        pl_module.load_state_dict(finished.state_dict())


def _monitors(trainer: Trainer) -> list[ModelCheckpoint]:
    """The callbacks that pick checkpoints by a logged value, which is that of the weights at the time."""
    return [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint) and each.monitor]
