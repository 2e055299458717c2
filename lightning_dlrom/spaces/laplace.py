"""The stiffness matrix of linear elements, and the norms and bases that come from it."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import eigsh

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces.evaluation import simplices
from lightning_dlrom.spaces.space import Array, Indices, Space, volumes


def _mesh(space: Space) -> tuple[Array, Indices]:
    cells, _, degree = simplices(space.field())
    if degree != 1 or len(space.field().nodes) != space.size:
        raise InputError("This needs one scalar field of linear elements, or values on a grid.")
    return space.coordinates, cells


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

    >>> line = Space.p1(np.array([[0.0], [0.5], [1.0]]), np.array([[0, 1], [1, 2]]))
    >>> with_h1_norm(line, zero_boundary=True).norm(np.array([[0.0, 1.0, 0.0]]))
    array([2.])
    """
    vertices, cells = _mesh(space)
    support = cells
    if zero_boundary:
        faces = np.sort(np.concatenate([np.delete(cells, corner, axis=1) for corner in range(cells.shape[1])]))
        faces, counts = np.unique(faces, axis=0, return_counts=True)
        support = faces[counts == 1]
    return replace(space, gram=sp.csr_array(stiffness(vertices, cells) + Space.p1(vertices, support).gram))


def laplacian_modes(space: Space, count: int, free: Indices) -> Array:
    """The lowest eigenfunctions of −Δ as columns. They vanish at all dofs but the `free` ones."""
    vertices, cells = _mesh(space)
    matrices = [m[free][:, free] for m in (stiffness(vertices, cells), Space.p1(vertices, cells).gram)]
    shift = -1 / np.ptp(vertices) ** 2
    values, vectors = eigsh(matrices[0], count, matrices[1], sigma=shift, v0=np.cos(np.arange(len(free))))
    modes = np.zeros((space.size, count))
    modes[free] = vectors[:, np.argsort(values)]
    return modes
