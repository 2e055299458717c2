"""Errors of any map on a split, in full space and float64."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from lightning_dlrom.metrics import FieldErrors
from lightning_dlrom.snapshots import Side, Snapshots, Split
from lightning_dlrom.spaces import Array, Space

Approximation = Callable[[Array, Array], Array]
"""Maps flat rows (μ, u) to approximations of u."""

Figures = dict[str, float | None]


def on_arrays(network: Callable[[torch.Tensor], torch.Tensor], device: Any = "cpu") -> Callable[[Array], Array]:
    """A torch map of flat batches, as a map of NumPy arrays at full precision."""

    def apply(rows: Array) -> Array:
        with torch.no_grad(), torch.autocast(torch.device(device).type, enabled=False):
            return network(torch.from_numpy(rows).to(device)).flatten(1).double().cpu().numpy()

    return apply


def projection(outputs: Side, latent_dim: int) -> Approximation:
    """The projection on the training split's first n uncentred POD modes."""
    spectrum = outputs.spectrum(max(latent_dim, 64)).truncated(latent_dim)
    return lambda mu, u: spectrum.project(u)


def norms(space: Space, mean: Array, u: Array, approximation: Array) -> list[torch.Tensor]:
    """‖e‖, ‖u‖ and ‖u − ū‖ of each row, as `FieldErrors` takes them."""
    return [torch.from_numpy(space.norm(rows)) for rows in (u - approximation, u, u - mean)]


def figures(metric: FieldErrors) -> Figures:
    """A metric's figures as plain numbers; None where one is not defined."""
    return {name: float(value) if math.isfinite(value) else None for name, value in metric.compute().items()}


def measure(
    snapshots: Snapshots, split: Split, approximations: dict[str, Approximation], field: str | None = None
) -> dict[str, Figures]:
    """The four error figures of each approximation, for the whole output or one field of it."""
    outputs = snapshots.outputs
    space = outputs.space if field is None else outputs.space.part(field)
    dofs = slice(None) if field is None else np.sort(outputs.space.field(field).dofs, axis=None)
    metrics = {name: FieldErrors(sync_on_compute=False) for name in approximations}
    for mu, u in snapshots.blocks(split):
        for name, approximate in approximations.items():
            metrics[name].update(*norms(space, outputs.mean[dofs], u[:, dofs], approximate(mu, u)[:, dofs]))
    return {name: figures(metric) for name, metric in metrics.items()}
