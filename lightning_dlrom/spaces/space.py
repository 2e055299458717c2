"""A discrete function space and its inner product."""

import hashlib
import math
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from lightning_dlrom.errors import InputError
from lightning_dlrom.numbering import note_opened

Array = NDArray[np.floating[Any]]
Indices = NDArray[np.integer[Any]]

# The share of its weight with which a masked dof is tied to its stand-in. A tie costs nothing on the samples, but keeps
# M definite for the eigensolvers. Much less would lift their round-off above what they discard.
TIE = 0.03
# The attributes of a space that are stored only if it has them.
_OPTIONAL = ("mesh", "masked", "stand_ins")


def snapped(points: Array) -> Indices:
    """Coordinates as integers, so that round-off neither splits ties nor changes a digest."""
    extent = np.ptp(points, axis=0).max(initial=0.0) or 1.0
    # The irrational factor keeps the points of regular meshes away from rounding boundaries.
    return np.rint((points - points.min(axis=0)) * (np.pi * 1e8 / extent)).astype(np.int64)


def sorted_order(points: Array) -> Indices:
    """The order of points by first coordinate, then second, and so on.

    >>> sorted_order(np.array([[1.0, 0.0], [0.0, 1.0], [1e-16, 0.0]]))
    array([2, 1, 0])
    """
    return np.lexsort(snapped(points).T[::-1])


@dataclass(frozen=True, eq=False)
class Field:
    """One physical quantity within a space.

    Attributes:
        dofs: Where its values lie in a flat sample, of shape (times, components, nodes).
        nodes: The position of each node, of shape (nodes, dimension). It has no columns if there are no positions.
        cells: The nodes of each cell, if there is a mesh.
        corners: The vertex positions of each cell, if the cells are simplices.
        degree: The polynomial degree in a cell; None if dofs are not point values.
        box_corners: In place of `corners`, if the cells are quadrilaterals or hexahedra.
        periods: If the mesh is periodic, the length after which each axis repeats; inf for one that does not.
    """

    dofs: Indices
    nodes: Array
    cells: Indices | None = None
    corners: Array | None = None
    degree: int | None = 1
    box_corners: Array | None = None
    periods: Array | None = None

    @classmethod
    def scalar(
        cls, nodes: Array, cells: Indices | None = None, corners: Array | None = None, degree: int | None = 1
    ) -> Self:
        """One value at each node."""
        return cls(np.arange(len(nodes)).reshape(1, 1, -1), nodes, cells, corners, degree)

    @cached_property
    def grid(self) -> tuple[int, ...] | None:
        """Points along each axis, if the nodes are an evenly spaced grid in C order."""
        if not self.nodes.shape[1]:
            return None
        steps = [np.diff(np.unique(column)) for column in snapped(self.nodes).T]
        counts = tuple(len(step) + 1 for step in steps)
        even = all(np.ptp(step) <= 1e-3 * step.mean() for step in steps if len(step))
        ordered = np.array_equal(sorted_order(self.nodes), np.arange(len(self.nodes)))
        return counts if even and ordered and math.prod(counts) == len(self.nodes) else None

    def nearest_unmasked(self, is_masked: NDArray[np.bool_]) -> Indices:
        """For each of `dofs`, the nearest of its time and component that is not masked; or any, if all those are."""
        from scipy.spatial import KDTree

        positions = self.nodes if self.nodes.shape[1] else np.arange(len(self.nodes))[:, None]
        nearest = self.dofs.copy()
        for state in np.ndindex(self.dofs.shape[:2]):
            dofs, gone = nearest[state], is_masked[state]
            if gone.all():
                dofs[:] = self.dofs[~is_masked][0]
            elif gone.any():
                dofs[gone] = dofs[~gone][KDTree(positions[~gone]).query(positions[gone])[1]]
        return nearest


