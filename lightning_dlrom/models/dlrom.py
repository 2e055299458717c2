"""The DL-ROM: an autoencoder of solutions, and a map from inputs to its latent space."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from pytorch_lightning import Callback
from torch import Tensor, nn

from lightning_dlrom.assessment.advice import Advice
from lightning_dlrom.assessment.errors import Approximation, on_arrays
from lightning_dlrom.choices import Choice, Choices
from lightning_dlrom.data.batches import Batch
from lightning_dlrom.data.module import SnapshotDataModule
from lightning_dlrom.errors import InputError
from lightning_dlrom.models.architectures import Architecture, FullSpace
from lightning_dlrom.models.base import SurrogateModule
from lightning_dlrom.models.compressed import Compressed
from lightning_dlrom.models.finishing import finish
from lightning_dlrom.models.loss import Loss
from lightning_dlrom.models.preparation import Encoded, Prepared
from lightning_dlrom.nn.networks import Finish, Networks
from lightning_dlrom.training.schedule import TwoStages

# The `centered` error that "auto" takes the advice for.
AUTO_TOLERANCE = 0.01


class DLROM(SurrogateModule):
    """u ≈ Ψ(φ(μ)), trained together with an encoder Ψ′ (Franco et al., arXiv:2310.12095).

    Args:
        latent_dim: n; "auto" takes the advice for a `centered` error of 1%.
        architecture: Prepares the networks from the snapshots; `Compressed` by default.
        loss: The weights and kinds of the three terms.
        encoder: Your own Ψ′, on batches of solutions in physical units. Give all three networks or none.
        decoder: Your own Ψ.
        reduced_map: Your own φ, on batches of inputs in physical units.

    Attributes:
        advice: What chose n, if it was "auto".
        stage: 1 or 2, for a loss with two stages.
    """

    networks: Networks
    finish: Finish | None

    def __init__(
        self,
        latent_dim: int | Literal["auto"] = "auto",
        architecture: Architecture | None = None,
        loss: Loss = Loss(),  # noqa: B008 (it is frozen)
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
        reduced_map: nn.Module | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if latent_dim != "auto" and not (isinstance(latent_dim, int | np.integer) and latent_dim >= 1):
            raise InputError(f"latent_dim must be a whole number from 1 up, or 'auto', not {latent_dim!r}.")
        if encoder is not None and decoder is not None and reduced_map is not None:
            architecture = FullSpace(encoder, decoder, reduced_map)
        elif any(network is not None for network in (encoder, decoder, reduced_map)):
            raise InputError("Give encoder, decoder and reduced_map together, or none of them.")
        self.requested_dim, self.architecture, self.loss = latent_dim, architecture or Compressed(), loss
        self.method, self.stage = self.architecture.method, 1
        self.advice: Advice | None = None

    def prepare(self, data: SnapshotDataModule, dtype: torch.dtype) -> Prepared:
        latent_dim, choices = self._latent_dim(data)
        prepared = self.architecture.prepare(data.load(), latent_dim, dtype)
        networks: Any = prepared.networks
        if not self.loss.trains_reduced_map and any(p.numel() for p in networks.decoder.parameters()):
            networks.reduced_map.requires_grad_(False)
        return replace(prepared, choices={**choices, **prepared.choices})

    def _latent_dim(self, data: SnapshotDataModule) -> tuple[int, Choices]:
        snapshots, asked = data.load(), self.requested_dim
        if (fixed := self.architecture.fixed_latent_dim(snapshots)) is not None:
            if asked not in ("auto", fixed):
                raise InputError(f"The encoder gives {fixed} numbers, but latent_dim is {asked}. Set it so.")
            return fixed, {}
        if asked == "auto":
            self.advice = advice = data.advise(AUTO_TOLERANCE, "centered")
            advised, aim = self.architecture.advised(advice), f"a centered error of {AUTO_TOLERANCE:.0%}"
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
        """Ψ′, Ψ and φ as the model answers with them: after training, with its closed-form steps."""
        return self.networks if self.finish is None else self.finish.applied_to(self.networks, self.codec)

    def network(self) -> nn.Module:
        networks = self.finished_networks
        layers = self.codec.from_input, networks.phi, networks.decoder, self.codec.to_solution
        # One flat sequence is quicker to query.
        return nn.Sequential(
            *(part for layer in layers for part in (layer if type(layer) is nn.Sequential else [layer]))
        )

    def latent(self, mu: Tensor) -> Tensor:
        """φ(μ): the latent numbers of a batch of inputs in physical units."""
        return self.finished_networks.phi(self.codec.from_input(mu.flatten(1)))

    def encode(self, u: Tensor) -> Tensor:
        """Ψ′(u): the latent numbers of a batch of solutions in physical units."""
        y = self.codec.from_solution(u.flatten(1)).to(next(self.networks.parameters()).dtype)
        return self.finished_networks.encoder(y)

    def decode(self, z: Tensor) -> Tensor:
        """Ψ(z): flat solutions in physical units, for a batch of latent numbers."""
        return self.codec.to_solution(self.finished_networks.decoder(z))

    def reconstruct(self, u: Tensor) -> Tensor:
        """Ψ(Ψ′(u)) for a batch of solutions, in physical units."""
        return self.decode(self.encode(u))

    def data_loss(self, batch: Batch, encoded: Encoded) -> Tensor:
        loss, scales, norms = self.loss, self.encoded.scales(self.loss), encoded.sizes[:, 0]
        rom, autoencoder, mismatch = self._squared(self.networks, batch, encoded)

        def of_codes(squared: Tensor) -> Tensor:
            return loss.latent_term(squared, self.networks.encoder(encoded.y) if loss.relative_latent else None)

        def of_fields(squared: Tensor) -> Tensor:
            return scales.term(squared + encoded.outside, norms, loss.relative_rom)

        alphas = loss.weights(self.stage)
        with torch.autocast(norms.device.type, enabled=False):
            return (
                alphas[0] * scales.term(rom, norms, loss.relative_rom)
                + alphas[1] * scales.term(autoencoder, norms, loss.relative_autoencoder)
                + alphas[2] * self.networks.third_term(mismatch, of_codes, of_fields)
            )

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
