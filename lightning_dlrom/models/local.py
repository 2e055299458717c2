"""The reduced map for problems in which the solution at a point depends mostly on the input near it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from lightning_dlrom.errors import InputError
from lightning_dlrom.models.plan import Plan
from lightning_dlrom.models.reduction import Basis
from lightning_dlrom.nn.bases import Analysis, Channels, reading
from lightning_dlrom.nn.local import GridMap
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.spaces import Indices, Space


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
    """

    window: int = 3
    stride: int = 1
    width: int = 24
    depth: int = 2
    dilations: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if min(self.stride, self.width, self.depth, *self.dilations) < 1 or self.window < self.stride:
            raise InputError(f"All sizes must be at least 1, and the window at least the stride: {self}.")

    @classmethod
    def spanning(cls, snapshots: Snapshots) -> "LocalMap | None":
        """A map that reaches across the whole grid, if inputs and outputs lie on one."""
        inputs, outputs = _channels(snapshots.inputs.space), _channels(snapshots.outputs.space)
        if inputs is None or outputs is None or inputs[0] != outputs[0] or min(inputs[0]) < 8:
            return None
        grid = inputs[0]
        patches = 64 if len(grid) == 1 else 24 if max(grid) <= 24 else 13
        stride = -(-max(grid) // patches)
        reach = -(-max(grid) // stride)
        dilations = (*(2**k for k in range(int(np.log2(reach - 1)) + 1)), 1)
        return cls(stride + 2 * -(-stride // 4), stride, 24 if stride == 1 and len(grid) == 2 else 48, 2, dilations)

    @classmethod
    def suited_to(cls, snapshots: Snapshots) -> "LocalMap | None":
        """The `spanning` map, if the input has too many modes for the snapshots to pin down a dense one."""
        if (local := cls.spanning(snapshots)) is None:
            return None
        modes = snapshots.inputs.unskewed.spectrum(64, scaled=True).rank_for(0.3)
        return local if modes >= 24 and snapshots.inputs.n_augmented <= 200 * modes else None

    def build(self, snapshots: Snapshots, basis: Basis, dtype: torch.dtype) -> tuple[nn.Module, nn.Module, Plan]:
        """The input's reader, the map from it to the basis's coefficients, and how to train that."""
        inputs, outputs = _channels(snapshots.inputs.space), _channels(snapshots.outputs.space)
        if inputs is None or outputs is None or inputs[0] != outputs[0]:
            raise InputError("A local map needs inputs and outputs on one even 1D or 2D grid. Set `local` to null.")
        (grid, given), wanted = inputs, outputs[1]
        # One offset for a whole channel: a shared network must see the same value alike everywhere.
        side = snapshots.inputs.unskewed
        frame = side.frame
        reader = Channels(given, frame.offset[given].mean(axis=1), frame.unit[given[:, 0]], dtype)
        frame = basis.frame
        shape = (frame.offset[wanted] - frame.offset[wanted].mean(axis=1, keepdims=True)) / frame.unit[wanted]
        matrix = (frame.gram @ basis.spectrum.modes)[wanted.ravel()]
        to_basis = Analysis(matrix, shape.ravel() * (not self.dilations), np.ones(wanted.size), dtype)
        sizes = self.window, self.stride, self.width, self.depth, tuple(self.dilations)
        network = nn.Sequential(GridMap(grid, (len(given), len(wanted)), *sizes), to_basis)
        return (
            reading(reader, side.logged, side.space.size),
            network,
            Plan(2000, 16, 5e-3) if self.dilations else Plan(5000, 32, 5e-3),
        )
