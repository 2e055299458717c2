"""The default architecture: small networks between two POD bases."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

from lightning_dlrom.assessment.advice import Advice
from lightning_dlrom.errors import InputError
from lightning_dlrom.models.architectures import Architecture, Built
from lightning_dlrom.models.local import LocalMap
from lightning_dlrom.models.plan import Plan
from lightning_dlrom.models.reduction import Basis, applied, has_amplitude, input_reader, is_plenty, ridge
from lightning_dlrom.nn.bases import SquaredNorm
from lightning_dlrom.nn.dense import Chart, Closure, InverseChart, Leading, SkipMLP
from lightning_dlrom.nn.local import Beside, DenseAndLocal
from lightning_dlrom.nn.networks import Codec, Networks
from lightning_dlrom.snapshots import Side, Snapshots

# From this n on a trained encoder gains next to nothing, so it stays the POD projection.
LARGE_LATENT = 40
# Few parameters that need more modes than this move a sharp feature. Their decoder starts wide and sharp.
SHARP_RANK = 192

Pair = tuple[Tensor, Tensor]
"""Values on the training and validation splits."""
Phi = tuple[nn.Module, nn.Module, Plan]
"""The input's reader, the network after it, and how to train that."""


@dataclass
class Compressed(Architecture):
    """Projects inputs and outputs once on orthonormal bases, so that a step costs the same on any mesh.

    The autoencoder starts as the POD projection, and the reduced map as a least-squares fit.

    Args:
        width: Of the hidden layers; by default from n and the ranks.
        depth: Hidden layers of the reduced map and of the decoder.
        input_rank: Modes of the input; by default from its tail, and at most 256.
        output_rank: Modes that the decoder ends in; by default from the output's tail.
        local: A reduced map that is shared along a grid. "auto" takes one where a dense map would overfit.
        kernel: Whether a fit ends with a kernel correction of the reduced map, where that clearly helps.
    """

    width: int | None = None
    depth: int = 3
    input_rank: int | None = None
    output_rank: int | None = None
    local: LocalMap | Literal["auto"] | None = "auto"
    kernel: bool = True

    def __post_init__(self) -> None:
        if any(size is not None and size < 1 for size in (self.width, self.depth, self.input_rank, self.output_rank)):
            raise InputError(f"Widths, depths and ranks must be at least 1: {self}.")

    def build(self, snapshots: Snapshots, latent_dim: int, dtype: torch.dtype) -> Built:
        outputs, n = snapshots.outputs, latent_dim
        local = LocalMap.suited_to(snapshots, n >= LARGE_LATENT) if self.local == "auto" else self.local
        # With n ≥ p the solutions lie on a surface that the decoder can follow to any accuracy.
        surface = n >= (snapshots.n_parameters or n + 1)
        charted = local is None or local.spectral > 0
        basis = self._output_basis(snapshots, n, surface, gain=charted and has_amplitude(outputs))
        if local is not None and n >= LARGE_LATENT and self.output_rank is None:
            # Where a local map is needed, further modes are not a function of the leading ones.
            basis = basis.truncated(n)
        packer = basis.analysis(torch.float64)
        y = applied(packer, outputs, "train")
        chart = Chart(y, basis.gain)
        encoding, decoding = self._autoencoder(n, basis.spectrum.rank, surface)
        encoder, decoder = nn.Sequential(chart, *encoding), nn.Sequential(decoding, InverseChart(chart))
        targets = chart(y), chart(applied(packer, outputs, "val"))

        reduced_map: nn.Module
        if local is None:
            reader, reduced_map, plan = self._dense(snapshots.inputs, n, surface, targets, dtype)
            small = sum(p.numel() for part in (encoder, decoder, reduced_map) for p in part.parameters()) < 80_000
            plan = replace(plan, single_thread=small)
        elif local.spectral:
            reader, reduced_map, plan = self._dense_and_local(snapshots, local, basis, chart, targets, dtype)
        else:
            reader, reduced_map, plan = *local.build(snapshots, basis, dtype), local.plan(outputs.n_augmented)
        if local is not None and n < LARGE_LATENT:
            # The autoencoder limits the error then, and it would only overfit in the time that the map likes.
            plan = replace(plan, steps=min(plan.steps, 1500))
        networks = Networks(encoder, decoder, reduced_map, SquaredNorm(), n, through_encoder=local is not None)
        return (
            Codec(reader, packer, basis.synthesis(dtype), basis.frame.weights, basis.frame.offset),
            networks.to(dtype),
            plan if self.kernel else replace(plan, kernel_features=0),
        )

    def _features(self, inputs: Side, dtype: torch.dtype) -> tuple[nn.Module, Pair]:
        """The input's reader, and its values on the training and validation splits."""
        most = self.input_rank or (256 if inputs.n_augmented >= 3000 else 128)
        reader = input_reader(inputs, most, 0.0 if self.input_rank else 2e-5, dtype)
        return reader, (applied(reader, inputs, "train"), applied(reader, inputs, "val"))

    def _dense(self, inputs: Side, n: int, surface: bool, targets: Pair, dtype: torch.dtype) -> Phi:
        reader, x = self._features(inputs, dtype)
        features, count = x[0].shape[1], inputs.n_augmented
        plenty = is_plenty(inputs, features)
        # The last hidden layer must be wider than the n outputs that it has to span.
        width = self.width or (160 if n >= 96 else 64 if n < LARGE_LATENT and (plenty or surface) else 128)
        steps, size = min(6000 if plenty else 5000, max(1500, 6 * count)), 256 if count > 8000 else 128
        plan = Plan(steps, size, lr=5e-3, weight_decay=0.0 if plenty else 0.1, kernel_features=features)
        return reader, _from_least_squares(x, targets, features, n, [width] * self.depth), plan

    def _dense_and_local(
        self, snapshots: Snapshots, local: LocalMap, basis: Basis, chart: Chart, targets: Pair, dtype: torch.dtype
    ) -> Phi:
        """The dense map takes what the input's few large modes do, which leaves the detail to the local one."""
        reader, x = self._features(snapshots.inputs, dtype)
        features, rank = x[0].shape[1], basis.spectrum.rank
        # The local map's learning rate is high for a dense one, whose steps are scaled down to match.
        inverse = InverseChart(chart)
        inverse.scale /= 5
        seen = min(features, 24, 1 + snapshots.inputs.n_augmented // 170)  # With more it would overfit.
        dense = _from_least_squares(x, (5 * targets[0], 5 * targets[1]), seen, min(rank, 48), [64, 64])
        channels, shared = local.build(snapshots, basis, dtype, inverse.scale.numpy())
        both = DenseAndLocal(nn.Sequential(Leading(seen), dense, Leading(rank)), shared, features)
        plan = replace(local.plan(snapshots.inputs.n_augmented), kernel_features=features)
        return Beside(reader, channels), nn.Sequential(both, inverse), plan

    def _output_basis(self, snapshots: Snapshots, n: int, surface: bool, gain: bool) -> Basis:
        if self.output_rank is not None:
            if self.output_rank < n:
                raise InputError(f"output_rank {self.output_rank} is below latent_dim {n}. Raise it, or leave it out.")
            return Basis.fit(snapshots.outputs, self.output_rank, 0.0, gain=gain)
        basis = Basis.fit(snapshots.outputs, max(n, 512) if surface else max(96, 3 * n // 2), 1e-5, n, gain)
        # No decoder has been seen to gain a factor of 50 on the tail at n, unless it follows a surface.
        tails = basis.spectrum.tails
        return basis if surface or len(tails) <= n else basis.truncated(max(n, int((tails > tails[n] / 50).sum())))

    def _autoencoder(self, n: int, rank: int, surface: bool) -> tuple[list[nn.Module], nn.Module]:
        if n >= LARGE_LATENT or rank <= n:
            return [Leading(n)], Closure(n, rank, 64) if rank > n else Leading(rank)
        sharp, seen = surface and rank > SHARP_RANK, min(rank, 96)
        widths = [self.width or (128 if sharp else 64)] * self.depth
        if surface and self.width is None:
            # Outputs lie in the span of the last hidden layer, so it must be about as wide as the basis.
            widths[-1] = max(widths[-1], 7 * rank // 8)
        encoder, decoder = SkipMLP(seen, n, [min(widths[0], 64)] * (1 + surface)), SkipMLP(n, rank, widths)
        encoder.start_as(torch.eye(n, seen), torch.zeros(n))
        decoder.start_as(torch.eye(rank, n), torch.zeros(rank))
        if sharp:
            for parameter in decoder.hidden[0].parameters():
                parameter.data *= 10
        return [Leading(seen), encoder], decoder


def _from_least_squares(x: Pair, targets: Pair, inputs: int, outputs: int, widths: list[int]) -> SkipMLP:
    """A network between the leading features and the leading targets that starts as their ridge regression."""
    network = SkipMLP(inputs, outputs, widths)
    train, val = ((Leading(inputs)(a), Leading(outputs)(b)) for a, b in zip(x, targets, strict=True))
    network.start_as(*ridge(*train, *val))
    return network


@dataclass
class PODNN(Compressed):
    """POD-NN (Hesthaven and Ubbiali 2018): a network to the coefficients of n POD modes, and no more decoder."""

    kernel: bool = False

    method = "POD-NN"

    def advised(self, advice: Advice) -> int:
        # A linear decoder cannot use the nonlinear bounds, and further modes cost it little.
        errors = advice.held_out_errors
        return int((errors > max(1.5 * errors[-1], advice.tolerance / 30)).sum()) + 1

    def _output_basis(self, snapshots: Snapshots, n: int, surface: bool, gain: bool) -> Basis:
        return Basis.fit(snapshots.outputs, n, 0.0, gain=gain)
