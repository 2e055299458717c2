"""The reduced map for problems in which the solution at a point depends mostly on the input near it."""

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import final

import numpy as np
import scipy.sparse as sp
import torch
from torch import nn

from lightning_dlrom.errors import InputError
from lightning_dlrom.models.autoencoder import LARGE_LATENT
from lightning_dlrom.models.family import Family, ReducedMap, Task
from lightning_dlrom.models.features import TrainVal, from_least_squares
from lightning_dlrom.models.plan import Plan
from lightning_dlrom.nn.bases import Analysis, Channels, reading
from lightning_dlrom.nn.dense import InverseChart, Leading
from lightning_dlrom.nn.local import Beside, DenseAndLocal, GridMap, SpectralMap
from lightning_dlrom.nn.networks import NetworksThroughEncoder
from lightning_dlrom.nn.sparse import SparseMap
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.spaces import Array, Indices, Space

# These were set on the validation splits of Burgers, rough and two-phase Darcy, and a 16² Darcy set.
# The dense map beside a spectral one: its size, the samples that each of its features needs, and how much
# shorter its steps are, since the spectral map's learning rate is high for it.
DENSE_FEATURES, DENSE_OUTPUTS, DENSE_WIDTHS, SAMPLES_PER_FEATURE, DENSE_SLOWING = 24, 48, [64, 64], 170, 5
SPECTRAL_DECAY, DECAY_FALLS_FROM = 0.1, 1000  # the weight decay, which falls as 1/samples from so many on
# At a small n the autoencoder limits the error, and it would only overfit in more steps.
STEPS_AT_SMALL_N = 1500
# A local map's queries are dear already, so a kernel that gains 5% is worth having. It needs no products of
# input and solution, which the map has.
_PLAN = Plan(kernel_worthwhile=0.95, kernel_bilinear=False)
PLANS = {
    "spectral": replace(_PLAN, steps=2500, batch_size=16, lr=2e-2, betas=(0.9, 0.95), reason="for a spectral map"),
    "dilated": replace(_PLAN, steps=5000, batch_size=16, reason="for a local map with dilations"),
    "plain": replace(_PLAN, steps=5000, batch_size=32, reason="for a local map"),
}


def _channels(space: Space) -> tuple[tuple[int, ...], Indices] | None:
    """A space's grid, and its dofs by channel and point. A scalar is a constant channel."""
    grids = {field.grid for field in space.fields.values() if field.dofs.size > 1}
    if len(grids) != 1 or (grid := grids.pop()) is None or len(grid) > 2:
        return None
    points = int(np.prod(grid))
    rows = [field.dofs.reshape(-1, field.dofs.shape[2]) for field in space.fields.values()]
    return grid, np.concatenate([np.broadcast_to(dofs, (len(dofs), points)) for dofs in rows])


def _shared_grid(snapshots: Snapshots) -> tuple[tuple[int, ...], Indices, Indices] | None:
    """The grid that inputs and outputs both lie on, if any, and the dofs of each by channel and point."""
    inputs, outputs = _channels(snapshots.inputs.space), _channels(snapshots.outputs.space)
    if inputs is None or outputs is None or inputs[0] != outputs[0]:
        return None
    return inputs[0], inputs[1], outputs[1]


