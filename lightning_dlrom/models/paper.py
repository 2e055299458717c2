"""The networks of Franco et al., Tables 2 to 5, in full space."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import nn

from lightning_dlrom.errors import InputError
from lightning_dlrom.models.architectures import Architecture, FullSpace
from lightning_dlrom.models.preparation import Prepared
from lightning_dlrom.nn.dense import SoftClamp
from lightning_dlrom.nn.sparse import MeshInformed
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.spaces import Space
from lightning_dlrom.spaces.evaluation import simplices
from lightning_dlrom.spaces.neighbours import within


@dataclass
class PaperNetworks(Architecture):
    """A dense autoencoder, and a reduced map of mesh-informed layers, with leaky ReLU of slope 0.1.

    The defaults are the paper's for Darcy flow.

    Args:
        encoder: Widths of the encoder's hidden layers.
        decoder: Widths of the decoder's hidden layers.
        grids: Points a side of the grid after each mesh-informed layer.
        supports: The radius that each of those layers sees.
        first_tanh: Whether tanh follows the first of them.
        clamp: If given, the decoder's output is softly kept within [0, clamp].
        geodesic: Whether those layers measure distance within the mesh, and so do not see across holes.
    """

    encoder: tuple[int, ...] = (500,)
    decoder: tuple[int, ...] = (500,)
    grids: tuple[int, ...] = (26, 13)
    supports: tuple[float, ...] = (0.125, 0.25)
    first_tanh: bool = True
    clamp: float | None = None
    geodesic: bool = False

    def prepare(self, snapshots: Snapshots, latent_dim: int, dtype: torch.dtype) -> Prepared:
        size = snapshots.outputs.space.size
        encoder = _dense([size, *self.encoder, latent_dim])
        decoder = _dense([latent_dim, *self.decoder, size])[:-1] + ([SoftClamp(self.clamp)] if self.clamp else [])
        networks = [nn.Flatten(), *encoder], decoder, self._reduced_map(snapshots.inputs.space, latent_dim)
        return FullSpace(*(nn.Sequential(*layers) for layers in networks)).prepare(snapshots, latent_dim, dtype)

    def _reduced_map(self, space: Space, latent_dim: int) -> list[nn.Module]:
        points = space.coordinates
        if len(self.grids) != len(self.supports):
            raise InputError(f"Give one support for each grid, not {self.supports} for {self.grids}.")
        if self.grids and (not points.shape[1] or np.isnan(points).any()):
            raise InputError(
                "Mesh-informed layers need an input that is a field on a mesh. Set grids and supports to []."
            )
        mesh = (space.field().nodes, simplices(space.field())[0]) if self.geodesic else None
        layers: list[nn.Module] = [nn.Flatten()]
        for number, (count, support) in enumerate(zip(self.grids, self.supports, strict=True)):
            axes = np.linspace(space.coordinates.min(axis=0), space.coordinates.max(axis=0), count).T
            grid = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))
            layers.append(MeshInformed(within(grid, points, support, mesh)))
            layers.append(nn.Tanh() if self.first_tanh and not number else nn.LeakyReLU(0.1))
            points = grid
        return layers + _dense([len(points), latent_dim])


def _dense(sizes: list[int]) -> list[nn.Module]:
    return [layer for a, b in pairwise(sizes) for layer in (nn.Linear(a, b), nn.LeakyReLU(0.1))]
