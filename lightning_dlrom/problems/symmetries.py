"""Maps that turn one snapshot of a problem into another, at no cost in solves."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Array, Indices, Space

RowMap = Callable[[Array], Array]


class Symmetry(ABC):
    """A map (μ, u) ↦ (μ′, u′) such that u′ solves the problem for μ′, and μ′ is as likely as μ."""

    @abstractmethod
    def on(self, input_space: Space, output_space: Space) -> tuple[RowMap, RowMap] | None:
        """The symmetry as maps of arrays.

        Args:
            input_space: That of μ.
            output_space: That of u.

        Returns:
            μ ↦ μ′ and u ↦ u′, each from and to arrays of shape (N, size); or None if the meshes lack the symmetry.
        """


class Reflection(Symmetry):
    """Moves scalar fields by an isometry of the mesh, such as `Reflection(lambda x: 1 - x)`.

    Args:
        isometry: Maps an array of points, one row each, to their images.
        inputs: Maps rows of flat inputs, where moving them is not enough, as for parameters that are positions.
    """

    def __init__(self, isometry: Callable[[Array], Array], inputs: RowMap | None = None) -> None:
        self.isometry, self.inputs = isometry, inputs

    def on(self, input_space: Space, output_space: Space) -> tuple[RowMap, RowMap] | None:
        inputs, outputs = self._permutation(input_space), self._permutation(output_space)
        if inputs is None or outputs is None:
            return None
        return self.inputs or (lambda mu: mu.take(inputs, axis=1)), (lambda u: u.take(outputs, axis=1))

    def _permutation(self, space: Space) -> Indices | None:
        from scipy.spatial import KDTree

        permutation = np.arange(space.size)
        for field in space.fields.values():
            if not field.nodes.shape[1]:
                continue
            images = np.asarray(self.isometry(field.nodes.copy()))
            if images.shape != field.nodes.shape:
                raise InputError(f"An isometry must return points of shape {field.nodes.shape}, not {images.shape}.")
            distances, nodes = KDTree(field.nodes).query(images)
            if distances.max() > 1e-8 * np.ptp(field.nodes):
                return None
            permutation[field.dofs] = field.dofs[..., nodes]
        return permutation


class SignFlip(Symmetry):
    """(μ, u) ↦ (−μ, −u), for an equation that is odd."""

    def on(self, input_space: Space, output_space: Space) -> tuple[RowMap, RowMap]:
        return np.negative, np.negative
