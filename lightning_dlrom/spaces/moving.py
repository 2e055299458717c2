"""A space on a mesh whose points move from sample to sample, while its cells and dofs stay."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces.evaluation import evaluation
from lightning_dlrom.spaces.masses import LagrangeMass
from lightning_dlrom.spaces.mesh import Mesh
from lightning_dlrom.spaces.on_mesh import scalar_space
from lightning_dlrom.spaces.space import Array, Field, Indices, Space

# Two mass matrices are the same one if their entries differ by less than this share of the largest.
SAME_MASS = 1e-6


class Carried:
    """Places in a reference mesh, which move with its points: x′ = x + Σᵢ φᵢ(x) (pᵢ′ − pᵢ).

    Args:
        places: Positions in the reference mesh, along the last axis.
        points_space: The space of the moved points.
    """

    def __init__(self, places: Array, points_space: Space) -> None:
        self.places, self.points = places, points_space.field()
        own = places.reshape(-1, places.shape[-1])[:, : self.points.nodes.shape[1]]
        # The points themselves go by their numbers, since two at one place may move apart, as along a crack.
        self.weights = sp.eye_array(len(own), format="csr")
        if not np.array_equal(own, self.points.nodes):
            distinct, numbers = np.unique(own, axis=0, return_inverse=True)
            self.weights = evaluation(self.points, distinct)[0][numbers.ravel()]

    def __call__(self, points: Array) -> Array:
        """Where they are in one sample. A flat mesh that bends gains a coordinate."""
        if np.size(points) != self.points.dofs.size:
            raise InputError(
                f"The moved points have shape {np.shape(points)}, but the mesh has {len(self.points.nodes)} points "
                f"of {self.points.dofs.shape[1]} coordinates. Give those of one sample."
            )
        moved = np.ravel(points)[self.points.dofs[0]].T
        shifts = self.weights @ (moved - _padded(self.points.nodes, moved.shape[1]))
        width = max(self.places.shape[-1], shifts.shape[1])
        return _padded(self.places, width) + _padded(shifts, width).reshape(*self.places.shape[:-1], width)


def _padded(places: Array, width: int) -> Array:
    return np.pad(places, [(0, 0)] * (places.ndim - 1) + [(0, width - places.shape[-1])])


class _Moved(NamedTuple):
    """A field on one shape, with the mass matrix of one component if it is known."""

    field: Field
    mass: sp.csr_array | None


_Mover = Callable[[Array], _Moved]


class MovingSpace:
    """A space of the reference mesh, as it is on each sample's own shape.

    >>> line = Space.p1(np.array([[0.0], [1.0]]), np.array([[0, 1]]))
    >>> stretched = MovingSpace(line, line.with_components(1)).on(np.array([[0.0], [4.0]]))
    >>> stretched.norm(np.ones((1, 2))).round(12), stretched.field().nodes.ravel()
    (array([2.]), array([0., 4.]))

    Args:
        space: Any space on the reference mesh.
        points_space: The space of the moved points, such as `rom.derived["points"].output_space`.
    """

    def __init__(self, space: Space, points_space: Space) -> None:
        self.space, self.points_space = space, points_space
        self._meshes = [Mesh(**state) for state in space.mesh["meshes"]] if space.mesh else []
        self._movers = {name: self._mover(field) for name, field in space.fields.items()}
        self._is_kept = ~np.isin(np.arange(space.size), [] if space.masked is None else space.masked)

    def _mover(self, field: Field) -> _Mover:
        if not field.nodes.shape[1]:
            return lambda points: _Moved(field, None)
        in_cells = field.degree == 0
        for mesh in self._meshes:
            if len(field.nodes) == len(mesh.domain if in_cells else mesh.points):
                return _in_users_mesh(field, mesh, self.points_space)
        return _in_own_cells(field, self.points_space)

    @cached_property
    def _weights(self) -> dict[str, float]:
        """For each field whose norm is that of L², the factor before its mass matrix: one over the count of times."""
        nodes = self.points_space.field().nodes
        unmoved = np.empty(self.points_space.size)
        unmoved[self.points_space.field().dofs[0]] = _padded(nodes, self.points_space.field().dofs.shape[1]).T
        weights = {}
        for name, move in self._movers.items():
            field, mass = move(unmoved)
            kept = np.flatnonzero(self._is_kept[field.dofs[-1, 0]])
            if mass is None or not len(kept):
                continue
            dofs = field.dofs[-1, 0, kept]
            # Masked dofs are tied to their stand-ins, which adds to the diagonal there.
            untied = ~np.isin(dofs, [] if self.space.stand_ins is None else self.space.stand_ins)
            ours, theirs = _block(mass, kept[untied]), _block(self.space.gram, dofs[untied])
            weight = theirs.trace() / ours.trace() if untied.any() else 0.0
            if weight and abs(weight * ours - theirs).max() <= SAME_MASS * theirs.max():
                weights[name] = float(weight)
        return weights

    @property
    def fixed_norms(self) -> list[str]:
        """The fields that keep the reference mesh's norm, since theirs is not that of Lagrange elements in L²."""
        return [name for name, field in self.space.fields.items() if field.nodes.shape[1] and name not in self._weights]

    def fields_on(self, points: Array) -> dict[str, Field]:
        """The fields with the nodes and cells of one shape."""
        return {name: move(points).field for name, move in self._movers.items()}

    def on(self, points: Array) -> Space:
        """The space on one shape: its nodes, its cells and its mass matrix.

        Args:
            points: The moved points of one sample, such as `rom.derived["points"](mu)`.

        Returns:
            A space with the same dofs.
        """
        moved = {name: move(points) for name, move in self._movers.items()}
        grams, order = [], []
        for name, (field, mass) in moved.items():
            dofs = field.dofs.ravel()
            copies = sp.eye_array(len(dofs) // len(field.nodes))
            is_own = name in self._weights
            grams.append(sp.kron(self._weights[name] * copies, mass) if is_own else _block(self.space.gram, dofs))
            order.append(dofs)
        gram = _block(sp.csr_array(sp.block_diag(grams)), np.argsort(np.concatenate(order)))
        fields = {name: each.field for name, each in moved.items()}
        space = replace(self.space, gram=gram, fields=fields, mesh=self._mesh_on(points), masked=None, stand_ins=None)
        return space if self.space.masked is None else space.with_mask(self.space.masked)

    def _mesh_on(self, points: Array) -> dict[str, Any] | None:
        meshes = [replace(mesh, points=Carried(mesh.points, self.points_space)(points)) for mesh in self._meshes]
        return self.space.mesh and {**self.space.mesh, "meshes": [mesh.state() for mesh in meshes]}

    def field_norms(self, points: Array, rows: Array) -> Array:
        """‖v‖ on one shape, with a row for each flat row and a column for each field.

        It is what `on(points)` would give, without a matrix for every time and component.
        """
        rows, squares = self.space.filled(rows), []
        for name, field in self.space.fields.items():
            if name in self._weights and (mass := self._movers[name](points).mass) is not None:
                values = (rows * self._is_kept)[:, field.dofs].reshape(-1, len(field.nodes))
                energies = self._weights[name] * values * (values @ mass)
            else:
                dofs = field.dofs.ravel()
                energies = rows[:, dofs] * (rows @ self.space.gram)[:, dofs]
            squares.append(energies.reshape(len(rows), -1).sum(axis=1))
        return np.sqrt(np.transpose(squares).clip(0))


@lru_cache(maxsize=8)
def moving_space(space: Space, points_space: Space) -> MovingSpace:
    """The `MovingSpace` of two spaces. It is built once, since errors are counted a block at a time."""
    return MovingSpace(space, points_space)


def _block(matrix: sp.csr_array, dofs: Indices) -> sp.csr_array:
    return matrix[dofs][:, dofs]


def _in_users_mesh(field: Field, mesh: Mesh, points_space: Space) -> _Mover:
    """A field of a mesh file becomes what a file with the moved points would give, whatever its kinds of cell."""
    carried = Carried(mesh.points, points_space)

    def move(points: Array) -> _Moved:
        scalar = scalar_space(replace(mesh, points=carried(points)), in_cells=field.degree == 0)
        return _Moved(replace(scalar.field(), dofs=field.dofs), scalar.gram)

    return move


def _in_own_cells(field: Field, points_space: Space) -> _Mover:
    """Any other field moves with the corners of its cells."""
    kind = "corners" if field.box_corners is None else "box_corners"
    nodes = Carried(field.nodes, points_space)
    if field.cells is None or getattr(field, kind) is None:
        return lambda points: _Moved(replace(field, nodes=nodes(points)), None)
    corners = Carried(getattr(field, kind), points_space)
    mass = None if field.degree is None else LagrangeMass(field)

    def move(points: Array) -> _Moved:
        moved: dict[str, Any] = {kind: corners(points)}
        return _Moved(replace(field, nodes=nodes(points), **moved), mass(moved[kind]) if mass else None)

    return move