@final  # So the command line takes its fields directly, as in --model.architecture.local.width.
@dataclass
class LocalMap(Family):
    """φ = Ψ′ after a network that is shared along a 1D or 2D grid, which inputs and outputs must both lie on.

    Args:
        window: Points a side that the network sees at once. For transport it must reach as far as the flow does.
        stride: Points a side that it predicts at once.
        width: Its features.
        depth: Its hidden layers.
        dilations: Layers that mix patches this many apart, for effects from beyond the window.
        spectral: In place of those, layers that mix all patches through sines and cosines. A small dense map
            then works beside the network.
        pooling: Points a side that are first averaged into one. Window and stride count the averaged points.
    """

    window: int = 3
    stride: int = 1
    width: int = 24
    depth: int = 2
    dilations: tuple[int, ...] = ()
    spectral: int = 0
    pooling: int = 1

    name = "local"
    least_modes = 192

    def __post_init__(self) -> None:
        sizes = self.stride, self.width, self.depth, self.pooling, self.spectral + 1, *self.dilations
        if min(sizes) < 1 or self.window < self.stride:
            raise InputError(f"All sizes must be at least 1, and the window at least the stride: {self}.")
        if self.dilations and self.spectral:
            raise InputError(f"Give dilations or spectral layers, not both: {self}.")

    def takes_amplitude(self) -> bool:
        return self.spectral > 0  # Its dense part can predict one.

    def output_rank(self, latent_dim: int) -> int | None:
        # Where a local map is needed, further modes are not a function of the leading ones.
        return latent_dim if latent_dim >= LARGE_LATENT else None

    def build(self, task: Task) -> ReducedMap:
        if self.spectral:
            transform, network, plan = self._beside_dense(task)
        else:
            (transform, network), plan = self._shared(task), PLANS["dilated" if self.dilations else "plain"]
        if task.latent_dim < LARGE_LATENT:
            plan = replace(plan, steps=min(plan.steps, STEPS_AT_SMALL_N))
        return ReducedMap(transform, network, plan, NetworksThroughEncoder)

    def _beside_dense(self, task: Task) -> tuple[nn.Module, nn.Module, Plan]:
        """A dense map takes what the input's few large modes do, which leaves the detail to the local one."""
        to_features, features = task.features()
        count, rank = task.inputs.n_augmented, task.basis.rank
        to_coefficients = InverseChart(task.chart)
        to_coefficients.scale /= DENSE_SLOWING
        targets = TrainVal(DENSE_SLOWING * task.targets.train, DENSE_SLOWING * task.targets.val)
        seen = min(features.size, DENSE_FEATURES, 1 + count // SAMPLES_PER_FEATURE)
        dense = from_least_squares(features, targets, seen, min(rank, DENSE_OUTPUTS), DENSE_WIDTHS)
        to_channels, shared = self._shared(task, to_coefficients.scale.numpy())
        both = DenseAndLocal(nn.Sequential(Leading(seen), dense, Leading(rank)), shared, features.size)
        decay = SPECTRAL_DECAY * min(1.0, DECAY_FALLS_FROM / count)
        plan = replace(PLANS["spectral"], weight_decay=decay, kernel_features=features.size)
        return Beside(to_features, to_channels), nn.Sequential(both, to_coefficients), plan

    def _shared(self, task: Task, scales: Array | float = 1.0) -> tuple[nn.Module, nn.Module]:
        """The input's transform to channels, and the network from those to y, with each yᵢ divided by its scale."""
        if (shared := _shared_grid(task.snapshots)) is None:
            raise InputError("A local map needs inputs and outputs on one even 1D or 2D grid. Set `local` to null.")
        (grid, given, wanted), inputs, frame = shared, task.inputs, task.basis.frame
        # One offset for a whole channel: a shared network must see the same value alike everywhere.
        offsets, units = inputs.frame.offset[given].mean(axis=1), inputs.frame.unit[given[:, 0]]
        transform: nn.Module = Channels(given, offsets, units, task.dtype)
        matrix = (frame.gram @ (task.basis.spectrum.modes / scales))[wanted.ravel()]
        # A network that does not know where its patches lie cannot learn the shape of the mean, so it is given that.
        mean_shape = (frame.offset[wanted] - frame.offset[wanted].mean(axis=1, keepdims=True)) / frame.unit[wanted]
        bias = np.zeros(matrix.shape[1]) if self.dilations or self.spectral else -mean_shape.ravel() @ matrix
        if self.pooling > 1:
            sums = _pooling(grid, self.pooling)
            averages = sp.block_diag([sp.diags_array(1 / sums.sum(axis=1)) @ sums] * len(given), "csr")
            transform = nn.Sequential(transform, SparseMap(averages).to(task.dtype))
            matrix = sp.block_diag([sums] * len(wanted)) @ matrix
            grid = tuple(math.ceil(length / self.pooling) for length in grid)
        to_basis = Analysis(matrix, np.zeros(len(matrix)), np.ones(len(matrix)), task.dtype)
        to_basis.bias += torch.from_numpy(bias)
        sizes = grid, (len(given), len(wanted)), self.window, self.stride, self.width, self.depth
        network = SpectralMap(*sizes, self.spectral) if self.spectral else GridMap(*sizes, tuple(self.dilations))
        return reading(transform, inputs.logged, inputs.space.size), nn.Sequential(network, to_basis)


def _pooling(grid: tuple[int, ...], factor: int) -> sp.csr_array:
    """Sums over boxes of `factor` points a side."""
    axes = [sp.csr_array((np.ones(length), (np.arange(length) // factor, np.arange(length)))) for length in grid]
    return sp.csr_array(reduce(sp.kron, axes))
