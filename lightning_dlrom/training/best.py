"""Ends a fit with the weights that were best on validation, finished and calibrated."""

import math
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from torch import Tensor

from lightning_dlrom.choices import announce
from lightning_dlrom.training.divergence import DivergenceCheck

Weights = dict[str, Tensor]


class BestWeights(Callback):
    """Scores the model at the start, after each validation and at the end, and keeps the best weights.

    Outside training, and in a checkpoint's `state_dict`, a model has its best weights. The last ones belong
    with the optimiser's moments, so they are this callback's state.

    Args:
        divergence: Is asked at the end whether the training is usable.
    """

    def __init__(self, divergence: DivergenceCheck) -> None:
        self.divergence = divergence
        self._best: Weights | None = None
        self._last: Weights | None = None
        self._rng: Tensor | None = None
        self._lowest, self._latest = math.inf, (-1, math.nan)
        self._finished: Any = None
        self._training: Any = None

    def state_dict(self) -> dict[str, Any]:
        last = self._last if self._training is None else self._training.weights()
        return {"last": last, "rng": torch.get_rng_state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._last, self._rng = state_dict["last"], state_dict["rng"]

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._training = pl_module
        pl_module.unfinish()
        self._consider(trainer, pl_module)
        if self._last is not None:
            pl_module.load_weights(self._last)
            self._latest = -1, math.nan
        if self._rng is not None:
            torch.set_rng_state(self._rng.cpu())

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self._training is not None:
            self._consider(trainer, pl_module)

    def _consider(self, trainer: Trainer, pl_module: Any) -> float:
        """Weigh the present weights against the best, once for each step. Returns their score."""
        if self._latest[0] != trainer.global_step:
            score = trainer.strategy.broadcast(pl_module.validation_score())
            self._latest = trainer.global_step, score
            if score < self._lowest:
                self._lowest, self._best, self._finished = score, pl_module.weights(), None
        return self._latest[1]

    def result(self, trainer: Trainer, pl_module: Any) -> Weights:
        """What a checkpoint's `state_dict` should have in place of the model's present entries."""
        if self._training is None or self._best is None:
            return {}
        # Lightning saves its last checkpoint before `on_train_end`.
        return self._finish(trainer, pl_module).state_dict() if trainer.fit_loop.done else self._best

    def _finish(self, trainer: Trainer, pl_module: Any) -> Any:
        """A finished copy of the model with the best weights."""
        last = self._consider(trainer, pl_module)
        self.divergence.check_end(trainer, last, self._lowest)
        if self._finished is None:
            self._finished = pl_module.copy_on_cpu()
            self._finished.load_weights(self._best)
            self._finished.finish_training()
        self._finished.steps_taken = trainer.global_step
        return self._finished

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        finished = self._finish(trainer, pl_module)
        if trainer.is_global_zero:
            announce({name: choice for name, choice in finished.choices.items() if name not in pl_module.choices})
        self._last, self._training, self._finished = pl_module.weights(), None, None
        pl_module.load_state_dict(finished.state_dict())
