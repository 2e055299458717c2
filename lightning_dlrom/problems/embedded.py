"""A P1 diffusion solver on scikit-fem, which serves the shipped recipes where Firedrake is absent."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
import skfem
from scipy.linalg.lapack import dpbsv
from scipy.sparse.linalg import splu

from lightning_dlrom.errors import InputError, SolverError
from lightning_dlrom.problems.base import Solver
from lightning_dlrom.spaces import Array, Space
from lightning_dlrom.spaces.meshes import in_sorted_order, read_mesh, unit_square

# Beyond this many entries a banded factor costs more than a sparse one.
MAX_BAND = 2**24


class Diffusion:
    """−∇·(σ∇u) = f with a constant value on the whole boundary, on triangles.

    With P1 elements only the mean of σ in each cell matters, and the matrix is linear in those
    means. So assembly is one sparse product into a fixed pattern.

    Args:
        cells: Cells along each side of the unit square.
        mesh_file: A mesh to use instead.
    """

    def __init__(self, cells: int, mesh_file: Path | None = None) -> None:
        vertices, triangles = unit_square(cells) if mesh_file is None else in_sorted_order(*read_mesh(mesh_file))
        if vertices.shape[1] != 2 or triangles.shape[1] != 3:
            raise InputError(f"The embedded solver needs a flat mesh of triangles, and {mesh_file} is not one.")
        self.space = Space.p1(vertices, triangles)
        self.mesh = skfem.MeshTri(np.ascontiguousarray(vertices.T), np.ascontiguousarray(triangles.T))
        self.interior = self.mesh.interior_nodes()

        basis = skfem.Basis(self.mesh, skfem.ElementTriP1(), intorder=1)
        gradients = np.stack([function[0].grad[..., 0] for function in basis.basis])
        local = np.einsum("idc,jdc,c->ijc", gradients, gradients, basis.dx.sum(axis=1))
        number = np.full(len(vertices), -1)
        number[self.interior] = np.arange(len(self.interior))
        dofs = number[basis.element_dofs]
        row, column, cell = np.broadcast_arrays(dofs[:, None], dofs[None], np.arange(len(triangles)))
        lower = (column >= 0) & (row >= column) & (np.abs(local) > 1e-13 * np.abs(local).max())
        entries, entry = np.unique(column[lower] * len(self.interior) + row[lower], return_inverse=True)
        self._column, self._row = np.divmod(entries, len(self.interior))
        self._assemble = sp.csr_array((local[lower], (entry, cell[lower])), shape=(len(entries), len(triangles)))
        self._band = int((self._row - self._column).max(initial=0)) + 1

    def quadrature(self, rule: tuple[Array, Array]) -> tuple[Array, Array, sp.csr_array]:
        """Points (cell, k, 2), weights (cell, k), and the matrix that evaluates there.

        Args:
            rule: Points (2, k) and weights on the reference triangle.
        """
        basis = skfem.Basis(self.mesh, skfem.ElementTriP1(), quadrature=rule)
        values = np.stack([np.asarray(function[0]) for function in basis.basis], axis=-1)
        columns = np.broadcast_to(basis.element_dofs.T[:, None], values.shape)
        pointers = np.arange(0, values.size + 1, 3)
        matrix = sp.csr_array((values.ravel(), columns.ravel(), pointers), shape=(values.size // 3, self.space.size))
        return np.moveaxis(np.asarray(basis.global_coordinates()), 0, -1), basis.dx, matrix

    def solve(self, sigma: Array, load: Array, boundary: float = 0.0) -> Array:
        """u, given the mean of σ in each cell and ∫fφᵢ for each vertex."""
        values, count = self._assemble @ sigma, len(self.interior)
        if self._band * count <= MAX_BAND:
            band = np.zeros((self._band, count), order="F")
            band[self._row - self._column, self._column] = values
            _, inside, status = dpbsv(band, load[self.interior], lower=1, overwrite_ab=1, overwrite_b=1)
            if status:
                raise SolverError("The stiffness matrix is not positive definite.")
        else:
            half = sp.csc_array((values, (self._row, self._column)), shape=(count, count))
            options: dict[str, Any] = {"diag_pivot_thresh": 0.0, "options": {"SymmetricMode": True}}
            inside = splu(half + sp.tril(half, -1).T, "MMD_AT_PLUS_A", **options).solve(load[self.interior])
        u = np.full(self.space.size, boundary)
        u[self.interior] += inside
        return u


class ArraySolver(Solver):
    """A function of flat arrays, with its spaces."""

    def __init__(self, solve: Callable[[Array], Array], input_space: Space, output_space: Space) -> None:
        self.solve, self.input_space, self.output_space = solve, input_space, output_space

    def __call__(self, mu: Array) -> Array:
        return self.solve(mu)
