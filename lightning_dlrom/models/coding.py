"""Solutions as coefficients of shape functions on patches. Unlike POD modes, these reach beyond the snapshots' span."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from lightning_dlrom.models.patches import Stencils
from lightning_dlrom.nn.bases import Analysis
from lightning_dlrom.nn.local import Beside
from lightning_dlrom.nn.patches import Gather, Placed, Standardise
from lightning_dlrom.reduction import Basis
from lightning_dlrom.snapshots import Side
from lightning_dlrom.spaces import Array, Indices

# A level within this many spreads of zero is left in the values, so that an amplitude can scale it with them.
NEAR_ZERO = 3.0
# Below this share of its field's spread, a dof is held fixed, as by a Dirichlet condition.
HELD = 1e-9
# Combinations of shape functions with less than this share of a patch's largest mass vanish at its points.
DEGENERATE = 1e-9
# Those with less than this share are damped when a network reads them.
SMOOTHING = 1e-2


@dataclass(frozen=True)
class _Part:
    """One field in shape functions.

    Attributes:
        dofs: By channel, patch and member.
        real: Whether each member is a point of its patch, or only fills up its row.
        orthonormal: The shape functions at the members, made orthonormal.
        duals: The same times the members' masses. They give the coefficients.
        roots: For each patch, from coefficients of the shape functions as given to those of the orthonormal ones.
    """

    dofs: Indices
    real: NDArray[np.bool_]
    orthonormal: Array
    duals: Array
    roots: Array

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of its coefficients: channels, functions and patches."""
        return len(self.dofs), self.roots.shape[1], len(self.roots)


class Coding:
    """u ≈ offset + unit · Σ yᵢ ψᵢ, for shape functions ψᵢ that are orthonormal under a lumped mass.

    So the Euclidean norm of y is about the norm in which a fit measures errors.

    Args:
        outputs: The solutions.
        fields: For each field, its dofs by channel and point, and its shape functions.
        dtype: Of y.
    """

    def __init__(self, outputs: Side, fields: list[tuple[Indices, Stencils]], dtype: torch.dtype) -> None:
        self.outputs, self.dtype = outputs, dtype
        self.held = outputs.deviations <= HELD * outputs.frame.unit
        self.unit, self.levels = outputs.frame.unit, np.zeros(outputs.space.size)
        self.parts = []
        for dofs, shapes in fields:
            level, reach = outputs.mean[dofs].mean(axis=1, keepdims=True), NEAR_ZERO * self.unit[dofs[0, 0]]
            self.levels[dofs] = level - level.clip(-reach, reach)
            self.parts.append(self._part(dofs, shapes, 1 / len(outputs.space.fields)))

    def _part(self, dofs: Indices, shapes: Stencils, energy: float) -> _Part:
        """Masses are the Gram matrix's diagonal, scaled so that the field's variation has a given energy."""
        masses = self.outputs.frame.gram.diagonal()[dofs[0]] * ~self.held[dofs].all(axis=0)
        masses *= energy / ((masses * (self.outputs.deviations / self.unit)[dofs] ** 2).sum() or 1.0)
        weighted = shapes.numbers * masses[shapes.members][..., None]
        values, vectors = np.linalg.eigh(weighted.mT @ shapes.numbers)
        kept = values > DEGENERATE * values[:, -1:]
        roots = np.sqrt(np.where(kept, values, 1.0))
        root, inverse = ((vectors * (kept * scales)[:, None]) @ vectors.mT for scales in (roots, 1 / roots))
        real = np.asarray(shapes.numbers.any(axis=2))
        return _Part(dofs[:, shapes.members], real, shapes.numbers @ inverse, weighted @ inverse, root)

    @property
    def size(self) -> int:
        """The length of y."""
        return sum(int(np.prod(part.shape)) for part in self.parts)

    def _entries(self, frames: int = 1) -> list[Indices]:
        """Where each part's coefficients lie in y, or in one of so many frames, by channel, patch and function."""
        sizes = [int(np.prod(part.shape)) // frames for part in self.parts]
        pieces = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
        return [piece.reshape(-1, *part.shape[1:]).mT for piece, part in zip(pieces, self.parts, strict=True)]

    def by_frame(self, frames: int) -> Indices:
        """The positions in y, with a row for each of so many frames."""
        return np.hstack([entries.mT.reshape(frames, -1) for entries in self._entries()])

    def orthonormalising(self, frames: int = 1) -> nn.Module:
        """The layer from coefficients of the shape functions as given, in units of each field's spread, to y.

        With several frames, it is the layer for any one of them.
        """
        pairs = zip(self._entries(frames), self.parts, strict=True)
        return Beside(*(Gather(entries, part.roots, self.dtype) for entries, part in pairs))

    def smoothing(self, frames: int) -> nn.Module:
        """About the inverse of `orthonormalising`: (R² + λ)⁻¹R for each patch's root R, which keeps it bounded."""
        layers = []
        for entries, part in zip(self._entries(frames), self.parts, strict=True):
            squares = part.roots @ part.roots
            ridges = SMOOTHING * squares.max(axis=(1, 2), keepdims=True) + np.finfo(float).tiny
            inverses = np.linalg.solve(squares + ridges * np.eye(part.shape[1]), part.roots)
            layers.append(Gather(entries, inverses, self.dtype))
        return Beside(*layers)

    @cached_property
    def from_solution(self) -> nn.Module:
        """The layer from flat solutions to y."""
        sums = Beside(*(Gather(part.dofs, part.duals, self.dtype) for part in self.parts))
        return nn.Sequential(Standardise(self.levels, self.unit, self.dtype), sums)

    @cached_property
    def to_solution(self) -> nn.Sequential:
        """The layer from y to flat solutions. What the shape functions miss of the mean solution is in its offset."""
        pairs = zip(self._entries(), self.parts, strict=True)
        values = Beside(*(Gather(entries, part.orthonormal.mT, self.dtype) for entries, part in pairs))
        dofs = np.concatenate([np.where(part.real, part.dofs, -1).mT.ravel() for part in self.parts])
        places = np.zeros(len(self.unit), np.int64)
        places[dofs[dofs >= 0]] = np.flatnonzero(dofs >= 0)
        unit = self.unit * ~self.held
        of_mean = values(self.from_solution(torch.from_numpy(self.outputs.mean[None])))[0].double().numpy()[places]
        return nn.Sequential(values, Placed(places, self.outputs.mean - unit * of_mean, unit))

    def to_basis(self, basis: Basis) -> nn.Module:
        """The layer from y to the coefficients of the same solution in a basis."""
        analysis = basis.analysis(torch.float64)
        # The map is affine, so its gradients are its matrix.
        y = torch.zeros(basis.rank, self.size, dtype=self.dtype, requires_grad=True)
        with torch.enable_grad():
            coefficients = analysis(self.to_solution(y)).diagonal()
            (matrix,) = torch.autograd.grad(coefficients.sum(), y)
        layer = Analysis(matrix.T.numpy(), np.zeros(self.size), np.ones(self.size), self.dtype)
        layer.bias += coefficients.detach()
        return layer
