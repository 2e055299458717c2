"""The DL-ROM: an autoencoder of solutions, and a map from inputs to its latent space."""

import copy
import math
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import torch
from pytorch_lightning import Callback, Trainer
from torch import Tensor, nn

from lightning_dlrom.assessment.advice import Advice
from lightning_dlrom.assessment.errors import Approximation, on_arrays
from lightning_dlrom.choices import Choice, Choices
from lightning_dlrom.data.batches import Batch
from lightning_dlrom.data.module import SnapshotDataModule
from lightning_dlrom.errors import InputError
from lightning_dlrom.models.architectures import Architecture, FullSpace, Request
from lightning_dlrom.models.base import SurrogateModule
from lightning_dlrom.models.compressed import Compressed
from lightning_dlrom.models.finishing import finish
from lightning_dlrom.models.kernel_fit import best_kernel
from lightning_dlrom.models.loss import Loss
from lightning_dlrom.models.narrowing import narrowed
from lightning_dlrom.models.preparation import Encoded, Prepared
from lightning_dlrom.models.transforms import kernel_transforms
from lightning_dlrom.models.trials import train_briefly
from lightning_dlrom.models.unaided import unaided_error
from lightning_dlrom.nn.networks import Finish, Narrowed, Networks, PhysicalNetworks
from lightning_dlrom.training.limits import Limits, note_open_epochs
from lightning_dlrom.training.schedule import TwoStages

# The `centered` error that "auto" takes the advice for, with an architecture that cannot choose n itself.
USUAL_TOLERANCE = 0.01
# When the validation split joins, the networks train on for this many times its share of their steps so far, and
# from this share of their learning rate. Set on the development half of the benchmark suite.
JOINING_STEPS, JOINING_RATE = 1.5, 0.2


