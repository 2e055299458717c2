"""The second stage of a fit, which every model shares: Lightning's hooks, the loss and the optimiser."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback
from torch import Tensor
from torch.optim import Optimizer

from lightning_dlrom.assessment.errors import (
    Approximation,
    ErrorTally,
    Figures,
    OwnShapes,
    add_to_each,
    figures,
    on_arrays,
)
from lightning_dlrom.choices import Choice
from lightning_dlrom.data.batches import VAL_BATCH_FACTOR, Batch, EvaluationBatches, SetBatch
from lightning_dlrom.errors import InputError
from lightning_dlrom.metrics import FieldErrors
from lightning_dlrom.models.built import BuiltModule
from lightning_dlrom.models.preparation import Encoded
from lightning_dlrom.namespace import PytorchLightningOnly
from lightning_dlrom.spaces import Array
from lightning_dlrom.training.best import BestWeights
from lightning_dlrom.training.devices import on_cpu
from lightning_dlrom.training.divergence import DivergenceCheck
from lightning_dlrom.training.errors import ErrorLog
from lightning_dlrom.training.overrides import Overrides, as_scored
from lightning_dlrom.training.schedule import WARM_UP, Decay, ManualDecay, Shape
from lightning_dlrom.training.setup import Preparation, put_first
from lightning_dlrom.training.threads import CPUSettings

OptimizerCallable = Callable[[Iterable[Any]], Optimizer]


class SurrogateModule(PytorchLightningOnly, BuiltModule):
    """A model that is built from snapshots, trained by any Trainer, and ends as a `Surrogate`.

    A subclass may override any of Lightning's hooks, with or without `super()`.

    Args:
        lr: The peak learning rate; by default the architecture's choice, or the given optimiser's.
        optimizer: Makes the optimiser from the parameters; by default SOAP, or AdamW in full space.
        schedule: How the learning rate falls to zero over the Trainer's steps, epochs or time.
        steps: How long `fit` trains if the Trainer is given no limit; by default the architecture's choice.
        weight_decay: Of the default optimiser; by default the architecture's choice.
        threads: CPU threads that train; by default one for small networks, and else all.
    """

    def __init__(
        self,
        lr: float | None = None,
        optimizer: OptimizerCallable | None = None,
        schedule: Shape = "linear",
        steps: int | None = None,
        weight_decay: float | None = None,
        threads: int | None = None,
    ) -> None:
        super().__init__()
        if any(value is not None and not value > 0 for value in (lr, steps, threads)):
            raise InputError(f"lr, steps and threads must be positive, not {lr}, {steps} and {threads}.")
        self.requested_lr, self.make_optimizer, self.schedule, self.steps = lr, optimizer, schedule, steps
        self.weight_decay, self.threads = weight_decay, threads
        self._counted: dict[str, Any] = {}
        self._is_scoring = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # These three hooks hold the model together, so an override adds to them and never replaces them.
        super().__init_subclass__(**kwargs)
        for name in ("configure_callbacks", "on_save_checkpoint", "on_load_checkpoint"):
            if (theirs := getattr(cls, name)) is not (ours := getattr(SurrogateModule, name)):
                setattr(cls, name, _both(ours, theirs))

    # What a kind of model defines.

    @abstractmethod
    def data_loss(self, batch: Batch, encoded: Encoded) -> Tensor:
        """The loss of a batch without `extra_loss`.

        Args:
            batch: N snapshots in physical units.
            encoded: The same after the model's fixed transforms, such as the projection on its bases.

        Returns:
            One number.
        """

    @abstractmethod
    def squared_errors(self, batch: Batch, encoded: Encoded) -> dict[str, Tensor]:
        """The squared error ‖e‖² of each sample.

        Args:
            batch: N snapshots in physical units.
            encoded: The same after the model's fixed transforms, such as the projection on its bases.

        Returns:
            A tensor of shape (N,) for each approximation, such as "rom". The first one chooses the best weights.
        """

    # What a subclass is likely to add.

    def extra_loss(self, batch: Batch) -> Tensor | None:
        """A further term of the loss, on physical fields. It also counts when the best weights are chosen.

        Args:
            batch: Flat inputs `batch.mu` and solutions `batch.u`. `self(batch.mu)` gives the predictions.

        Returns:
            One number, or None for no term.
        """
        return None

    @property
    def is_extended(self) -> bool:
        """Whether a subclass has overridden `forward` or `extra_loss`."""
        return self.has_own_forward or type(self).extra_loss is not SurrogateModule.extra_loss

    @property
    def has_own_step(self) -> bool:
        """Whether a subclass has overridden `training_step` or `loss_of`."""
        kind = type(self)
        return kind.training_step is not SurrogateModule.training_step or kind.loss_of is not SurrogateModule.loss_of

    @property
    def lr(self) -> float | None:
        """The peak learning rate that was asked for, or else the plan's once the model is built."""
        planned = self.requested_lr is None and self.make_optimizer is None and self.identity is not None
        return self.plan.lr if planned else self.requested_lr

    @lr.setter
    def lr(self, rate: float | None) -> None:
        self.requested_lr = rate

    # Lightning's hooks.

    def configure_callbacks(self) -> list[Callback]:
        divergence, overrides = DivergenceCheck(), Overrides()
        # Lightning puts a model's callbacks after the user's, which may copy, freeze or average the networks.
        put_first(self._trainer, [Preparation(), overrides])
        manual = [] if self.automatic_optimization else [ManualDecay()]
        best = BestWeights(divergence, overrides)
        return [ErrorLog(), divergence, CPUSettings(), best, *manual, *self._more_callbacks()]

    def _more_callbacks(self) -> list[Callback]:
        return []

    def configure_optimizers(self) -> Any:
        parameters: list[Tensor] = [p for p in self.parameters() if p.requires_grad]
        plan = self.plan
        if self.make_optimizer is not None:
            optimizer, warm_up = self.make_optimizer(parameters), 1
        else:
            lr = self._planned("lr", self.requested_lr, plan.lr)
            decay = self._planned("weight_decay", self.weight_decay, plan.weight_decay)
            optimizer, warm_up = plan.optimizer(parameters, lr, decay), WARM_UP
            self._planned("optimizer", None, type(optimizer).__name__)
        scheduler = Decay(optimizer, self.trainer, self.schedule, warm_up)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def _planned(self, option: str, given: Any, planned: Any) -> Any:
        """An option's value if the user gave one, and else the plan's, which is recorded as a choice."""
        self.choices.pop(option, None)
        if given is None:
            self.choices[option] = Choice(planned, self.plan.reason, f"--model.{option}")
        return planned if given is None else given

    def loss_of(self, batch: Any) -> Tensor:
        """The whole loss, with `extra_loss`.

        Args:
            batch: A `Batch`, or a pair of tensors (μ, u) in physical units.

        Returns:
            One number.
        """
        batch = Batch.of(batch)
        loss, extra = self.data_loss(batch, self.encoded.batch(batch, self.device)), self.extra_loss(batch)
        loss = loss if extra is None else loss + extra
        return as_scored(loss) if self.has_own_step else loss

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = self.loss_of(batch)
        if self.trainer.world_size > 1 and isinstance(self.trainer.optimizers[0], torch.optim.LBFGS):
            # Its line search branches on the loss, so ranks hang unless they see the same one.
            loss = loss + (self.trainer.strategy.reduce(loss.detach().clone()) - loss.detach())
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        if self.trainer.state.fn != "fit":
            self._count_in_full_space(Batch.of(batch), self.validated().approximations(), but="pod")
            return
        # A rank may hold no sample; it must still run the networks, and take part when the errors are summed.
        batch, count = Batch.of(batch), None
        if isinstance(batch, SetBatch) and not len(batch.rows):
            batch, count = SetBatch(batch.snapshots, "val", np.zeros(1, np.int64), batch.dtype).to(self.device), 0
        encoded = self.encoded.batch(batch, self.device)
        with torch.autocast(self.device.type, enabled=False):
            for name, squared in self.squared_errors(batch, encoded).items():
                metric = self._counted.setdefault(name, FieldErrors().to(self.device))
                metric.update(squared.sqrt()[:count], *encoded.sizes[:count].T)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._count_in_full_space(Batch.of(batch), self.approximations())

    def _count_in_full_space(
        self, batch: Batch, approximations: dict[str, Approximation], but: str | None = None
    ) -> None:
        (mu, u), (space, mean) = batch.exact(), self._solutions()
        names = [name for name in approximations if name != but]
        tallies = [self._counted.setdefault(name, ErrorTally(space, mean, True, self.device)) for name in names]
        shapes = OwnShapes.of(batch.snapshots, batch.split, batch.rows) if isinstance(batch, SetBatch) else None
        add_to_each(tallies, u, [approximations[name](mu, u) if len(u) else u for name in names], shapes)

    def counted_errors(self) -> dict[str, Figures]:
        """The figures of the samples that validation or test steps have seen since the last call, over all ranks."""
        counted, self._counted = self._counted, {}
        return {
            # During a fit `mean` is left out, since it would be in the networks' units.
            name: tally.overall() if isinstance(tally, ErrorTally) else _without_mean(figures(tally))
            for name, tally in counted.items()
        }

    def predict_step(self, batch: Any, batch_idx: int) -> Array:
        mu = batch.exact()[0] if isinstance(batch, Batch) else (batch if isinstance(batch, Tensor) else batch[0])
        rows = torch.as_tensor(mu).double().reshape(len(mu), -1).numpy(force=True)
        return on_arrays(self, self.device)(rows).reshape(-1, *self._solutions()[0].shape)

    def validation_score(self) -> float:
        """What the best weights minimise: the mean validation error, or the loss's first term with `extra_loss`."""
        data, total = self.encoded, 0.0
        with self._scoring():
            for rows in EvaluationBatches(data.snapshots, "val", VAL_BATCH_FACTOR * self.plan.batch_size, data.dtype):
                batch = rows.to(self.device)
                encoded = data.batch(batch, self.device)
                squared = next(iter(self.squared_errors(batch, encoded).values()))
                with torch.enable_grad():  # The term may differentiate the model.
                    extra = self.extra_loss(batch)
                if extra is None:
                    score = squared.sqrt().double().mean()
                else:
                    first = data.scales(self.loss).term(squared, encoded.sizes[:, 0], self.loss.relative_rom)
                    score = (self.loss.rom or 1.0) * first + extra
                total += float(score) * len(squared)
        return total / data.snapshots.count("val")

    @contextmanager
    def _scoring(self) -> Iterator[None]:
        """Evaluation mode, without gradients, mixed precision or logs."""
        modes, self._is_scoring = {module: module.training for module in self.modules()}, True
        self.eval()
        try:
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                yield
        finally:
            self._is_scoring = False
            for module, training in modes.items():
                module.training = training

    def log(self, *args: Any, **kwargs: Any) -> None:
        """As Lightning's. `extra_loss` may log too: what it logs while the weights are scored is dropped."""
        if not self._is_scoring:
            super().log(*args, **kwargs)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            # Callbacks are not asked when only weights are saved.
            if isinstance(callback, BestWeights):
                checkpoint["state_dict"].update(callback.result(self.trainer, self))
        checkpoint["state_dict"] = on_cpu(checkpoint["state_dict"])


def _without_mean(found: Figures) -> Figures:
    return {key: value for key, value in found.items() if key != "mean"}


def _both(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    """A hook that runs ours and then an override. Ours may run twice, so it must not mind that."""

    @functools.wraps(theirs)
    def hook(self: SurrogateModule, *args: Any, **kwargs: Any) -> Any:
        callbacks, more = ours(self, *args, **kwargs), theirs(self, *args, **kwargs)
        if callbacks is None:
            return more
        kinds = {type(callback) for callback in callbacks}
        more = [more] if isinstance(more, Callback) else more or []
        # Ours come last, so that they finish the weights that the others leave.
        return [callback for callback in more if type(callback) not in kinds] + callbacks

    return hook
