"""Firedrake's function spaces as arrays, and arrays as Firedrake's functions."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from lightning_dlrom.errors import InputError
from lightning_dlrom.numbering import has_earlier_seam, is_earlier, may_be_earlier
from lightning_dlrom.problems.firedrake.moments import FAMILIES, geometric_moments
from lightning_dlrom.problems.firedrake.nodes import label_of, sorted_nodes
from lightning_dlrom.problems.lazy import fd
from lightning_dlrom.spaces import Array, Field, Indices, Space
from lightning_dlrom.spaces.domains import PRINTED
from lightning_dlrom.spaces.meshes import read_mesh


def mesh_from_arrays(
    vertices: Array, cells: Indices, boundaries: dict[int, Callable[[Array], Any]] | None = None
) -> Any:
    """A Firedrake mesh from vertices and simplices.

    Args:
        vertices: Their positions, of shape (vertices, dimension).
        cells: The numbers of each simplex's vertices, of shape (cells, corners).
        boundaries: For each marker, which points of an array lie on that part of the boundary.

    Returns:
        A mesh whose markers serve `fd.ds` and `fd.DirichletBC`.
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
        orient: Give RT, BDM and Nédélec dofs signs that are independent of it too. Without, as up to release 0.2.
        settle_seam: Put the nodes of a periodic seam at the low end of their axis. Without, as up to release 0.3.

    Attributes:
        space: The same space, as arrays.
        from_firedrake: The matrix from Firedrake's dofs to a flat sample.
        to_firedrake: Its inverse.
        is_geometric: Whether a sample is the same however the mesh is numbered.
    """

    def __init__(self, function_space: Any, norm: str = "L2", orient: bool = True, settle_seam: bool = True) -> None:
        self.function_space = function_space
        pieces = list(function_space) if len(function_space) > 1 else [function_space]
        unmixed = [fd.FunctionSpace(piece.mesh(), piece.ufl_element()) for piece in pieces]
        parts = [_describe(each, norm, orient, settle_seam) for each in unmixed]
        self.from_firedrake = sp.csr_array(sp.block_diag([part.from_firedrake for part in parts]))
        self.to_firedrake = sp.csr_array(sp.block_diag([part.to_firedrake for part in parts]))
        self.is_geometric = all(part.is_geometric for part in parts)
        named = {piece.name or f"u{i}": parts[i].space for i, piece in enumerate(pieces)}
        self.space = Space.product(named) if len(pieces) > 1 else parts[0].space

    def read(self, function: Any) -> Array:
        """The flat sample that a function holds."""
        return self.from_firedrake @ values_of(function)

    def write(self, function: Any, sample: Array) -> None:
        """Set a function to a flat sample."""
        set_values(function, self.to_firedrake @ sample)


def values_of(function: Any) -> Array:
    """A copy of a Function's dofs, flat and in Firedrake's order."""
    return np.concatenate([dat.data_ro.ravel() for dat in function.dat])


def set_values(function: Any, values: Array) -> None:
    """The inverse of `values_of`."""
    start = 0
    for dat in function.dat:
        target = dat.data_wo.reshape(-1)
        target[:] = values[start : start + len(target)]
        start += len(target)


def interpolation(expression: Any, target: Any) -> Callable[[], Array]:
    """A function that interpolates an expression, at whatever its coefficients then hold, and returns the dofs."""
    interpolator = fd.get_interpolator(fd.interpolate(expression, target.function_space()))
    return lambda: values_of(interpolator.assemble(tensor=target))


def mass_matrix(function_space: Any) -> sp.csr_array:
    """That of any space, in Firedrake's order. A Real space counts as plain numbers."""
    pieces = [fd.FunctionSpace(piece.mesh(), piece.ufl_element()) for piece in function_space]
    blocks = [
        sp.eye_array(each.dim()) if each.ufl_element().family() == "Real" else _gram(each, "L2") for each in pieces
    ]
    return sp.csr_array(sp.block_diag(blocks))


def space_of(function_space: Any, norm: str = "L2") -> Space:
    """A Firedrake function space as a `Space`, for example to pass to `rom.on`.

    Args:
        function_space: Scalar, vector or mixed.
        norm: "L2", "H1" or "H10".

    Returns:
        The same space, with its dofs in the order of their coordinates.
    """
    return Layout(function_space, norm).space


def to_function(sample: Array, function_space: Any, space: Space | None = None) -> Any:
    """A Firedrake Function from one sample, or one state of a trajectory.

    Args:
        sample: Its values.
        function_space: The space that the sample is of.
        space: The same as it was stored, such as `rom.output_space`. It is needed only where dofs follow
            Firedrake's numbering, to check that the mesh is still numbered so.

    Returns:
        A new Function in `function_space`.
    """
    layout, function = _layout_of_samples(function_space, space), fd.Function(function_space)
    if np.size(sample) != layout.space.size:
        raise InputError(
            f"The sample has {np.size(sample)} values, but the function space has {layout.space.size} dofs. "
            "Pass one sample; for another mesh, predict with rom.on(outputs=space_of(V))."
        )
    layout.write(function, np.asarray(sample, np.float64).ravel())
    return function