class DLROM(SurrogateModule):
    """u ≈ Ψ(φ(μ)), trained together with an encoder Ψ′ (Franco et al., arXiv:2310.12095).

    Args:
        latent_dim: n; "auto" is the smallest at which the autoencoder no longer limits the error.
        architecture: Prepares the networks from the snapshots; `Compressed` by default.
        loss: The weights and kinds of the three terms.
        encoder: Your own Ψ′, on batches of solutions in physical units. Give all three networks or none.
        decoder: Your own Ψ.
        reduced_map: Your own φ, on batches of inputs in physical units.
        latent_tolerance: With "auto", take instead the smallest n that is advised for this `centered` error.

    Attributes:
        advice: What chose n, if a tolerance did.
        stage: 1 or 2, for a loss with two stages.
    """

    networks: Networks
    finish: Finish | Narrowed | None

    def __init__(
        self,
        latent_dim: int | Literal["auto"] = "auto",
        architecture: Architecture | None = None,
        loss: Loss = Loss(),  # noqa: B008 (it is frozen)
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
        reduced_map: nn.Module | None = None,
        latent_tolerance: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if latent_tolerance is not None and latent_dim != "auto":
            raise InputError(f"latent_tolerance chooses n, but latent_dim is {latent_dim}. Set that to 'auto'.")
        if latent_dim != "auto" and not (isinstance(latent_dim, int | np.integer) and latent_dim >= 1):
            raise InputError(f"latent_dim must be a whole number from 1 up, or 'auto', not {latent_dim!r}.")
        if encoder is not None and decoder is not None and reduced_map is not None:
            architecture = FullSpace(encoder, decoder, reduced_map)
        elif any(network is not None for network in (encoder, decoder, reduced_map)):
            raise InputError("Give encoder, decoder and reduced_map together, or none of them.")
        self.requested_dim, self.architecture, self.loss = latent_dim, architecture or Compressed(), loss
        self.method, self.stage, self.latent_tolerance = self.architecture.method, 1, latent_tolerance
        self.advice: Advice | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning hands over its Trainer before it fills in the default limit, and calls no hook in between.
        if name == "trainer" and isinstance(value, Trainer):
            note_open_epochs(value)
        super().__setattr__(name, value)

    def build(self, data: SnapshotDataModule, precision: object = "32-true", limits: Limits | None = None) -> None:
        with data.working():
            self.attach(data)  # A set that is not this model's is refused before anything is spent on it.
            data.teach(unaided_error)
        super().build(data, precision, limits)

    def prepare(self, data: SnapshotDataModule, dtype: torch.dtype) -> Prepared:
        latent_dim, choices = self._latent_dim(data)
        limits = replace(self._limits, steps=min(self._limits.steps, self.steps or math.inf))
        if data.batch_size is not None:  # An epoch is then as many steps for every candidate.
            steps = limits.most_steps(data.load().inputs.n_augmented, data.batch_size)
            limits = replace(limits, steps=steps, epochs=math.inf)
        request = Request(latent_dim, dtype, self.loss, limits, self.is_extended or self.has_own_step)
        prepared = self.architecture.search(data.load(), request)
        networks: Any = prepared.networks
        if not self.loss.trains_reduced_map and any(p.numel() for p in networks.decoder.parameters()):
            networks.reduced_map.requires_grad_(False)
        return replace(prepared, choices={**choices, **prepared.choices})

    def _latent_dim(self, data: SnapshotDataModule) -> tuple[int | None, Choices]:
        """n, or None if the architecture is to choose it."""
        snapshots, asked = data.load(), self.requested_dim
        if (fixed := self.architecture.fixed_latent_dim(snapshots)) is not None:
            if asked not in ("auto", fixed):
                raise InputError(f"The encoder gives {fixed} numbers, but latent_dim is {asked}. Set it so.")
            return fixed, {}
        if asked == "auto":
            if self.latent_tolerance is None and self.architecture.chooses_latent_dim:
                return None, {}
            tolerance = USUAL_TOLERANCE if self.latent_tolerance is None else self.latent_tolerance
            self.advice = advice = data.advise(tolerance, "centered")
            advised, aim = self.architecture.advised(advice), f"a centered error of {100 * tolerance:g}%"
            why = (
                f"by the {advice.bound}, for {aim}"
                if advice.supported
                else f"no n is shown to reach {aim}, and more modes no longer help"
            )
            return advised, {"latent_dim": Choice(advised, why, "--model.latent_dim")}
        count, size = snapshots.count("train"), snapshots.outputs.space.size
        if asked > min(count, size):
            raise InputError(
                f"latent_dim {asked} is more than {count} training snapshots of {size} values can support. "
                f"Use at most {min(count, size)}, or 'auto'."
            )
        return int(asked), {}

    @property
    def finished_networks(self) -> Networks:
        """Ψ′, Ψ and φ between the codec's maps, with the closed-form steps that work there."""
        return self.finish.applied_to(self.networks, self.codec) if isinstance(self.finish, Finish) else self.networks

    @property
    def physical_networks(self) -> PhysicalNetworks:
        """Ψ′, Ψ and φ as the model answers with them, in physical units."""
        if isinstance(self.finish, Narrowed):
            return self.finish.final or self.finish.validated
        return PhysicalNetworks.of(self.finished_networks, self.codec)

    @property
    def latent_dim(self) -> int:
        """n, once the model is built. "auto" narrows it when the fit ends."""
        return int(self.physical_networks.latent_dim)

    def validated(self) -> Self:
        if not isinstance(self.finish, Narrowed) or self.finish.final is None:
            return self
        twin = copy.copy(self)
        twin._modules = {**self._modules, "finish": Narrowed(self.finish.validated)}
        return twin

    def network(self) -> nn.Module:
        return self.physical_networks.chain()

    def latent(self, mu: Tensor) -> Tensor:
        """φ(μ): the latent numbers of a batch of inputs in physical units.

        Args:
            mu: Of shape (N, *input shape), or flat rows.

        Returns:
            A tensor of shape (N, n).
        """
        return self.physical_networks.phi(mu.flatten(1))

    def encode(self, u: Tensor) -> Tensor:
        """Ψ′(u): the latent numbers of a batch of solutions in physical units.

        Args:
            u: Of shape (N, *output shape), or flat rows.

        Returns:
            A tensor of shape (N, n).
        """
        if isinstance(self.finish, Narrowed):
            return self.physical_networks.encoder(u.flatten(1))
        y = self.codec.from_solution(u.flatten(1)).to(next(self.networks.parameters()).dtype)
        return self.finished_networks.encoder(y)

    def decode(self, z: Tensor) -> Tensor:
        """Ψ(z): flat solutions in physical units, for a batch of latent numbers.

        Args:
            z: Of shape (N, n).

        Returns:
            A tensor of shape (N, output size).
        """
        return self.physical_networks.decoder(z)

    def reconstruct(self, u: Tensor) -> Tensor:
        """Ψ(Ψ′(u)) for a batch of solutions, in physical units.

        Args:
            u: Of shape (N, *output shape), or flat rows.

        Returns:
            A tensor of shape (N, output size).
        """
        return self.decode(self.encode(u))

    def data_loss(self, batch: Batch, encoded: Encoded) -> Tensor:
        squared = self._squared(self.networks, batch, encoded)
        return self.loss.total(self.networks, encoded, squared, self.encoded.scales(self.loss), self.stage)

    def _squared(self, networks: Networks, batch: Batch, encoded: Encoded) -> tuple[Tensor, Tensor, Tensor]:
        """‖u − model(μ)‖², ‖u − Ψ(Ψ′(u))‖² and the reduced map's squared mismatch, for each sample."""
        rom, autoencoder, mismatch = networks(encoded.x, encoded.y)
        rom = (
            self.encoded.squared_norm(self(batch.mu).flatten(1) - batch.u)
            if self.has_own_forward
            else rom + encoded.outside
        )
        return rom, autoencoder + encoded.outside, mismatch

    def squared_errors(self, batch: Batch, encoded: Encoded) -> dict[str, Tensor]:
        rom, autoencoder, _ = self._squared(self.finished_networks, batch, encoded)
        return (
            {"rom": rom, "autoencoder": autoencoder} if self.loss.trains_reduced_map else {"autoencoder": autoencoder}
        )

    def _more_callbacks(self) -> list[Callback]:
        return [TwoStages(self.loss.two_stage)] if self.loss.two_stage else []

    def closed_form_steps(self) -> None:
        if self.plan.narrows:
            self._narrow()
        else:
            self._correct()

    def _narrow(self) -> None:
        snapshots, dtype, architecture = self.encoded.snapshots, self.encoded.dtype, self.architecture
        if isinstance(architecture, Compressed) and architecture.kernel and self._kernel is None:
            # A checkpoint does not hold the tuned kernel, but its record says which transforms it had.
            transforms = kernel_transforms(architecture, snapshots, self.choices)
            with torch.enable_grad():
                self._kernel = best_kernel(snapshots, transforms, dtype, self.loss.floor)
        kernel = self._kernel if getattr(architecture, "kernel", False) else None
        trained = PhysicalNetworks.of(self.networks.fixed(), self.codec)
        self.finish, choices = narrowed(snapshots, trained, kernel, self._refined, self.loss.floor, dtype, self.plan)
        self.choices.update(choices)

    def _refined(self) -> PhysicalNetworks:
        """A copy of the networks after a short further training, on the training and validation splits together."""
        data, networks = self.encoded, copy.deepcopy(self.networks)
        both = Encoded(*map(torch.cat, zip(data.split("train"), data.split("val"), strict=True)))
        steps = int(JOINING_STEPS * self.steps_taken * data.snapshots.count("val") / len(both.x))
        plan = replace(self.plan, lr=JOINING_RATE * (self.requested_lr or self.plan.lr))
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)  # So a resumed fit, and every rank, ends alike.
            train_briefly(networks, both, plan, self.loss, data.scales(self.loss), steps)
        return PhysicalNetworks.of(networks.fixed(), self.codec)

    def _correct(self) -> None:
        plan = self.plan if self.loss.trains_reduced_map else replace(self.plan, kernel_features=0)
        # The steps know nothing of a subclass's own loss or forward, and must not undo what those have trained.
        checked = self.is_extended and not plan.insists_on_kernel
        before = self.validation_score() if checked else np.inf
        self.finish, choices = finish(self.networks, self.codec, self.encoded, self.encoded.scales(self.loss), plan)
        if checked and self.finish is not None and self.validation_score() > before:
            why = "with the model's own forward and loss, it is worse on validation"
            self.finish, choices = None, {"kernel": Choice(False, why, "--model.architecture.kernel")}
        self.choices.update(choices)

    def _baselines(self) -> dict[str, Approximation]:
        return {"autoencoder": lambda mu, u: on_arrays(self.reconstruct, self.device)(u)}

    def _holders(self) -> list[Any]:
        return [self, self.architecture, *vars(self.architecture).values()]
