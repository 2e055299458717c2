"""Notices what a subclass or a callback has done that the choice of the best weights must not undo."""

from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from torch import Tensor

_MARK = "lightning_dlrom.scored"


def as_scored(loss: Tensor) -> Tensor:
    """Mark a loss as one that the model's validation score stands for, and return it."""
    if loss.grad_fn is not None:
        loss.grad_fn.metadata[_MARK] = True  # type: ignore[index]
    return loss


def is_scored(loss: Tensor) -> bool:
    """Whether a loss depends on the weights through one marked loss alone. Lightning may have scaled it since."""
    node: Any = loss.grad_fn
    while node is not None and _MARK not in node.metadata:
        operands = [operand for operand, _ in node.next_functions if operand is not None]
        node = operands[0] if len(operands) == 1 else None
    return node is not None


class Overrides(Callback):
    """Watches the losses that are trained, and the weights at the end. It must run before the user's callbacks.

    Attributes:
        own_loss: Whether some step has trained on more, or on something else, than `SurrogateModule.loss_of` gives.
    """

    def __init__(self) -> None:
        self.own_loss = False
        self._trained: dict[str, Tensor] = {}

    def state_dict(self) -> dict[str, Any]:
        return {"own_loss": self.own_loss}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.own_loss = state_dict["own_loss"]

    def on_before_backward(self, trainer: Trainer, pl_module: Any, loss: Tensor) -> None:
        self.own_loss = self.own_loss or (pl_module.has_own_step and not is_scored(loss))

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._trained = pl_module.weights()

    def has_replaced(self, weights: dict[str, Tensor]) -> bool:
        """Whether a callback has put these in place of the trained weights at the end, as weight averaging does."""
        return not all(torch.allclose(x, weights[name], 0, 0, equal_nan=True) for name, x in self._trained.items())
