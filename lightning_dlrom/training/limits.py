"""What a Trainer allows a fit, as far as the trials before training must know it."""

import math
from dataclasses import dataclass
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Timer

# What Lightning sets if it is given no limit.
LIGHTNINGS_EPOCHS = 1000
# The attribute that marks a Trainer whose user gave no `max_epochs`.
_OPEN_EPOCHS = "_dlrom_open_epochs"


@dataclass(frozen=True)
class Limits:
    """The user's limits on training. Each is infinite if it was not given.

    Attributes:
        steps: Of the optimiser.
        epochs: Passes over the training split.
        seconds: For trials and training together.
    """

    steps: float = math.inf
    epochs: float = math.inf
    seconds: float = math.inf

    @classmethod
    def of(cls, trainer: Trainer) -> "Limits":
        """Those of a Trainer."""
        is_default = trainer.max_epochs == LIGHTNINGS_EPOCHS and hasattr(trainer, _OPEN_EPOCHS)
        epochs = None if is_default else trainer.max_epochs
        return cls(_limit(trainer.max_steps), _limit(epochs), _seconds(timer_of(trainer)))

    @classmethod
    def of_options(cls, options: dict[str, Any]) -> "Limits":
        """Those of a Trainer with these arguments."""
        timer = Timer(options["max_time"]) if options.get("max_time") else None
        steps = int(options.get("fast_dev_run") or 0) or options.get("max_steps")
        return cls(_limit(steps), _limit(options.get("max_epochs")), _seconds(timer))

    @property
    def counts_steps(self) -> bool:
        """Whether the user has said how many steps to take."""
        return min(self.steps, self.epochs) < math.inf

    def most_steps(self, samples: int, batch_size: int) -> float:
        """The steps allowed on so many training samples."""
        return min(self.steps, self.epochs * max(1, samples // batch_size))


NO_TRIALS = Limits(steps=0)
"""For a model whose networks are about to be replaced, by a checkpoint's or by the first rank's."""


def note_open_epochs(trainer: Trainer) -> None:
    """Remember if a Trainer has no `max_epochs`. Once it runs, its default looks like a user's 1000."""
    if trainer.max_epochs is None:
        setattr(trainer, _OPEN_EPOCHS, True)


def timer_of(trainer: Any) -> Timer | None:
    """The callback that keeps a Trainer's `max_time`, if it has one."""
    return next((callback for callback in trainer.callbacks if isinstance(callback, Timer)), None)


def _limit(value: int | None) -> float:
    return math.inf if value is None or value < 0 else value


def _seconds(timer: Timer | None) -> float:
    remaining = None if timer is None else timer.time_remaining()
    return math.inf if remaining is None else remaining
