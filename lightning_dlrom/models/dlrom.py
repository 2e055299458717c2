"""The DL-ROM: an autoencoder of solutions, and a map from inputs to its latent space."""

import logging
from itertools import starmap
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_dlrom.assessment.advice import Advice
from lightning_dlrom.assessment.errors import Approximation, on_arrays, projection
from lightning_dlrom.assessment.trust import calibrated
from lightning_dlrom.errors import InputError
from lightning_dlrom.models.architectures import Architecture, FullSpace
from lightning_dlrom.models.base import Batch, SurrogateModule
from lightning_dlrom.models.compressed import Compressed
from lightning_dlrom.models.correction import correction
from lightning_dlrom.models.loss import Loss
from lightning_dlrom.models.plan import Plan
from lightning_dlrom.models.reduction import stacked
from lightning_dlrom.nn.networks import Codec, Networks
from lightning_dlrom.snapshots import Snapshots, Split
from lightning_dlrom.spaces import Array
from lightning_dlrom.surrogate import Surrogate

log = logging.getLogger(__name__)

AUTO_TOLERANCE = 0.01


class DLROM(SurrogateModule):
    """u ≈ Ψ(φ(μ)), trained together with an encoder Ψ′ (Franco et al., arXiv:2310.12095).

    Args:
        latent_dim: n; "auto" takes the advice for a `centered` error of 1%.
        architecture: Builds the networks from the snapshots; `Compressed` by default.
        loss: The weights and kinds of the three terms.
        encoder: Your own Ψ′, on batches of solutions in physical units. Give all three networks or none.
        decoder: Your own Ψ.
        reduced_map: Your own φ, on batches of inputs in physical units.

    Attributes:
        advice: What chose n, if it was "auto".
    """

    codec: Codec
    networks: Networks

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
        self.advice: Advice | None = None

    def _build(self, data: Any, dtype: torch.dtype) -> tuple[nn.Module, nn.Module, Plan]:
        snapshots: Snapshots = data.load()
        latent_dim = self.architecture.fixed_latent_dim(snapshots)
        if latent_dim is not None and self.requested_dim not in ("auto", latent_dim):
            raise InputError(
                f"The encoder gives {latent_dim} numbers, but latent_dim is {self.requested_dim}. Set it so."
            )
        if latent_dim is None and self.requested_dim == "auto":
            self.advice = advice = data.advise(AUTO_TOLERANCE, "centered")
            latent_dim = self.architecture.advised(advice)
            log.info("Latent dimension: %d. %s", latent_dim, "" if advice.supported else advice.notes[0])
        elif latent_dim is None:
            latent_dim, most = int(self.requested_dim), min(snapshots.count("train"), snapshots.outputs.space.size)
            if latent_dim > most:
                raise InputError(
                    f"latent_dim {latent_dim} is more than {snapshots.count('train')} training snapshots of "
                    f"{snapshots.outputs.space.size} values can support. Use at most {most}, or 'auto'."
                )
        codec, networks, plan = self.architecture.build(snapshots, latent_dim, dtype)
        if not (self.loss.rom or self.loss.latent) and any(p.numel() for p in networks.decoder.parameters()):
            networks.reduced_map.requires_grad_(False)
        return codec, networks, plan

    def encode(self, snapshots: Snapshots, split: Split) -> Batch:
        codec, outputs = self.codec, snapshots.outputs
        device, dtype = codec.weights.device, next(self.networks.parameters()).dtype
        weights = codec.weights.double().cpu().numpy()

        def encoded(mu: Array, u: Array) -> list[Tensor]:
            y = codec.packer(torch.from_numpy(u).to(device)).cpu()
            norm, deviation = outputs.space.norm(u * weights), outputs.space.norm((u - outputs.mean) * weights)
            outside = np.zeros(len(u))
            if codec.offset is not None:
                # By Pythagoras, what the basis misses is a constant of each sample.
                whole = deviation if codec.offset.any() else norm
                outside = (whole**2 - y.square().sum(dim=1).numpy()).clip(0)
            found = codec.reader(torch.from_numpy(mu).to(device)).cpu(), y, torch.from_numpy(outside)
            return [*(x.to(dtype) for x in found), torch.from_numpy(norm), torch.from_numpy(deviation)]

        count = outputs.n_augmented if split == "train" else snapshots.count(split)
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            columns = stacked(starmap(encoded, snapshots.blocks(split, augmented=split == "train")), count)
        batch = dict(zip(("mu", "y", "outside", "norm", "deviation"), columns, strict=True))
        factors = self.loss.factors(batch["norm"].numpy(), batch["deviation"].numpy(), 1 / weights.mean())
        batch["factors"] = torch.from_numpy(factors).to(dtype)
        return {name: batch[name] for name in ("mu", "y", "outside", "factors")} if split == "train" else batch

    def loss_of(self, batch: Batch) -> Tensor:
        loss, networks, factors = self.loss, self.networks, batch["factors"]
        rom, autoencoder, mismatch = networks(batch["mu"], batch["y"])
        alphas = loss.weights(self.progress)
        with torch.autocast(factors.device.type, enabled=False):
            if networks.through_encoder:
                third = loss.term(mismatch + batch["outside"], factors, loss.relative_rom)
            elif loss.relative_latent:
                sizes = networks.encoder(batch["y"]).detach().flatten(1).norm(dim=1)
                third = ((mismatch + 1e-24).sqrt() / sizes.clamp_min(loss.floor * sizes.mean() + 1e-12)).mean()
            else:
                third = mismatch.mean()
            return (
                alphas[0] * loss.term(rom + batch["outside"], factors, loss.relative_rom)
                + alphas[1] * loss.term(autoencoder + batch["outside"], factors, loss.relative_autoencoder)
                + alphas[2] * third
            )

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if self.loss.two_stage:
            networks = self.networks
            first = self.progress < self.loss.two_stage
            for resting in [networks.reduced_map] if first else [networks.encoder, networks.decoder]:
                resting.zero_grad()

    def error_norms(self, batch: Batch) -> Batch:
        rom, autoencoder, _ = self.networks(batch["mu"], batch["y"])
        if self.finish is not None:
            rom = self.networks.squared_norm(self.networks.decoder(self._phi(batch["mu"])) - batch["y"])
        errors = {"rom": (rom + batch["outside"]).sqrt(), "autoencoder": (autoencoder + batch["outside"]).sqrt()}
        return errors if self.loss.rom or self.loss.latent else {"autoencoder": errors["autoencoder"]}

    def finishing(self, networks: Networks) -> nn.Module | None:
        if not (self.plan.kernel_features and (self.loss.rom or self.loss.latent)):
            return None
        snapshots = self._trained_snapshots()
        # The library's own batches hold the encoded split already.
        train = getattr(self.trainer.train_dataloader, "tensors", None) or self.encode(snapshots, "train")
        return correction(networks, self.plan.kernel_features, train, self.encode(snapshots, "val"))

    @property
    def _phi(self) -> nn.Module:
        return self.networks.phi if self.finish is None else self.finish.to(self.device).around(self.networks.phi)

    def forward(self, mu: Tensor) -> Tensor:
        """Flat solutions for a batch of inputs, in physical units."""
        return nn.Sequential(self.codec.reader, self._phi, self.networks.decoder, self.codec.writer)(mu.flatten(1))

    def reconstruct(self, u: Tensor) -> Tensor:
        """Ψ(Ψ′(u)) for a batch of solutions, in physical units."""
        y = self.codec.packer(u.flatten(1)).to(next(self.networks.parameters()).dtype)
        return self.codec.writer(self.networks.decoder(self.networks.encoder(y)))

    def approximations(self) -> dict[str, Approximation]:
        self.networks.eval()
        device = self.codec.weights.device
        return {
            "pod": projection(self._trained_snapshots().outputs, self.latent_dim),
            "autoencoder": lambda mu, u: on_arrays(self.reconstruct, device)(u),
            "rom": lambda mu, u: on_arrays(self, device)(mu),
        }

    def surrogate(self) -> Surrogate:
        network = self.copy_of(self.codec.reader, self._phi, self.networks.decoder, self.codec.writer)
        return calibrated(
            network, self._trained_snapshots(), method=self.architecture.method, latent_dim=self.latent_dim
        )

    def _own_classes(self) -> list[type[nn.Module]]:
        given = [value for value in vars(self.architecture).values() if isinstance(value, nn.Module)]
        return super()._own_classes() + [type(module) for network in given for module in network.modules()]
