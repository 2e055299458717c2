"""A model apart from any Trainer: `build` prepares it from snapshots, and `finish_training` ends it."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from lightning_dlrom.assessment.errors import Approximation, on_arrays, projection
from lightning_dlrom.choices import Choice
from lightning_dlrom.data.module import SnapshotDataModule
from lightning_dlrom.errors import InputError
from lightning_dlrom.models import calibration
from lightning_dlrom.models.kernel_fit import KernelFit
from lightning_dlrom.models.loss import Loss
from lightning_dlrom.models.preparation import EncodedSet, Prepared
from lightning_dlrom.models.stored import StoredModule
from lightning_dlrom.nn.networks import PhysicalNetworks, layers_of
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.spaces import Array, Space
from lightning_dlrom.storage.frozen import Options, freeze
from lightning_dlrom.surrogate import Surrogate
from lightning_dlrom.surrogate.bottleneck import Bottleneck
from lightning_dlrom.surrogate.derived import frozen_derived
from lightning_dlrom.training.limits import NO_TRIALS, Limits, timer_of

# The networks of all derived fields together train for at most this share of the time that the solution's took.
DERIVED_SHARE = 0.5


class BuiltModule(StoredModule, ABC):
    """The first and the last stage of a fit, and the answers in between.

    Attributes:
        snapshots: The set that the model was built from, while it is at hand.
        trial_seconds: What trials have taken since the last fit. They count in the Trainer's `max_time`.
    """

    _kernel: KernelFit | None
    loss: Loss
    method: str
    surrogate_class: ClassVar[type[Surrogate]] = Surrogate
    # A saved `forward` goes without the attributes that a file cannot hold; saving checks that it needs none.
    stores_what_it_can = True

    def __init__(self) -> None:
        super().__init__()
        self.snapshots: Snapshots | None = None
        self._data: SnapshotDataModule | None = None
        self._encoded: EncodedSet | None = None
        self._limits, self._kernel, self.trial_seconds = Limits(), None, 0.0

    # What a kind of model defines.

    @abstractmethod
    def prepare(self, data: SnapshotDataModule, dtype: torch.dtype) -> Prepared:
        """Make all that training needs, from the training and validation splits.

        Args:
            data: The snapshots.
            dtype: Of the networks.

        Returns:
            The fixed transforms, the networks, their plan and the choices made.
        """

    @abstractmethod
    def network(self) -> nn.Module:
        """The model's own layers as one map from flat inputs to flat solutions."""

    def closed_form_steps(self) -> None:
        """Improve the trained networks without gradients, and set `finish`. The model is on the CPU."""

    def forward(self, mu: Tensor) -> Tensor:
        """The predictions. An override is trained and saved too.

        Args:
            mu: Inputs in physical units, of shape (N, *input shape).

        Returns:
            Flat solutions in physical units, of shape (N, dofs).
        """
        return self.network()(mu.flatten(1))

    @property
    def has_own_forward(self) -> bool:
        """Whether a subclass has overridden `forward`."""
        return type(self).forward is not BuiltModule.forward

    @property
    def physical_networks(self) -> PhysicalNetworks | None:
        """Ψ′, Ψ and φ in physical units, for a kind of model that has them."""
        return None

    @property
    def latent_dim(self) -> int:
        """n, once the model is built."""
        return int(self.networks.latent_dim)

    # Stage 1: prepare.

    def build(self, data: SnapshotDataModule, precision: object = "32-true", limits: Limits | None = None) -> None:
        """Prepare the model for a DataModule's snapshots, unless that is done. A fit starts with this.

        Args:
            data: The snapshots.
            precision: The Trainer's. The networks are in float64 if it is "64-true", and else in float32.
            limits: The Trainer's. They shorten the trials that choose the networks.
        """
        self.attach(data)
        if self.identity is None:
            wide = str(precision).startswith("64") or self.dtype == torch.float64
            self._limits = limits or Limits()
            prepared = self.prepare(data, torch.float64 if wide else torch.float32)
            freeze(prepared.networks)  # Refuses now, not after training, what a file cannot hold.
            self.codec, self.networks, self.choices = prepared.codec, prepared.networks, prepared.choices
            self.plan, self.identity = prepared.plan, data.load().identity
            self._kernel, self.trial_seconds = prepared.kernel, prepared.trial_seconds

    def attach(self, data: SnapshotDataModule) -> None:
        """Take a DataModule's snapshots as the model's own. A built model refuses any but those of its training.

        Args:
            data: The snapshots.
        """
        self._data, self.snapshots = data, data.load_as(self.identity)

    def _take(self, description: dict[str, Any]) -> None:
        if description["identity"] != self.identity:
            self.snapshots, self._kernel = None, None
        super()._take(description)
        self._encoded = None
        if self._data is not None:
            self.attach(self._data)

    @property
    def encoded(self) -> EncodedSet:
        """The snapshots as the networks see them."""
        snapshots, dtype, kept = self._own_snapshots(), next(self.networks.parameters()).dtype, self._encoded
        if kept is None or kept.snapshots is not snapshots or kept.dtype != dtype:
            self._encoded = kept = EncodedSet(snapshots, self.codec, dtype, brief=not self.plan.trains)
        return kept

    def _own_snapshots(self) -> Snapshots:
        if self.snapshots is None or self.identity is None:
            raise InputError(
                "The model has no snapshots yet. Fit it, or call model.build(datamodule) after loading it. If its "
                "checkpoint is from before the end of a fit, follow that with model.finish_training()."
            )
        return self.snapshots

    # Stage 3: finish.

    def finish_training(self, own_loss: bool = False) -> None:
        """The closed-form steps and the calibration, for a model on the CPU. A fit ends with this.

        Args:
            own_loss: The model was trained on a loss that it cannot score. The closed-form steps might undo that
                training, so they are left out, unless the plan insists on a kernel.
        """
        self.unfinish()
        if not own_loss or self.plan.insists_on_kernel:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                self.closed_form_steps()
        elif self.plan.kernel_features:
            why = "it might undo the subclass's own loss; a term in `extra_loss` would allow it"
            self.choices["kernel"] = Choice(False, why, "--model.architecture.kernel")
        if self.loss.trains_reduced_map:
            self.surrogate()

    def unfinish(self) -> None:
        """Drop what `finish_training` gave, since the weights are about to change."""
        self.finish, self.calibration = None, None
        for name in ("kernel", "saved_autoencoder", "weights", "answered_by", *["latent_dim"] * self.plan.narrows):
            self.choices.pop(name, None)

    def validated(self) -> Self:
        """The model as it was before it learnt from the validation split, for honest errors there; or else itself."""
        return self

    def approximations(self) -> dict[str, Approximation]:
        """The maps whose errors are reported, by name; "rom" is the surrogate itself."""
        self.eval()
        pod = {} if self.snapshots is None else {"pod": projection(self.snapshots.outputs, self.latent_dim)}
        return {**pod, **self._baselines(), "rom": lambda mu, u: on_arrays(self, self.device)(mu)}

    @abstractmethod
    def _baselines(self) -> dict[str, Approximation]:
        """What the surrogate is shown beside, besides POD."""

    def surrogate(self) -> Surrogate:
        """The model on the CPU with its derived outputs, its error bounds and its check of inputs, ready to save.

        Returns:
            A copy, which further training leaves as it is.
        """
        if self.calibration is None:
            self._own_snapshots()
        twin = self.copy_on_cpu()
        network = twin._as_layer() if self.has_own_forward else twin.saved_network()
        info = {"method": self.method, "latent_dim": self.latent_dim}
        before = None if (earlier := twin.validated()) is twin else earlier.network()
        kind = self.surrogate_class
        self.calibration = calibration.renewed(self.calibration, network, self.snapshots, kind, info, before)
        calibration.check_reproduces(self.calibration, twin)
        if self.snapshots is not None and not calibration.has_learnt(self.calibration, self.snapshots):
            self.calibration = {**self.calibration, **self._learn_derived(self.snapshots, network, before or network)}
        bottleneck = twin._bottleneck(network, self.calibration["info"]["probes"][:1])
        return calibration.surrogate(self.calibration, network, kind, bottleneck)

    def _bottleneck(self, network: nn.Module, example: Array) -> Bottleneck | str:
        """Where the saved network narrows, or else why it does not."""
        if (networks := self.physical_networks) is None:
            return f"{self.method} is not an encoder and a decoder, so it has no bottleneck."
        if list(map(type, layers_of(network))) != list(map(type, layers_of(networks.chain()))):
            return (
                f"its class {type(self).__name__} has its own `forward`, which need not be Ψ(φ(μ)). The model itself "
                "has `latent`, `decode` and `encode`; load it from its checkpoint."
            )
        return Bottleneck.of(networks, example)

    def _learn_derived(self, snapshots: Snapshots, network: nn.Module, validated: nn.Module) -> dict[str, Any]:
        """Learn the derived outputs beside the finished network, and give their entries of the calibration."""
        from lightning_dlrom.models.derived import learn_derived  # It fits models, which are of this class.

        dtype = next(self.networks.parameters()).dtype
        learnt, choices = learn_derived(snapshots, network, validated, dtype, self._limits_of_derived())
        self.choices = {name: choice for name, choice in self.choices.items() if not name.startswith("derived ")}
        self.choices.update(choices)
        return {"derived": frozen_derived(learnt, network), "derived_identity": snapshots.derived_identity}

    def _limits_of_derived(self) -> Limits:
        """Derived fields get networks if the solution gained from one, unless that has used up a `max_time`."""
        answered_by = self.choices.get("answered_by")
        has_gained = self.plan.trains and (answered_by is None or answered_by.value != "kernel")
        if not has_gained or (self._trainer is not None and timer_of(self._trainer) is not None):
            return NO_TRIALS
        return Limits(steps=self.steps_taken, seconds=DERIVED_SHARE * self.steps_taken * self.plan.step_seconds)

    def saved_network(self) -> nn.Module:
        """What a surrogate runs. It is called on a copy of the model, which it may change."""
        return self.network()

    def _as_layer(self) -> nn.Module:
        """This copy without its data and its record, so that a surrogate can run its `forward`."""
        plain = Options({name: x for name, x in self.hparams.items() if isinstance(x, int | float | str | None)})
        vars(self).update(
            dict.fromkeys(("snapshots", "_data", "_encoded", "_kernel", "_limits", "identity", "calibration")),
            _hparams=plain,
        )
        return self

    def _solutions(self) -> tuple[Space, Array]:
        """The space of the solutions, and their training mean."""
        if self.snapshots is None and self.calibration is not None:
            return calibration.spaces(self.calibration)[1], self.calibration["mean"]
        return self._own_snapshots().outputs.space, self._own_snapshots().outputs.mean

    def __getstate__(self) -> dict[str, Any]:
        # The DataModule would bring its Trainer, and with it the loggers, into every copy.
        return {**super().__getstate__(), "_encoded": None, "_data": None}