@dataclass(frozen=True, eq=False)
class Space:
    """Vectors of degrees of freedom (dofs) with the norm ‖v‖² = vᵀMv.

    Inside the library a sample is a flat row of `size` numbers; users see it in `shape`.

    Attributes:
        gram: M, sparse, symmetric and positive definite.
        shape: The shape of one sample, in C order.
        fields: The quantities that make up a sample. Each has its own unit.
        element: A label, such as "P1", "DG0", "grid" or "parameters".
        times: The time of each state, if a sample is a trajectory.
        mesh: The points and cells of the user's file, as `Mesh.state` gives them, if the space came from one.
        masked: The dofs that hold no value in any sample, such as those inside an obstacle; None if all hold one.
        stand_ins: For each masked dof, the nearest unmasked one of its field, whose value it has inside the library.
    """

    gram: sp.csr_array
    shape: tuple[int, ...]
    fields: dict[str, Field]
    element: str
    times: Array | None = None
    mesh: dict[str, Any] | None = None
    masked: Indices | None = None
    stand_ins: Indices | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(int(length) for length in self.shape))

    @classmethod
    def vectors(cls, size: int) -> Self:
        """Numbers in one unit with no positions; the norm is their root mean square."""
        return cls(sp.eye_array(size, format="csr") / size, (size,), {"u": Field.scalar(np.empty((size, 0)))}, "vector")

    @classmethod
    def parameters(cls, names: list[str]) -> Self:
        """Scalars with the Euclidean norm, each in its own unit."""
        fields = {name: Field(np.array([[[i]]]), np.empty((1, 0))) for i, name in enumerate(names)}
        return cls(sp.eye_array(len(names), format="csr"), (len(names),), fields, "parameters")

    @classmethod
    def grid(cls, *counts: int) -> Self:
        """Values on an even grid over the unit interval, square or cube, with uniform weights.

        Args:
            *counts: The number of points along each axis, ends included.

        Returns:
            A space of shape `counts`.
        """
        axes = np.meshgrid(*(np.linspace(0, 1, count) for count in counts), indexing="ij")
        nodes = np.stack(axes, axis=-1).reshape(-1, len(counts))
        return cls(sp.eye_array(len(nodes), format="csr") / len(nodes), counts, {"u": Field.scalar(nodes)}, "grid")

    @classmethod
    def finite_volumes(cls, cells: int, length: float = 1.0) -> "Space":
        """Averages over equal cells of (0, length).

        >>> Space.finite_volumes(10, length=4.0).norm(np.ones((1, 10))).round(12)
        array([2.])
        """
        first = np.arange(cells)
        return cls.piecewise_constant(np.linspace(0, length, cells + 1)[:, None], np.stack([first, first + 1], axis=1))

    @classmethod
    def piecewise_constant(cls, vertices: Array, cells: Indices) -> Self:
        """One value in each simplex.

        Args:
            vertices: Their positions, of shape (vertices, dimension).
            cells: The numbers of each simplex's vertices, of shape (cells, corners).

        Returns:
            A space of shape (cells,), whose norm weighs each value by its cell's volume.
        """
        corners = vertices[cells]
        field = Field.scalar(corners.mean(axis=1), np.arange(len(cells))[:, None], corners, 0)
        return cls(sp.diags_array(volumes(corners), format="csr"), (len(cells),), {"u": field}, "DG0")

    @classmethod
    def p1(cls, vertices: Array, cells: Indices) -> Self:
        """Continuous piecewise linear functions on simplices, with the exact mass matrix.

        Args:
            vertices: Their positions, of shape (vertices, dimension).
            cells: The numbers of each simplex's vertices, of shape (cells, corners).

        Returns:
            A space of shape (vertices,).
        """
        count, corners = cells.shape[1], vertices[cells]
        local = volumes(corners)[:, None] * (1 + np.eye(count)).ravel() / (count * (count + 1))
        rows, columns = np.repeat(cells, count, axis=1), np.tile(cells, count)
        gram = sp.csr_array((local.ravel(), (rows.ravel(), columns.ravel())), shape=(len(vertices),) * 2)
        return cls(gram, (len(vertices),), {"u": Field.scalar(vertices, cells, corners)}, "P1")

    @classmethod
    def product(cls, parts: dict[str, "Space"]) -> Self:
        """Spaces of one field each, laid end to end.

        Args:
            parts: The space of each field, by name.

        Returns:
            A space of flat samples, with the parts' dofs in the order given.
        """
        starts = np.cumsum([0] + [part.size for part in parts.values()])
        fields = {
            name: replace(part.field(), dofs=part.field().dofs + start)
            for (name, part), start in zip(parts.items(), starts[:-1], strict=True)
        }
        elements = [part.element for part in parts.values()]
        element = "parameters" if set(elements) == {"parameters"} else " x ".join(elements)
        gram = sp.csr_array(sp.block_diag([part.gram for part in parts.values()]))
        mesh = next((part.mesh for part in parts.values() if part.mesh is not None), None)
        return cls(gram, (int(starts[-1]),), fields, element, mesh=mesh)

    def with_components(self, count: int, first: bool = False) -> "Space":
        """Vector fields, with each component in this scalar space.

        Args:
            count: The number of components.
            first: Whether their axis comes first.

        Returns:
            A space of shape (*shape, count), or (count, *shape).
        """
        identity, field = sp.eye_array(count), self.field()
        gram = sp.kron(identity, self.gram) if first else sp.kron(self.gram, identity)
        dofs = np.arange(count * self.size).reshape(count, -1, order="C" if first else "F")
        shape = (count, *self.shape) if first else (*self.shape, count)
        fields = {next(iter(self.fields)): replace(field, dofs=dofs[None])}
        return replace(self, gram=sp.csr_array(gram), shape=shape, fields=fields)

    def over(self, times: Array) -> "Space":
        """Trajectories; the squared norm is the mean over the given times.

        Args:
            times: Those of the states, in increasing order.

        Returns:
            A space of shape (len(times), *shape).
        """
        starts = self.size * np.arange(len(times))[:, None, None]
        fields = {name: replace(field, dofs=field.dofs + starts) for name, field in self.fields.items()}
        gram = sp.csr_array(sp.kron(sp.eye_array(len(times)) / len(times), self.gram))
        return replace(self, gram=gram, shape=(len(times), *self.shape), fields=fields, times=times)

    def state_space(self) -> "Space":
        """The space of one state of a trajectory, with flat samples and no mask. It undoes `over`."""
        dofs = np.sort(np.concatenate([field.dofs[0].ravel() for field in self.fields.values()]))
        fields = {name: replace(f, dofs=np.searchsorted(dofs, f.dofs[:1])) for name, f in self.fields.items()}
        gram = self.gram[dofs][:, dofs] * len(self.field().dofs)
        return Space(gram, (len(dofs),), fields, self.element, mesh=self.mesh)

    def with_mask(self, masked: Indices) -> "Space":
        """This space with some dofs left out of its norm. Do this last, once the fields are set.

        With k the other dofs and s(j) the stand-in of a masked j, vᵀMv becomes vₖᵀMₖₖvₖ + TIE Σⱼ Mⱼⱼ (vⱼ − v_s(j))².

        >>> space = Space.grid(4).with_mask(np.array([3]))
        >>> space.norm(np.array([[2.0, 0.0, 0.0, np.nan]])), space.stand_ins
        (array([1.]), array([2]))
        """
        is_masked = np.isin(np.arange(self.size), masked)
        nearest = np.arange(self.size)
        for name, field in self.fields.items():
            if is_masked[field.dofs].all():
                raise InputError(
                    f"Every value of {name!r} is masked: NaN or a fill value in all samples. Leave it out."
                )
            nearest[field.dofs] = field.nearest_unmasked(is_masked[field.dofs])
        keep = sp.diags_array(np.where(is_masked, 0.0, 1.0))
        identity = sp.eye_array(self.size, format="csr")
        differences = identity[masked] - identity[nearest[masked]]
        ties = differences.T @ sp.diags_array(TIE * self.gram.diagonal()[masked]) @ differences
        gram = sp.csr_array(keep @ self.gram @ keep + ties)
        return replace(self, gram=gram, masked=masked, stand_ins=nearest[masked])

    def filled(self, rows: Array) -> Array:
        """Flat rows in which each masked dof, if there are any, has the value of its stand-in."""
        return self.with_masked_as(rows[..., self.stand_ins], rows) if self.masked is not None else rows

    def with_masked_as(self, value: float | Array, rows: Array) -> Array:
        """Flat rows with other values at the masked dofs, if there are any."""
        if self.masked is None:
            return rows
        rows = rows.copy()
        rows[..., self.masked] = value
        return rows

    @property
    def size(self) -> int:
        """The number of dofs."""
        return math.prod(self.shape)

    def field(self, name: str | None = None) -> Field:
        """The field of that name, or the first."""
        if name is not None and name not in self.fields:
            raise InputError(f"There is no field {name!r}. The fields are: {', '.join(self.fields)}.")
        return self.fields[name] if name is not None else next(iter(self.fields.values()))

    def part(self, name: str) -> "Space":
        """The space of one field alone."""
        field = self.field(name)
        dofs = np.sort(field.dofs, axis=None)
        local = replace(field, dofs=np.searchsorted(dofs, field.dofs))
        gram = self.gram[dofs][:, dofs]
        part = replace(self, gram=gram, shape=(len(dofs),), fields={name: local}, masked=None, stand_ins=None)
        if self.masked is None or self.stand_ins is None or not (own := np.isin(self.masked, dofs)).any():
            return part
        masked, stand_ins = np.searchsorted(dofs, [self.masked[own], self.stand_ins[own]])
        return replace(part, masked=masked, stand_ins=stand_ins)

    @cached_property
    def coordinates(self) -> Array:
        """The position of each dof, of shape (size, dimension); NaN for a scalar that stands beside fields."""
        result = np.full((self.size, max(field.nodes.shape[1] for field in self.fields.values())), np.nan)
        for field in self.fields.values():
            result[field.dofs, : field.nodes.shape[1]] = field.nodes
        return result

    @property
    def cells(self) -> Indices | None:
        """The dofs of each cell, for the first component of the first field that has a mesh."""
        return next((f.dofs[0, 0][f.cells] for f in self.fields.values() if f.cells is not None), None)

    def norm(self, rows: Array) -> Array:
        """‖v‖ of each row, whatever it holds at masked dofs.

        Args:
            rows: Samples, of shape (N, size) or (N, *shape). For one sample, pass `sample[None]`.

        Returns:
            Their norms, of shape (N,).
        """
        columns = np.ascontiguousarray(self.filled(rows.reshape(len(rows), -1)).T, dtype=np.float64)
        return np.sqrt(np.einsum("ij,ij->j", columns, self.gram @ columns).clip(0))

    @cached_property
    def digest(self) -> str:
        """A hash of the mesh and inner product that round-off does not change."""
        figures = list(self.norm(np.sin(np.arange(self.size))[None]))
        for field in self.fields.values():
            figures += [*(np.abs(field.nodes).max(axis=0)), *np.ptp(field.nodes, axis=0)]
        text = f"{self.shape} {[f'{x:.7g}' for x in figures]}".encode()
        content = reduce(bytes.__add__, (snapped(field.nodes).tobytes() for field in self.fields.values()), text)
        return hashlib.sha256(content).hexdigest()[:16]

    def state(self) -> dict[str, Any]:
        """Arrays and plain values from which `from_state` rebuilds the space."""
        fields = {name: {key: getattr(f, key) for key in Field.__dataclass_fields__} for name, f in self.fields.items()}
        for field in fields.values():
            for key in ("box_corners", "periods"):
                if field[key] is None:
                    del field[key]
        optional = {key: getattr(self, key) for key in _OPTIONAL if getattr(self, key) is not None}
        return {
            "gram": {"data": self.gram.data, "indices": self.gram.indices, "indptr": self.gram.indptr},
            "shape": list(self.shape),
            "fields": fields,
            "element": self.element,
            "times": self.times,
            **optional,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """The inverse of `state`."""
        note_opened(state)
        parts, shape = state["gram"], tuple(state["shape"])
        gram = sp.csr_array((parts["data"], parts["indices"], parts["indptr"]), shape=(math.prod(shape),) * 2)
        fields = {name: Field(**field) for name, field in state["fields"].items()}
        return cls(gram, shape, fields, state["element"], state["times"], **{key: state.get(key) for key in _OPTIONAL})


def volumes(corners: Array) -> Array:
    """The measure of each simplex, from the positions of its corners."""
    edges = corners[:, 1:] - corners[:, :1]
    return np.sqrt(np.linalg.det(edges @ edges.transpose(0, 2, 1)).clip(0)) / math.factorial(edges.shape[1])
