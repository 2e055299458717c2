"""Moves a mesh as a problem's inputs say."""

from typing import Any

import numpy as np
from scipy.sparse.linalg import splu

from lightning_dlrom.errors import InputError, SolverError
from lightning_dlrom.problems.firedrake.spaces import Layout, as_scipy, interpolation, set_values, values_of
from lightning_dlrom.problems.lazy import fd
from lightning_dlrom.spaces import Array, Indices


class Motion:
    """The points of a mesh, as a function of whatever the inputs hold.

    Args:
        mesh: The reference mesh. It is moved in place.
        shift: A UFL vector by which every point moves, or one for each of some boundary markers.

    Attributes:
        layout: Of the points.
    """

    def __init__(self, mesh: Any, shift: Any) -> None:
        self.coordinates, space = mesh.coordinates, mesh.coordinates.function_space()
        self.layout = Layout(fd.FunctionSpace(mesh, space.ufl_element(), name="points"))
        self._reference, self._shift = values_of(self.coordinates), fd.Function(space)
        self._extension = _Extension(mesh) if isinstance(shift, dict) else None
        self._pieces = []
        for marker, vector in shift.items() if isinstance(shift, dict) else [(None, shift)]:
            if getattr(vector, "ufl_shape", None) != space.value_shape:
                raise InputError(
                    f"mesh_motion must give UFL vectors of {space.value_size} components, such as fd.as_vector([...]): "
                    "one for the whole mesh, or a dict with one for each boundary marker that moves."
                )
            dofs = slice(None) if marker is None else _boundary_dofs(space, marker)
            self._pieces.append((dofs, interpolation(vector, fd.Function(space))))
        # A box can turn inside out at one corner alone.
        corners = fd.FunctionSpace(mesh, "DG", 1, variant="equispaced")
        self._volumes = interpolation(fd.JacobianDeterminant(mesh), fd.Function(corners))
        self._reference_volumes = self._volumes()

    def move(self) -> Array:
        """Move the mesh from its reference shape, and return its coordinates. Raises if it is then tangled."""
        self.rest()
        shift = np.zeros_like(self._reference)
        for dofs, evaluate in self._pieces:
            shift[dofs] = evaluate()[dofs]
        points = self._reference + (shift if self._extension is None else self._extension(shift))
        set_values(self.coordinates, points)
        if not (self._volumes() / self._reference_volumes > 0).all():
            raise SolverError("The moved mesh is tangled. Narrow the law, or choose a reference mesh nearer its mean.")
        return points

    def rest(self) -> None:
        """Put the mesh back."""
        set_values(self.coordinates, self._reference)


class _Extension:
    """The interior follows the boundary as an elastic body, in which small cells are stiff and keep their shape."""

    def __init__(self, mesh: Any) -> None:
        space = mesh.coordinates.function_space()
        u, v = fd.TrialFunction(space), fd.TestFunction(space)
        form = fd.inner(fd.sym(fd.grad(u)), fd.sym(fd.grad(v))) / abs(fd.JacobianDeterminant(mesh)) * fd.dx(degree=2)
        stiffness = as_scipy(fd.assemble(form, mat_type="aij").petscmat)
        # On an extruded mesh, Firedrake's "on_boundary" is the sides alone.
        ends = ("bottom", "top") if mesh.extruded and not mesh.extruded_periodic else ()
        boundary = np.concatenate([_boundary_dofs(space, marker) for marker in ("on_boundary", *ends)])
        self._inner = np.setdiff1d(np.arange(space.dim()), boundary)
        self._rows = stiffness[self._inner]
        self._factor = splu(self._rows[:, self._inner].tocsc())

    def __call__(self, shift: Array) -> Array:
        shift[self._inner] -= self._factor.solve(self._rows @ shift)
        return shift


def _boundary_dofs(space: Any, marker: Any) -> Indices:
    nodes = fd.DirichletBC(space, 0, marker).nodes
    if not len(nodes):
        raise InputError(f"mesh_motion names the boundary {marker!r}, which the mesh does not have.")
    return (space.block_size * nodes[:, None] + np.arange(space.block_size)).ravel()
