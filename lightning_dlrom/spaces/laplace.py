"""The stiffness matrix of linear elements, and the norms and bases that come from it."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import eigsh

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces.cells import Cells, simplices
from lightning_dlrom.spaces.space import Array, Indices, Space, volumes


class _Apart:
    """A mesh whose cells each have their own vertices, so that those on a periodic seam keep their shape."""

    def __init__(self, space: Space) -> None:
        self.nodes, corners, degree = simplices(space.field())
        positions = space.field().nodes
        if degree != 1 or len(positions) != space.size:
            raise InputError("This needs one scalar field of linear elements, or values on a grid.")
        local = Cells(self.nodes, corners, degree).local_nodes(np.arange(len(corners)), positions)
        self.vertices = (corners[:, :1] + local @ (corners[:, 1:] - corners[:, :1])).reshape(self.nodes.size, -1)
        self.cells: Indices = np.arange(self.nodes.size).reshape(self.nodes.shape)
        self._copies = sp.eye_array(space.size, format="csr")[self.nodes.ravel()]

    def stiffness(self) -> sp.csr_array:
        """∫∇φᵢ·∇φⱼ."""
        return self._joined(stiffness(self.vertices, self.cells))

    def mass(self, on_boundary: bool = False) -> sp.csr_array:
        """∫φᵢφⱼ, over the domain or its boundary."""
        support = self.cells
        if on_boundary:
            faces = np.concatenate([np.delete(self.cells, corner, axis=1) for corner in range(self.cells.shape[1])])
            nodes = np.sort(self.nodes.ravel()[faces])
            _, firsts, counts = np.unique(nodes, axis=0, return_index=True, return_counts=True)
            support = faces[firsts[counts == 1]]
        return self._joined(Space.p1(self.vertices, support).gram)

    def _joined(self, matrix: sp.csr_array) -> sp.csr_array:
        return sp.csr_array(self._copies.T @ matrix @ self._copies)


def stiffness(vertices: Array, cells: Indices) -> sp.csr_array:
    """∫∇φᵢ·∇φⱼ."""
    corners, count = vertices[cells], cells.shape[1]
    gradients = np.linalg.pinv(corners[:, 1:] - corners[:, :1])
    gradients = np.concatenate([-gradients.sum(axis=2, keepdims=True), gradients], axis=2)
    local = volumes(corners)[:, None, None] * (gradients.transpose(0, 2, 1) @ gradients)
    rows, columns = np.repeat(cells, count, axis=1), np.tile(cells, count)
    return sp.csr_array((local.ravel(), (rows.ravel(), columns.ravel())), shape=(len(vertices),) * 2)


def with_h1_norm(space: Space, zero_boundary: bool = False) -> Space:
    """A space of linear elements with the norm ∫|∇v|² + ∫v², or that of H¹₀ if `zero_boundary`.

    The latter is ∫|∇v|², plus ∫v² over the boundary alone, which makes it definite for any v.

    Args:
        space: One scalar field of linear elements, or values on a grid.
        zero_boundary: Whether to take the norm of H¹₀.

    Returns:
        The same dofs with that norm.

    >>> line = Space.p1(np.array([[0.0], [0.5], [1.0]]), np.array([[0, 1], [1, 2]]))
    >>> with_h1_norm(line, zero_boundary=True).norm(np.array([[0.0, 1.0, 0.0]]))
    array([2.])
    """
    mesh = _Apart(space)
    mass = mesh.mass(on_boundary=zero_boundary)
    if not mass.nnz:
        raise InputError("H¹₀ needs a boundary, and this mesh is periodic or closed. Use the H¹ norm.")
    return replace(space, gram=sp.csr_array(mesh.stiffness() + mass))


def laplacian_modes(space: Space, count: int, free: Indices) -> Array:
    """The lowest eigenfunctions of −Δ as columns. They vanish at all dofs but the `free` ones."""
    mesh = _Apart(space)
    matrices = [m[free][:, free] for m in (mesh.stiffness(), mesh.mass())]
    shift = -1 / np.ptp(mesh.vertices) ** 2
    values, vectors = eigsh(matrices[0], count, matrices[1], sigma=shift, v0=np.cos(np.arange(len(free))))
    modes = np.zeros((space.size, count))
    modes[free] = vectors[:, np.argsort(values)]
    return modes
