"""The reduced map for problems in which the solution at a point depends mostly on the input near it."""

from dataclasses import dataclass
from functools import reduce

import numpy as np
import scipy.sparse as sp
import torch
from torch import nn

from lightning_dlrom.errors import InputError
from lightning_dlrom.models.plan import Plan
from lightning_dlrom.models.reduction import Basis
from lightning_dlrom.nn.bases import Analysis, Channels, reading
from lightning_dlrom.nn.local import GridMap, SpectralMap
from lightning_dlrom.nn.sparse import SparseMap
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.spaces import Array, Indices, Space

# Larger 2D grids are averaged down to this, so that memory and the cost of a step stop growing.
MAX_SIDE = 64


def _channels(space: Space) -> tuple[tuple[int, ...], Indices] | None:
    """A space's grid, and its dofs by channel and point. A scalar is a constant channel."""
    grids = {field.grid for field in space.fields.values() if field.dofs.size > 1}
    if len(grids) != 1 or (grid := grids.pop()) is None or len(grid) > 2:
        return None
    points = int(np.prod(grid))
    rows = [field.dofs.reshape(-1, field.dofs.shape[2]) for field in space.fields.values()]
    return grid, np.concatenate([np.broadcast_to(dofs, (len(dofs), points)) for dofs in rows])


@dataclass
class LocalMap:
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

    def __post_init__(self) -> None:
        sizes = self.stride, self.width, self.depth, self.pooling, self.spectral + 1, *self.dilations
        if min(sizes) < 1 or self.window < self.stride:
            raise InputError(f"All sizes must be at least 1, and the window at least the stride: {self}.")
        if self.dilations and self.spectral:
            raise InputError(f"Give dilations or spectral layers, not both: {self}.")

    @classmethod
    def spanning(cls, snapshots: Snapshots) -> "LocalMap | None":
        """A map that reaches across the whole grid, if inputs and outputs lie on one."""
        inputs, outputs = _channels(snapshots.inputs.space), _channels(snapshots.outputs.space)
        if inputs is None or outputs is None or inputs[0] != outputs[0] or min(inputs[0]) < 8:
            return None
        side, planar = max(inputs[0]), len(inputs[0]) == 2
        if planar and side > 24:
            pooling = -(-side // MAX_SIDE)
            stride = round(side / pooling / 13.5)
            return cls(3 * stride, stride, 32, spectral=3, pooling=pooling)
        stride = 1 if planar else -(-side // 64)
        dilations = (*(2**k for k in range(int(np.log2(-(-side // stride) - 1)) + 1)), 1)
        return cls(stride + 2 * -(-stride // 4), stride, 24 if planar else 48, 2, dilations)

    @classmethod
    def suited_to(cls, snapshots: Snapshots, fine: bool = False) -> "LocalMap | None":
        """The `spanning` map, if the input has too many modes for the snapshots to pin down a dense one.

        If the latent space is `fine`, then the input's small modes count too.
        """
        if (local := cls.spanning(snapshots)) is None:
            return None
        spectrum, count = snapshots.inputs.unskewed.spectrum(64, scaled=True), snapshots.inputs.n_augmented
        modes = spectrum.rank_for(0.3)
        rough = fine and local.spectral and spectrum.rank_for(0.1) >= 64 and count <= 20_000
        return local if rough or (modes >= 24 and count <= 200 * modes) else None

    def plan(self, count: int) -> Plan:
        """How to train it on so many samples."""
        if self.spectral:
            return Plan(2500, 16, 2e-2, weight_decay=min(0.1, 100 / count), betas=(0.9, 0.95))
        return Plan(2000, 16, 5e-3) if self.dilations else Plan(5000, 32, 5e-3)

    def build(
        self, snapshots: Snapshots, basis: Basis, dtype: torch.dtype, scales: Array | float = 1.0
    ) -> tuple[nn.Module, nn.Module]:
        """The input's reader, and the map from it to the basis's coefficients, each divided by its scale."""
        inputs, outputs = _channels(snapshots.inputs.space), _channels(snapshots.outputs.space)
        if inputs is None or outputs is None or inputs[0] != outputs[0]:
            raise InputError("A local map needs inputs and outputs on one even 1D or 2D grid. Set `local` to null.")
        (grid, given), wanted = inputs, outputs[1]
        # One offset for a whole channel: a shared network must see the same value alike everywhere.
        side = snapshots.inputs.unskewed
        frame = side.frame
        reader: nn.Module = Channels(given, frame.offset[given].mean(axis=1), frame.unit[given[:, 0]], dtype)
        frame = basis.frame
        shape = (frame.offset[wanted] - frame.offset[wanted].mean(axis=1, keepdims=True)) / frame.unit[wanted]
        matrix = (frame.gram @ (basis.spectrum.modes / scales))[wanted.ravel()]
        # A network that knows where its patches lie has no need to learn the mean's shape.
        bias = -shape.ravel() @ matrix * (not (self.dilations or self.spectral))
        if self.pooling > 1:
            sums = _pooling(grid, self.pooling)
            averages = sp.diags_array(1 / sums.sum(axis=1)) @ sums
            reader = nn.Sequential(reader, SparseMap(sp.block_diag([averages] * len(given), "csr")).to(dtype))
            matrix, grid = sp.block_diag([sums] * len(wanted)) @ matrix, tuple(-(-n // self.pooling) for n in grid)
        to_basis = Analysis(matrix, np.zeros(len(matrix)), np.ones(len(matrix)), dtype)
        to_basis.bias += torch.from_numpy(bias)
        sizes = grid, (len(given), len(wanted)), self.window, self.stride, self.width, self.depth
        network = SpectralMap(*sizes, self.spectral) if self.spectral else GridMap(*sizes, tuple(self.dilations))
        return reading(reader, side.logged, side.space.size), nn.Sequential(network, to_basis)


def _pooling(grid: tuple[int, ...], factor: int) -> sp.csr_array:
    """Sums over boxes of `factor` points a side."""
    axes = [sp.csr_array((np.ones(length), (np.arange(length) // factor, np.arange(length)))) for length in grid]
    return sp.csr_array(reduce(sp.kron, axes))
