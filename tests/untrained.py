"""Snapshot sets and networks that need no training, for tests of bounds and flags."""

import numpy as np
import torch
from torch import nn

from lightning_dlrom.snapshots import Side, Snapshots
from lightning_dlrom.spaces import Space

X = np.linspace(0, 1, 48)


def parameters(count):
    return Space.parameters([f"p{i}" for i in range(count)])


def gaussian_fields(rng, count, length=0.3, power=2):
    values, vectors = np.linalg.eigh(np.exp(-((np.abs(X[:, None] - X) / length) ** power)))
    return rng.normal(size=(count, len(X))) @ (vectors * np.sqrt(values.clip(0))).T


def snapshot_set(mu, u=None, spaces=(None, None), groups=None, held_out=None, **more):
    """The first cases test and calibrate, 15% of them or `held_out`; the next 5% validate."""
    u = mu if u is None else u
    cases = np.arange(len(mu)) if groups is None else groups
    count = cases.max() + 1
    held_out = max(19, int(0.15 * count)) if held_out is None else held_out
    ends = [0, (held_out + 1) // 2, held_out, held_out + max(3, count // 20), count]
    splits = {
        name: np.flatnonzero((ends[i] <= cases) & (cases < ends[i + 1]))
        for i, name in enumerate(("test", "calibration", "val", "train"))
    }
    inputs, outputs = (
        Side(rows, space or (Space.grid(len(X)) if rows.shape[1] == len(X) else parameters(rows.shape[1])), splits)
        for rows, space in zip((mu, u), spaces, strict=True)
    )
    return Snapshots(inputs, outputs, groups=groups, **more)


class Function(nn.Module):
    """A NumPy function of flat rows, as a network."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("home", torch.zeros(()))

    def forward(self, mu):
        return torch.from_numpy(self.function(mu.double().numpy()))
