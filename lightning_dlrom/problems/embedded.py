"""A P1 diffusion solver on scikit-fem, which serves the shipped recipes where Firedrake is absent."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
import skfem
from scipy.linalg.lapack import dpbsv
from scipy.sparse.linalg import splu

from lightning_dlrom.errors import InputError, SolverError
from lightning_dlrom.problems.base import Solver
from lightning_dlrom.problems.system import System, differences
from lightning_dlrom.spaces import Array, Indices, Space
from lightning_dlrom.spaces.meshes import in_sorted_order, read_mesh, unit_square

# Beyond this many entries a banded factor costs more than a sparse one.
MAX_BAND = 2**24


class Equations(NamedTuple):
    """R(u) and ∂R/∂u, for one input."""

    residual: Callable[[Array], Array]
    jacobian: Callable[[Array], sp.csr_array]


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
        self.fixed = self.mesh.boundary_nodes()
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

    def equations(self, sigma: Array, load: Array, boundary: float = 0.0) -> Equations:
        """Those that `solve` solves. Constants have no gradient, so the boundary's value is simply taken off."""
        pattern = self._pattern
        matrix = sp.csr_array(((self._assemble @ sigma)[pattern.data - 1], pattern.indices, pattern.indptr))
        return Equations(lambda u: matrix @ (u - boundary) - load, lambda u: matrix)

    @cached_property
    def _pattern(self) -> sp.csr_array:
        """The matrix on all vertices, whose values count its entries from 1. The boundary gets any diagonal."""
        numbers, is_below = 1 + np.arange(len(self._row)), self._row > self._column
        row, column = self.interior[self._row], self.interior[self._column]
        rows, columns = np.r_[row, column[is_below], self.fixed], np.r_[column, row[is_below], self.fixed]
        return sp.csr_array((np.r_[numbers, numbers[is_below], np.ones_like(self.fixed)], (rows, columns)))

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

    def solver(
        self, terms: Callable[[Array], tuple[Array, Array]], input_space: Space, boundary: float = 0.0
    ) -> Solver:
        """The solver for inputs of which `terms` gives σ and the load."""
        return ArraySolver(
            lambda mu: self.solve(*terms(mu), boundary),
            input_space,
            self.space,
            lambda mu: self.equations(*terms(mu), boundary),
            self.fixed,
            boundary,
        )


class ArraySolver(Solver, System):
    """A function of flat arrays, with its spaces and the steady equations that it solves.

    Args:
        solve: μ ↦ u.
        input_space: That of μ.
        output_space: That of u.
        equations: μ ↦ the residual and the Jacobian, as functions of u. Their rows on the boundary do not matter.
        fixed: The dofs on the boundary.
        boundary: The value of u there.
        is_affine: Whether the residual is affine in u.
    """

    def __init__(
        self,
        solve: Callable[[Array], Array],
        input_space: Space,
        output_space: Space,
        equations: Callable[[Array], Equations],
        fixed: Indices,
        boundary: float = 0.0,
        is_affine: bool = True,
    ) -> None:
        self.solve, self.input_space, self.output_space, self.system = solve, input_space, output_space, self
        self._equations_of, self.fixed, self._boundary, self.is_affine = equations, fixed, boundary, is_affine
        self.to_state = self.from_state = sp.eye_array(output_space.size, format="csr")
        self._is_free = ~np.isin(np.arange(output_space.size), fixed)

    def __call__(self, mu: Array) -> Array:
        return self.solve(mu)

    def take_up(self, mu: Array) -> Array:
        self._mu, self._equations = mu, self._equations_of(mu)
        return np.zeros(self.output_space.size)

    def boundary_values(self) -> Array:
        return np.full(len(self.fixed), self._boundary)

    def residual(self, w: Array) -> Array:
        self._w = w
        return self._is_free * self._equations.residual(w)

    def jacobian(self) -> sp.csr_array:
        matrix = self._equations.jacobian(self._w)
        rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
        values = np.where(self._is_free[rows] & self._is_free[matrix.indices], matrix.data, rows == matrix.indices)
        return sp.csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)

    def solve_step(self, start: Array, state: Array, step: int) -> Array:
        self._w = self.solve(self._mu)
        self.factorise()
        return self._w

    def factorise(self) -> None:
        self._factor = splu(self.jacobian().tocsc(), "MMD_AT_PLUS_A")

    def divide(self, loads: Array, transposed: bool = False) -> Array:
        return self._factor.solve(loads, "T" if transposed else "N")

    def changes(self, w: Array, directions: Array, state_changes: Array) -> tuple[Array, Array]:
        # With no UFL to differentiate, the residual is one more explicit formula of the input.
        count = directions.shape[1]
        loads = differences(lambda shift: self._equations_of(self._mu + directions @ shift).residual(w), count)
        return self._is_free[:, None] * loads, np.zeros((len(self.fixed), count))
