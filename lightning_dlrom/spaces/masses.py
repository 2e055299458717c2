"""The mass matrix of a Lagrange field, for any positions of its cells' corners."""

import math

import numpy as np
import scipy.sparse as sp
from numpy.polynomial.legendre import legvander

from lightning_dlrom.spaces.cells import Cells, corner_weights
from lightning_dlrom.spaces.elements import Shape, quadrature
from lightning_dlrom.spaces.space import Array, Field, volumes

# A box's Jacobian has at most degree 2 along an axis, and so has the collapse of a cube into a simplex. With degree p,
# p + 2 Gauss points along each axis are therefore exact.
MORE_GAUSS_POINTS = 2


class LagrangeMass:
    """Mᵢⱼ = Σ_cells ∫ φᵢ φⱼ |det J| dξ, where J is the Jacobian of the map from the reference cell.

    Only J depends on the corners, so all else is computed once.

    >>> from lightning_dlrom.spaces import Space
    >>> line = Space.p1(np.array([[0.0], [1.0]]), np.array([[0, 1]])).field()
    >>> LagrangeMass(line)(6 * line.corners).toarray().round(12)
    array([[2., 1.],
           [1., 2.]])
    """

    def __init__(self, field: Field) -> None:
        self.cells, self.size = Cells.of(field), len(field.nodes)
        cells, dimension = self.cells, self.cells.dimension
        shape = Shape((1,) * dimension if cells.boxes else (dimension,), {}, 0)
        places, self.weights = quadrature(shape, cells.degree + MORE_GAUSS_POINTS)
        self.slopes = corner_weights(places[:, :dimension])[1] if cells.boxes else None
        self.basis = self._polynomials(places[:, :dimension])
        # Cells may list their nodes in any order, so each has its own coefficients of the φ in that basis.
        nodes = cells.local_nodes(np.arange(len(cells.nodes)), field.nodes)
        self.coefficients = np.linalg.inv(self._polynomials(nodes))

    def _polynomials(self, local: Array) -> Array:
        """A basis of a cell's polynomials, at reference coordinates. Legendre's keep their digits at any degree."""
        along_axes = legvander(2 * local - 1, self.cells.degree)
        return along_axes[..., np.arange(self.cells.dimension), self.cells.powers].prod(axis=-1)

    def __call__(self, corners: Array) -> sp.csr_array:
        """The matrix on cells with these corners, which are listed as the field's own."""
        local = self.coefficients.swapaxes(1, 2) @ self._basis_products(corners) @ self.coefficients
        nodes, count = self.cells.nodes, self.cells.nodes.shape[1]
        places = np.repeat(nodes, count, axis=1).ravel(), np.tile(nodes, count).ravel()
        return sp.csr_array((local.ravel(), places), shape=(self.size, self.size))

    def _basis_products(self, corners: Array) -> Array:
        """The integral of each product of two basis polynomials, over each cell."""
        if self.slopes is None:
            determinants = volumes(corners) * math.factorial(self.cells.dimension)
            return determinants[:, None, None] * ((self.basis.T * self.weights) @ self.basis)
        tangents = self.slopes @ corners[:, None]
        determinants = np.sqrt(np.linalg.det(tangents @ tangents.swapaxes(-1, -2)).clip(0))
        return np.tensordot(determinants * self.weights, self.basis[:, :, None] * self.basis[:, None], 1)
