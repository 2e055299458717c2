"""Signs that training has diverged."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_dlrom.errors import TrainingError


def diverged(step: int, sign: str) -> TrainingError:
    """The error to raise."""
    return TrainingError(f"Training diverged by step {step}: {sign}. Lower --model.lr.")


@dataclass
class LossWatch:
    """Collects losses and checks them in bulk, since reading each one costs a good part of a step.

    Attributes:
        history: The "first" loss and the "peak" of the means so far.
        recent: Losses since the last `mean`.
    """

    history: dict[str, float] = field(default_factory=dict)
    recent: list[Tensor] = field(default_factory=list)

    def mean(self, step: int, over_ranks: Callable[[Tensor], Tensor]) -> float:
        """The mean of the recent losses, which must be finite."""
        losses = torch.stack(self.recent).double()
        self.recent.clear()
        first, mean = (float(over_ranks(x)) for x in (losses[0].clone(), losses.mean()))
        self.history.setdefault("first", first)
        self.history["peak"] = max(self.history.get("peak", 0.0), mean)
        if not math.isfinite(mean):
            raise diverged(step, "the loss is not finite")
        return mean

    def check_end(self, step: int, error: float, best: float) -> None:
        """Raise if the last validation error is not finite, or is still far from the best after a blow-up."""
        if not math.isfinite(error):
            raise diverged(step, "the validation error is not finite")
        peak = self.history.get("peak", 0.0)
        if peak > 100 * max(self.history.get("first", 0.0), 1.0) and error > 2 * best:
            raise diverged(step, f"the loss rose to {peak:.3g} and did not recover")
