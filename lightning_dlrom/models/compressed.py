"""The default architecture: small networks between two POD bases."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import nn

from lightning_dlrom.assessment.advice import Advice
from lightning_dlrom.errors import InputError
from lightning_dlrom.models.architectures import Architecture, Built
from lightning_dlrom.models.local import LocalMap
from lightning_dlrom.models.plan import Plan
from lightning_dlrom.models.reduction import Basis, applied, has_amplitude, input_reader, is_plenty, ridge
from lightning_dlrom.nn.bases import SquaredNorm
from lightning_dlrom.nn.dense import Chart, Closure, InverseChart, Leading, SkipMLP
from lightning_dlrom.nn.networks import Codec, Networks
from lightning_dlrom.snapshots import Snapshots

# From this n on a trained encoder gains next to nothing, so it stays the POD projection.
LARGE_LATENT = 40
# Few parameters that need more modes than this move a sharp feature. Their decoder starts wide and sharp.
SHARP_RANK = 192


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
    """

    width: int | None = None
    depth: int = 3
    input_rank: int | None = None
    output_rank: int | None = None
    local: LocalMap | Literal["auto"] | None = "auto"

    def __post_init__(self) -> None:
        if any(size is not None and size < 1 for size in (self.width, self.depth, self.input_rank, self.output_rank)):
            raise InputError(f"Widths, depths and ranks must be at least 1: {self}.")

    def build(self, snapshots: Snapshots, latent_dim: int, dtype: torch.dtype) -> Built:
        inputs, outputs, n = snapshots.inputs, snapshots.outputs, latent_dim
        local = LocalMap.suited_to(snapshots) if self.local == "auto" else self.local
        # With n ≥ p the solutions lie on a surface that the decoder can follow to any accuracy.
        surface = n >= (snapshots.n_parameters or n + 1)
        basis = self._output_basis(snapshots, n, surface, gain=local is None and has_amplitude(outputs))
        if local is not None and n >= LARGE_LATENT and self.output_rank is None:
            # Where a local map is needed, further modes are not a function of the leading ones.
            basis = basis.truncated(n)
        packer, rank = basis.analysis(torch.float64), basis.spectrum.rank
        y = applied(packer, outputs, "train")
        chart = Chart(y, basis.gain)
        count = inputs.n_augmented
        encoding, decoding = self._autoencoder(n, rank, surface)
        encoder, decoder = nn.Sequential(chart, *encoding), nn.Sequential(decoding, InverseChart(chart))

        if local is not None:
            reader, reduced_map, plan = local.build(snapshots, basis, dtype)
            if n < LARGE_LATENT:
                # The autoencoder limits the error then, and it would only overfit in the time that the map likes.
                plan = replace(plan, steps=min(plan.steps, 1500))
        else:
            most = self.input_rank or (256 if count >= 3000 else 128)
            reader = input_reader(inputs, most, 0.0 if self.input_rank else 2e-5, dtype)
            x = applied(reader, inputs, "train")
            held = applied(reader, inputs, "val"), Leading(n)(chart(applied(packer, outputs, "val")))
            plenty = is_plenty(inputs, x.shape[1])
            # The last hidden layer must be wider than the n outputs that it has to span.
            width = self.width or (160 if n >= 96 else 64 if n < LARGE_LATENT and (plenty or surface) else 128)
            reduced_map = SkipMLP(x.shape[1], n, [width] * self.depth)
            reduced_map.start_as(*ridge(x, Leading(n)(chart(y)), *held))
            steps = min(6000 if plenty else 5000, max(1500, 6 * count))
            plan = Plan(steps, batch_size=256 if count > 8000 else 128, lr=5e-3, weight_decay=0.0 if plenty else 0.1)
            small = sum(p.numel() for part in (encoder, decoder, reduced_map) for p in part.parameters()) < 80_000
            plan = replace(plan, single_thread=small)
        networks = Networks(encoder, decoder, reduced_map, SquaredNorm(), n, through_encoder=local is not None)
        return (
            Codec(reader, packer, basis.synthesis(dtype), basis.frame.weights, basis.frame.offset),
            networks.to(dtype),
            plan,
        )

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


@dataclass
class PODNN(Compressed):
    """POD-NN (Hesthaven and Ubbiali 2018): a network to the coefficients of n POD modes, and no more decoder."""

    method = "POD-NN"

    def advised(self, advice: Advice) -> int:
        # A linear decoder cannot use the nonlinear bounds, and further modes cost it little.
        errors = advice.held_out_errors
        return int((errors > max(1.5 * errors[-1], advice.tolerance / 30)).sum()) + 1

    def _output_basis(self, snapshots: Snapshots, n: int, surface: bool, gain: bool) -> Basis:
        return Basis.fit(snapshots.outputs, n, 0.0, gain=gain)
