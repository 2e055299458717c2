"""Firedrake's function spaces as arrays, and arrays as Firedrake's functions."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from lightning_dlrom.errors import InputError
from lightning_dlrom.problems.lazy import fd
from lightning_dlrom.spaces import Array, Field, Indices, Space, sorted_order
from lightning_dlrom.spaces.meshes import read_mesh

_NODAL = {"Lagrange": "P", "Discontinuous Lagrange": "DG", "Q": "Q", "DQ": "DQ"}


def mesh_from_arrays(
    vertices: Array, cells: Indices, boundaries: dict[int, Callable[[Array], Any]] | None = None
) -> Any:
    """A Firedrake mesh from vertices and simplices.

    Args:
        vertices: One row each.
        cells: The vertices of each simplex.
        boundaries: For each marker, which points of an array lie on that part of the boundary.
    """
    plex = fd.mesh.plex_from_cell_list(cells.shape[1] - 1, cells.astype(np.int32), vertices, fd.COMM_SELF)
    first, last = plex.getDepthStratum(0)
    for face in range(*plex.getHeightStratum(1)) if boundaries else ():
        if plex.getSupportSize(face) == 1:
            corners = vertices[[point - first for point in plex.getTransitiveClosure(face)[0] if first <= point < last]]
            for marker, is_on in (boundaries or {}).items():
                if np.all(is_on(corners)):
                    plex.setLabelValue("Face Sets", face, marker)
    return fd.Mesh(plex, dim=vertices.shape[1], comm=fd.COMM_SELF)


def mesh_from_file(path: Path) -> Any:
    """A Firedrake mesh. Gmsh files keep their boundary markers."""
    vertices, cells = read_mesh(path)  # PETSc aborts on a bad file, so meshio reads it first.
    return fd.Mesh(str(path), comm=fd.COMM_SELF) if path.suffix == ".msh" else mesh_from_arrays(vertices, cells)


class Layout:
    """A Firedrake function space, with its dofs in the order of their coordinates.

    Firedrake numbers dofs as it likes; sorting makes stored arrays independent of that.

    Args:
        function_space: Scalar, vector or mixed.
        norm: "L2", "H1" or "H10".

    Attributes:
        space: The same space, as arrays.
    """

    def __init__(self, function_space: Any, norm: str = "L2") -> None:
        self.function_space = function_space
        pieces = list(function_space) if len(function_space) > 1 else [function_space]
        described = [_describe(fd.FunctionSpace(piece.mesh(), piece.ufl_element()), norm) for piece in pieces]
        self._orders = [order for _, order in described]
        self._ends = np.cumsum([len(order) for order in self._orders])[:-1]
        parts = {piece.name or f"u{i}": described[i][0] for i, piece in enumerate(pieces)}
        self.space = Space.product(parts) if len(pieces) > 1 else described[0][0]

    def read(self, function: Any) -> Array:
        """The flat sample that a function holds."""
        return np.concatenate(
            [dat.data_ro.ravel()[order] for dat, order in zip(function.dat, self._orders, strict=True)]
        )

    def write(self, function: Any, sample: Array) -> None:
        """Set a function to a flat sample."""
        for dat, order, values in zip(function.dat, self._orders, np.split(sample, self._ends), strict=True):
            dat.data_wo.reshape(-1)[order] = values


def space_of(function_space: Any, norm: str = "L2") -> Space:
    """A Firedrake function space as a `Space`, for example to pass to `rom.on`."""
    return Layout(function_space, norm).space


def to_function(sample: Array, function_space: Any) -> Any:
    """A Firedrake Function from one sample (or one state of a trajectory) of the same space."""
    layout, function = Layout(function_space), fd.Function(function_space)
    if np.size(sample) != layout.space.size:
        raise InputError(
            f"The sample has {np.size(sample)} values, but the function space has {layout.space.size} dofs. "
            "Pass one sample; for another mesh, predict with rom.on(outputs=space_of(V))."
        )
    layout.write(function, np.asarray(sample, np.float64).ravel())
    return function


def from_function(function: Any) -> Array:
    """A Firedrake Function as a sample, shaped as surrogates take it."""
    layout = Layout(function.function_space())
    return layout.read(function).reshape(layout.space.shape)


def _describe(function_space: Any, norm: str) -> tuple[Space, Indices]:
    """One unmixed space, and the Firedrake dof behind each of ours."""
    mesh, element = function_space.mesh(), function_space.ufl_element()
    cells, count = function_space.cell_node_list, function_space.node_count
    corners = mesh.coordinates.dat.data_ro.reshape(-1, _dimension(mesh))[
        mesh.coordinates.function_space().cell_node_list
    ]
    # The middle of a node's cells breaks ties, and stands for the position of a dof that has none.
    middles = np.zeros((count, corners.shape[2]))
    np.add.at(middles, cells, corners.mean(axis=1, keepdims=True))
    middles /= np.bincount(cells.ravel(), minlength=count)[:, None]

    nodal, nodes = element.family() in _NODAL, middles
    if nodal:
        scalar = element.sub_elements[0] if element.sub_elements else element
        positions = fd.Function(fd.VectorFunctionSpace(mesh, scalar)).interpolate(fd.SpatialCoordinate(mesh))
        nodes = positions.dat.data_ro.reshape(count, -1).copy()
    order = sorted_order(np.hstack([nodes, middles]))
    block = function_space.block_size
    dofs = (order[:, None] * block + np.arange(block)).ravel()

    u, v = fd.TrialFunction(function_space), fd.TestFunction(function_space)
    if norm not in ("L2", "H1", "H10"):
        raise InputError(f'A norm must be "L2", "H1" or "H10", not {norm!r}.')
    form = fd.inner(u, v) * (fd.ds if norm == "H10" else fd.dx)
    if norm != "L2":
        form += fd.inner(fd.grad(u), fd.grad(v)) * fd.dx
    pointers, columns, values = fd.assemble(form, mat_type="aij").petscmat.getValuesCSR()
    gram = sp.csr_array((values, columns, pointers))[dofs][:, dofs]
    gram.eliminate_zeros()

    simplicial = corners.shape[1] == _dimension(mesh, topological=True) + 1
    degree = int(element.degree()) if nodal else None
    field = Field.scalar(nodes[order], np.argsort(order)[cells], corners if simplicial else None, degree)
    field = replace(field, dofs=np.arange(count * block).reshape(count, block).T[None])
    label = f"{_NODAL.get(element.family(), element.family())}{element.degree()}"
    return Space(gram, (count, *function_space.shape), {function_space.name or "u": field}, label), dofs


def _dimension(mesh: Any, topological: bool = False) -> int:
    return int(mesh.topological_dimension if topological else mesh.geometric_dimension)
