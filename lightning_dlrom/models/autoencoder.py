"""Encoder Ψ′ and decoder Ψ between a solution's basis coefficients and the n latent numbers."""

from typing import Literal

import torch
from torch import Tensor, nn

from lightning_dlrom.choices import Choice, Choices
from lightning_dlrom.nn.dense import Chart, Closure, InverseChart, Leading, SkipMLP
from lightning_dlrom.snapshots import Snapshots

Kind = Literal["nonlinear", "sharp", "closure"]
"""Both trained; the same with a wide decoder that starts with steep slopes; or a POD encoder, with a decoder
that predicts the further modes from the first n."""

# All of these were set on the validation splits of the shipped recipes.
LARGE_LATENT = 40  # from this n on, a trained encoder gained next to nothing
SHARP_RANK = 192  # few parameters that need more modes than this move a sharp feature
SHARP_WIDTH, SHARP_SLOPES = 128, 10
WIDTH = 64
ENCODER_MODES = 96  # the encoder sees no more coefficients than these
LAST_LAYER_SHARE = 7 / 8  # of the basis's rank: outputs lie in the span of the decoder's last hidden layer


def follows_parameters(snapshots: Snapshots, latent_dim: int) -> bool:
    """Whether n ≥ p. The solutions then lie on a surface that a decoder can follow to any accuracy (Theorem 3)."""
    return snapshots.n_parameters is not None and latent_dim >= snapshots.n_parameters


def chosen_kind(latent_dim: int, rank: int, parametric: bool, choices: Choices) -> Kind:
    """The kind of autoencoder for n latent numbers and a basis of `rank` modes."""
    kind: Kind
    if rank <= latent_dim:
        kind, why = "closure", f"n holds all {rank} modes"
    elif latent_dim >= LARGE_LATENT:
        kind, why = "closure", f"from n = {LARGE_LATENT} on, the POD projection serves as the encoder"
    elif parametric and rank > SHARP_RANK:
        kind, why = "sharp", f"a few parameters need {rank} modes"
    else:
        kind, why = "nonlinear", f"{rank} modes must pass through {latent_dim} numbers"
    choices["autoencoder"] = Choice(kind, why, "--model.architecture.autoencoder")
    return kind


def autoencoder(
    kind: Kind, chart: Chart, latent_dim: int, parametric: bool, width: int | None, depth: int
) -> tuple[nn.Module, nn.Module]:
    """An encoder and a decoder that start as the projection on the first n modes.

    Args:
        kind: Which networks.
        chart: Centres and scales the coefficients.
        latent_dim: n.
        parametric: Whether n is at least the number of parameters, which rewards larger networks.
        width: Of the hidden layers, if the user gave it.
        depth: Hidden layers of the decoder.

    Returns:
        Ψ′ and Ψ.
    """
    n, rank = latent_dim, len(chart.centre)
    if kind == "closure":
        closure = Closure(n, rank, WIDTH) if rank > n else Leading(rank)
        return nn.Sequential(chart, Leading(n)), nn.Sequential(closure, InverseChart(chart))

    seen = min(rank, max(n, ENCODER_MODES))
    widths = [width or (SHARP_WIDTH if kind == "sharp" else WIDTH)] * depth
    if parametric and width is None:
        widths[-1] = max(widths[-1], int(LAST_LAYER_SHARE * rank))
    encoder = SkipMLP(seen, n, [min(widths[0], WIDTH)] * (2 if parametric else 1))
    decoder = SkipMLP(n, rank, widths)
    encoder.start_as(torch.eye(n, seen), torch.zeros(n))
    decoder.start_as(torch.eye(rank, n), torch.zeros(rank))
    if kind == "sharp":
        for parameter in decoder.hidden[0].parameters():
            parameter.data *= SHARP_SLOPES
    return nn.Sequential(chart, Leading(seen), encoder), nn.Sequential(decoder, InverseChart(chart))


def linear_autoencoder(coefficients: Tensor, amplitude: bool, latent_dim: int) -> nn.ModuleList:
    """An encoder and a decoder that are exactly the projection on the first n modes, given the training split's y."""
    rank = coefficients.shape[1]
    chart = Chart(coefficients[:, :latent_dim], amplitude)
    encoder = nn.Sequential(Leading(min(rank, latent_dim)), chart, Leading(latent_dim))
    decoder = nn.Sequential(Leading(min(rank, latent_dim)), InverseChart(chart), Leading(rank))
    return nn.ModuleList([encoder, decoder])