def from_function(function: Any, space: Space | None = None) -> Array:
    """A Firedrake Function as one sample, as surrogates take it.

    Args:
        function: Scalar, vector or mixed.
        space: As in `to_function`.

    Returns:
        Its dofs, in the order and shape of `space_of(function.function_space())`.
    """
    layout = _layout_of_samples(function.function_space(), space)
    return layout.read(function).reshape(layout.space.shape)


def as_scipy(matrix: Any) -> sp.csr_array:
    """A copy of an assembled PETSc matrix."""
    pointers, columns, values = matrix.getValuesCSR()
    return sp.csr_array((values, columns, pointers), shape=matrix.getSize())


def _layout_of_samples(function_space: Any, stored: Space | None) -> Layout:
    """The layout that samples of a stored space have. Raises where it cannot be known."""
    orient = stored is None or not is_earlier(stored.element)
    settle_seam = stored is None or not any(has_earlier_seam(vars(field)) for field in stored.fields.values())
    layout = Layout(function_space, orient=orient, settle_seam=settle_seam)
    if stored is None:
        is_periodic = any(field.periods is not None for field in layout.space.fields.values())
        is_oriented = any(piece.ufl_element().family() in FAMILIES for piece in function_space)
        if not layout.is_geometric or ((is_oriented or is_periodic) and may_be_earlier(layout.space.size)):
            raise InputError(
                f"The dofs of {layout.space.element} may follow Firedrake's numbering of the mesh. Pass the space "
                "of the sample as the last argument, such as rom.output_space, so that this can be checked."
            )
    elif not layout.is_geometric and not _numbered_alike(layout.space, stored):
        raise InputError(
            f"The dofs of {stored.element} follow Firedrake's numbering, and this mesh is another or is numbered "
            "otherwise. Build it exactly as for the fit, or fit again."
        )
    return layout


def _numbered_alike(ours: Space, stored: Space) -> bool:
    """Whether the same dofs lie in the same places of each cell, which fixes the way that every edge points."""

    def alike(one: Field, other: Field) -> bool:
        if one.cells is None or other.cells is None or not np.array_equal(one.cells, other.cells):
            return False
        return bool(np.abs(one.nodes - other.nodes).max() <= PRINTED * np.ptp(one.nodes, axis=0).max())

    # The stored space may hold more, as when a function is one of several inputs.
    return all(any(alike(one, other) for other in stored.fields.values()) for one in ours.fields.values())


class _Part(NamedTuple):
    """One unmixed space. The attributes are those of `Layout`."""

    space: Space
    from_firedrake: sp.csr_array
    to_firedrake: sp.csr_array
    is_geometric: bool


def _describe(function_space: Any, norm: str, orient: bool, settle_seam: bool) -> _Part:
    element, count, block = function_space.ufl_element(), function_space.node_count, function_space.block_size
    family = element.family()
    if family == "Real":
        identity = sp.eye_array(block, format="csr")
        return _Part(Space.vectors(block), identity, identity, True)
    if orient and family in FAMILIES and not function_space.mesh().extruded:
        nodes, cells, corners, reading, writing = geometric_moments(function_space)
        field, is_geometric = Field.scalar(nodes, cells, corners, None), True
        label = f"{FAMILIES[family]}{element.degree()}"
    else:
        field, order = sorted_nodes(function_space, settle_seam)
        reading = sp.eye_array(count, format="csr")[order]
        writing = sp.csr_array(reading.T)
        # Values keep their sign whichever way an edge points, but normal and tangential parts do not.
        label, is_geometric = label_of(element), element.mapping() in ("identity", "L2 Piola", "symmetries")
    reading, writing = (sp.csr_array(sp.kron(matrix, sp.eye_array(block), "csr")) for matrix in (reading, writing))
    gram = sp.csr_array(writing.T @ _gram(function_space, norm) @ writing)
    gram.eliminate_zeros()
    gram.sort_indices()
    field = replace(field, dofs=np.arange(count * block).reshape(count, block).T[None])
    shape, name = (count, *function_space.shape), function_space.name or "u"
    return _Part(Space(gram, shape, {name: field}, label), reading, writing, is_geometric)


def _gram(function_space: Any, norm: str) -> sp.csr_array:
    if norm not in ("L2", "H1", "H10"):
        raise InputError(f'A norm must be "L2", "H1" or "H10", not {norm!r}.')
    u, v = fd.TrialFunction(function_space), fd.TestFunction(function_space)
    boundary = fd.ds_v + fd.ds_t + fd.ds_b if function_space.mesh().extruded else fd.ds
    form = fd.inner(u, v) * (boundary if norm == "H10" else fd.dx)
    if norm != "L2":
        form += fd.inner(fd.grad(u), fd.grad(v)) * fd.dx
    return as_scipy(fd.assemble(form, mat_type="aij").petscmat)
