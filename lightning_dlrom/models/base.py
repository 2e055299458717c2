"""What every model shares. A fit has three stages: `build` prepares, the Trainer trains, `finish_training` ends."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np
import torch
from pytorch_lightning import Callback
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_dlrom.assessment.errors import Approximation, ErrorTally, Figures, figures, on_arrays, projection
from lightning_dlrom.choices import Choice
from lightning_dlrom.data.batches import Batch, EvaluationBatches, SetBatch
from lightning_dlrom.data.module import SnapshotDataModule
from lightning_dlrom.errors import InputError
from lightning_dlrom.metrics import FieldErrors
from lightning_dlrom.models import calibration
from lightning_dlrom.models.loss import Loss
from lightning_dlrom.models.preparation import Encoded, EncodedSet, Prepared
from lightning_dlrom.models.stored import StoredModule
from lightning_dlrom.namespace import PytorchLightningOnly
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.spaces import Array, Space
from lightning_dlrom.storage.frozen import Options, freeze
from lightning_dlrom.surrogate import Surrogate
from lightning_dlrom.training.best import BestWeights
from lightning_dlrom.training.divergence import DivergenceCheck
from lightning_dlrom.training.errors import ErrorLog
from lightning_dlrom.training.schedule import Decay, Shape
from lightning_dlrom.training.setup import Preparation
from lightning_dlrom.training.soap import SOAP
from lightning_dlrom.training.threads import CPUSettings

OptimizerCallable = Callable[[Iterable[Any]], Optimizer]

# Steps over which the default optimisers' rate rises, while their moments rest on few gradients.
WARM_UP = 20


class SurrogateModule(PytorchLightningOnly, StoredModule, ABC):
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

    loss: Loss
    method: str
    surrogate_class: ClassVar[type[Surrogate]] = Surrogate
    # A saved `forward` goes without the attributes that a file cannot hold; saving checks that it needs none.
    stores_what_it_can = True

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
        self.lr, self.make_optimizer, self.schedule, self.steps = lr, optimizer, schedule, steps
        self.weight_decay, self.threads = weight_decay, threads
        self.snapshots: Snapshots | None = None
        self._data: SnapshotDataModule | None = None
        self._encoded: EncodedSet | None = None
        self._counted: dict[str, Any] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # These three hooks hold the model together, so an override adds to them and never replaces them.
        super().__init_subclass__(**kwargs)
        for name in ("configure_callbacks", "on_save_checkpoint", "on_load_checkpoint"):
            if (theirs := getattr(cls, name)) is not (ours := getattr(SurrogateModule, name)):
                setattr(cls, name, _both(ours, theirs))

    # What a kind of model defines.

    @abstractmethod
    def prepare(self, data: SnapshotDataModule, dtype: torch.dtype) -> Prepared:
        """The fixed transforms, the networks, their plan and the choices made, for a DataModule's snapshots."""

    @abstractmethod
    def network(self) -> nn.Module:
        """The model's own layers as one map from flat inputs to flat solutions."""

    @abstractmethod
    def data_loss(self, batch: Batch, encoded: Encoded) -> Tensor:
        """The loss of a batch without `extra_loss`, given its encoding too."""

    @abstractmethod
    def squared_errors(self, batch: Batch, encoded: Encoded) -> dict[str, Tensor]:
        """‖e‖² of each sample, by approximation. The first one chooses the best weights."""

    def closed_form_steps(self) -> None:
        """Improve the trained networks without gradients, and set `finish`. The model is on the CPU."""

    # What a subclass is likely to add.

    def extra_loss(self, batch: Batch) -> Tensor | None:
        """A further term of the loss, on physical fields. It also counts when the best weights are chosen.

        Args:
            batch: Flat inputs `batch.mu` and solutions `batch.u`. `self(batch.mu)` gives the predictions.

        Returns:
            One number, or None for no term.
        """
        return None

    def forward(self, mu: Tensor) -> Tensor:
        """Flat solutions for a batch of inputs, in physical units. An override is trained and saved too."""
        return self.network()(mu.flatten(1))

    @property
    def has_own_forward(self) -> bool:
        """Whether a subclass has overridden `forward`."""
        return type(self).forward is not SurrogateModule.forward

    @property
    def is_extended(self) -> bool:
        """Whether a subclass has overridden `forward` or `extra_loss`."""
        return self.has_own_forward or type(self).extra_loss is not SurrogateModule.extra_loss

    @property
    def latent_dim(self) -> int:
        """n, once the model is built."""
        return int(self.networks.latent_dim)

    # Stage 1: prepare.

    def build(self, data: SnapshotDataModule, precision: object = "32-true") -> None:
        """Prepare the model for a DataModule's snapshots, unless that is done. A fit starts with this."""
        self.attach(data)
        if self.identity is None:
            wide = str(precision).startswith("64") or self.dtype == torch.float64
            prepared = self.prepare(data, torch.float64 if wide else torch.float32)
            freeze(prepared.networks)  # Refuses now, not after training, what a file cannot hold.
            self.codec, self.networks, self.choices = prepared.codec, prepared.networks, prepared.choices
            self.plan, self.identity = prepared.plan, data.load().identity

    def attach(self, data: SnapshotDataModule) -> None:
        """Take a DataModule's snapshots as the model's own. A built model refuses any but those of its training."""
        self._data, self.snapshots = data, data.load_as(self.identity)

    def _take(self, description: dict[str, Any]) -> None:
        super()._take(description)
        self._encoded = None
        if self._data is not None:
            self.attach(self._data)

    @property
    def encoded(self) -> EncodedSet:
        """The snapshots as the networks see them."""
        snapshots, dtype, kept = self._own_snapshots(), next(self.networks.parameters()).dtype, self._encoded
        if kept is None or kept.snapshots is not snapshots or kept.dtype != dtype:
            self._encoded = kept = EncodedSet(snapshots, self.codec, dtype)
        return kept

    def _own_snapshots(self) -> Snapshots:
        if self.snapshots is None or self.identity is None:
            raise InputError(
                "The model has no snapshots yet. Fit it, or call model.build(datamodule) after loading it."
            )
        return self.snapshots

    # Stage 2: train.

    def configure_callbacks(self) -> list[Callback]:
        divergence = DivergenceCheck()
        return [Preparation(), ErrorLog(), divergence, CPUSettings(), BestWeights(divergence), *self._more_callbacks()]

    def _more_callbacks(self) -> list[Callback]:
        return []

    def configure_optimizers(self) -> Any:
        parameters, plan = [p for p in self.parameters() if p.requires_grad], self.plan
        if self.make_optimizer is not None:
            optimizer, warm_up = self.make_optimizer(parameters), 1
        else:
            kind = SOAP if plan.preconditioned else torch.optim.AdamW
            self._planned("optimizer", None, kind.__name__)
            lr, decay = (
                self._planned("lr", self.lr, plan.lr),
                self._planned("weight_decay", self.weight_decay, plan.weight_decay),
            )
            betas: dict[str, Any] = {"betas": plan.betas} if plan.betas else {}
            optimizer, warm_up = kind(parameters, lr, weight_decay=decay, **betas), WARM_UP
        scheduler = Decay(optimizer, self.trainer, self.schedule, warm_up)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def _planned(self, option: str, given: Any, planned: Any) -> Any:
        """An option's value if the user gave one, and else the plan's, which is recorded as a choice."""
        self.choices.pop(option, None)
        if given is None:
            self.choices[option] = Choice(planned, self.plan.reason, f"--model.{option}")
        return planned if given is None else given

    def loss_of(self, batch: Any) -> Tensor:
        """The whole loss of a `Batch`, or of a pair of tensors (μ, u)."""
        batch = Batch.of(batch)
        loss, extra = self.data_loss(batch, self.encoded.batch(batch, self.device)), self.extra_loss(batch)
        return loss if extra is None else loss + extra

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = self.loss_of(batch)
        if self.trainer.world_size > 1 and isinstance(self.trainer.optimizers[0], torch.optim.LBFGS):
            # Its line search branches on the loss, so ranks hang unless they see the same one.
            loss = loss + (self.trainer.strategy.reduce(loss.detach().clone()) - loss.detach())
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        if self.trainer.state.fn != "fit":
            self._count_in_full_space(Batch.of(batch), but="pod")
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
        self._count_in_full_space(Batch.of(batch))

    def _count_in_full_space(self, batch: Batch, but: str | None = None) -> None:
        (mu, u), (space, mean) = batch.exact(), self._solutions()
        for name, approximate in self.approximations().items():
            if name != but:
                tally = self._counted.setdefault(name, ErrorTally(space, mean, True, self.device))
                tally.add(u, approximate(mu, u) if len(u) else u)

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
        rows = torch.as_tensor(mu).double().flatten(1).numpy(force=True)
        return on_arrays(self, self.device)(rows).reshape(-1, *self._solutions()[0].shape)

    def validation_score(self) -> float:
        """What the best weights minimise: the mean validation error, or the loss's first term with `extra_loss`."""
        data, modes, total = self.encoded, {module: module.training for module in self.modules()}, 0.0
        self.eval()
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            for rows in EvaluationBatches(data.snapshots, "val", 4 * self.plan.batch_size, data.dtype):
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
        for module, training in modes.items():
            module.training = training
        return total / data.snapshots.count("val")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            # Callbacks are not asked when only weights are saved.
            if isinstance(callback, BestWeights):
                checkpoint["state_dict"].update(callback.result(self.trainer, self))

    # Stage 3: finish.

    def finish_training(self) -> None:
        """The closed-form steps and the calibration, for a model on the CPU. A fit ends with this."""
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            self.closed_form_steps()
        if self.loss.trains_reduced_map:
            self.surrogate()

    def unfinish(self) -> None:
        """Drop what `finish_training` gave, since the weights are about to change."""
        self.finish, self.calibration = None, None
        for name in ("kernel", "saved_autoencoder"):
            self.choices.pop(name, None)

    def approximations(self) -> dict[str, Approximation]:
        """The maps whose errors are reported, by name; "rom" is the surrogate itself."""
        self.eval()
        pod = {} if self.snapshots is None else {"pod": projection(self.snapshots.outputs, self.latent_dim)}
        return {**pod, **self._baselines(), "rom": lambda mu, u: on_arrays(self, self.device)(mu)}

    @abstractmethod
    def _baselines(self) -> dict[str, Approximation]:
        """What the surrogate is shown beside, besides POD."""

    def surrogate(self) -> Surrogate:
        """The model on the CPU with its error bounds and its check of inputs, ready to save."""
        if self.calibration is None:
            self._own_snapshots()
        twin = self.copy_on_cpu()
        network = twin._as_layer() if self.has_own_forward else twin.saved_network()
        info = {"method": self.method, "latent_dim": self.latent_dim}
        self.calibration = calibration.renewed(self.calibration, network, self.snapshots, self.surrogate_class, info)
        calibration.check_reproduces(self.calibration, twin)
        return calibration.surrogate(self.calibration, network, self.surrogate_class)

    def saved_network(self) -> nn.Module:
        """What a surrogate runs. It is called on a copy of the model, which it may change."""
        return self.network()

    def _as_layer(self) -> nn.Module:
        """This copy without its data and its record, so that a surrogate can run its `forward`."""
        plain = Options({name: x for name, x in self.hparams.items() if isinstance(x, int | float | str | None)})
        vars(self).update(dict.fromkeys(("snapshots", "_data", "_encoded", "identity", "calibration")), _hparams=plain)
        return self

    def _solutions(self) -> tuple[Space, Array]:
        """The space of the solutions, and their training mean."""
        if self.snapshots is None and self.calibration is not None:
            return calibration.spaces(self.calibration)[1], self.calibration["mean"]
        return self._own_snapshots().outputs.space, self._own_snapshots().outputs.mean

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_encoded": None}


def _without_mean(found: Figures) -> Figures:
    return {key: value for key, value in found.items() if key != "mean"}


def _both(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    """A hook that runs ours and then an override. Ours may run twice, so it must not mind that."""

    @functools.wraps(theirs)
    def hook(self: SurrogateModule, *args: Any) -> Any:
        callbacks, more = ours(self, *args), theirs(self, *args)
        if callbacks is None:
            return more
        kinds = {type(callback) for callback in callbacks}
        more = [more] if isinstance(more, Callback) else more or []
        return callbacks + [callback for callback in more if type(callback) not in kinds]

    return hook
