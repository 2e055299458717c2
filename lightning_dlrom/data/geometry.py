"""The space that a sample lies in, from the mesh or mass matrix that a user gave, or else from its shape."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from lightning_dlrom.assessment.coordinates import MAX_PARAMETERS
from lightning_dlrom.data.layout import roughness
from lightning_dlrom.data.ordering import Neighbours, is_misplaced, smoothest
from lightning_dlrom.data.readers.files import read_matrix
from lightning_dlrom.data.readers.source import Samples, solid
from lightning_dlrom.data.sampling import some_of
from lightning_dlrom.data.sizes import Sizes, are_variables
from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Array, Field, Space
from lightning_dlrom.spaces.formats import open_mesh
from lightning_dlrom.spaces.matching import renumbering
from lightning_dlrom.spaces.mesh import Mesh
from lightning_dlrom.spaces.meshes import holds, tiled
from lightning_dlrom.spaces.on_mesh import scalar_space

# A first or last axis this short holds channels, whatever their sizes. Longer ones are measured later.
SURE_CHANNELS = 4


class Geometry:
    """The mesh and mass matrix that a user gave, if any.

    Args:
        mesh: A mesh file; or a mesh, and what messages call it.
        mass: FILE[:KEY], or a matrix.
        check_order: Whether to refuse outputs whose order is plainly not the mesh's.

    Attributes:
        sizes: How many values they allow along the spatial axis of a sample.
    """

    def __init__(self, mesh: Path | tuple[Mesh, str] | None, mass: Any, check_order: bool = True) -> None:
        opened = (open_mesh(Path(mesh)), str(mesh)) if isinstance(mesh, str | os.PathLike) else mesh
        self.mesh: Mesh | None = opened[0] if opened else None
        self.mesh_name = opened[1] if opened else None
        self.mass_name = mass if isinstance(mass, str | Path) else "The mass matrix"
        self.mass = None if mass is None else read_matrix(mass)
        self.check_order = check_order
        # Values lie at all points, in the cells, or at the points that cells use: solvers drop the others.
        self._places: dict[int, tuple[Mesh, bool]] = {}
        if self.mesh is not None:
            used = self.mesh.without_unused_points()
            self._places.setdefault(len(self.mesh.points), (self.mesh, False))
            self._places.setdefault(len(self.mesh.domain), (self.mesh, True))
            self._places.setdefault(len(used.points), (used, False))
        self.sizes = set(self._places)
        if self.mass is not None:
            self.sizes = {self.mass.shape[0]}
            self._check_mass(self.mass)

    def _check_mass(self, mass: sp.csr_array) -> None:
        valid = mass.shape[0] == mass.shape[1] and np.isfinite(mass.data).all() and mass.diagonal().min() > 0
        if valid:
            scale = sp.diags_array(mass.diagonal() ** -0.5)
            valid = abs(mass - mass.T).max() <= 1e-6 * abs(mass).max() and abs(scale @ mass @ scale).max() <= 1 + 1e-6
        if not valid:
            raise InputError(
                f"{self.mass_name} (shape {mass.shape}) is not square, symmetric and positive definite. "
                "Assemble it without boundary conditions."
            )

    def unfolded(self, samples: Samples, by_smoothness: bool = True) -> tuple[int, ...]:
        """The shape of a sample, with an axis for the variables if it is flat and holds several on the mesh."""
        shape, size = samples.shape, math.prod(samples.shape)
        divisors = [nodes for nodes in sorted(self.sizes) if nodes > 1 and size % nodes == 0]
        if len(solid(shape)) != 1 or size in self.sizes or not divisors or samples.parts[0][0].space is not None:
            return shape
        rows = _some_rows(samples)
        sizes = Sizes.of(rows)
        for nodes in divisors:
            if are_variables(sizes, np.arange(size).reshape(nodes, -1).T, short=True):
                return nodes, size // nodes
            if are_variables(sizes, np.arange(size).reshape(-1, nodes), short=True):
                return size // nodes, nodes
        if not by_smoothness:
            return shape
        return smoothest(np.nan_to_num(rows), {nodes: self._neighbours(nodes) for nodes in divisors}) or shape

    def _neighbours(self, size: int) -> Neighbours:
        if size not in self._places:
            return Neighbours.in_matrix(self.mass)
        mesh, in_cells = self._places[size]
        return Neighbours.in_space(
            (mesh.centres[mesh.domain] if in_cells else mesh.points)[:, : mesh.vertices.shape[1]]
        )

    def _on_mesh(self, mesh: Mesh, samples: Samples, shape: tuple[int, ...]) -> Space:
        size = next((size for size in self._places if holds(shape, size)), None)
        if size is None:
            several = len(solid(shape)) == 1 and any(math.prod(shape) % size == 0 for size in self._places if size > 1)
            remedy = (
                "If it holds several values for each, their layout is not clear: give it the shape (nodes, components)."
                if several
                else "Give the mesh that the snapshots were computed on, or their mass matrix as --data.mass."
            )
            raise InputError(
                f"The mesh of {self.mesh_name} has {len(mesh.points)} vertices and {len(mesh.domain)} cells, but a "
                f"sample has shape {shape}. {remedy}"
            )
        base = scalar_space(*self._places[size])
        # One component after another in a flat sample is a vector, though a first axis would otherwise count times.
        if shape != samples.shape and shape[1] == size and shape[0] in (mesh.vertices.shape[1], 3):
            return base.with_components(shape[0], first=True)
        return tiled(base, shape)

    def _require_mesh_order(self, samples: Samples, space: Space) -> None:
        field, rows = space.field(), _some_rows(samples)
        # The first state of a trajectory is often the same in all samples.
        if any(is_misplaced(rows[:, dofs].T, field.nodes) for dofs in field.dofs[-1]):
            raise InputError(
                f"The values of {samples.name} are not in the order of {self.mesh_name}: they jump between neighbours, "
                "yet match those far away. Solvers number their dofs in their own way, so save the values in the "
                "mesh's order, or in .vtu or .xdmf files. If the order is right, pass --data.check_order false."
            )

    def space(self, samples: Samples, shape: tuple[int, ...], is_output: bool) -> Space:
        """The space of some samples, seen in a shape. Inputs need not lie on the mesh, but outputs must."""
        source = samples.parts[0][0]
        on_it = not (source.table and not is_output) and any(holds(shape, size) for size in self.sizes)
        space = source.space
        if self.mesh is not None and (is_output or on_it) and not _is_on(space, self.mesh):
            space = self._on_mesh(self.mesh, samples, shape)
            # A predicted .vtu then has the user's name for it.
            space = replace(space, fields={source.key or "u": space.field()})
            if is_output and self.check_order:
                self._require_mesh_order(samples, space)
        if self.mass is not None and on_it:
            size = self.mass.shape[0]
            weighted = tiled(replace(Space.vectors(size), gram=sp.csr_array((self.mass + self.mass.T) / 2)), shape)
            return replace(space or _guessed(samples, shape, is_output), gram=weighted.gram)
        if self.mass is not None and is_output:
            raise InputError(
                f"{self.mass_name} has {self.mass.shape[0]} rows, but samples of {samples.name} have shape {shape}. "
                "Give the mass matrix of the outputs' space."
            )
        return space or _guessed(samples, shape, is_output)


def _some_rows(samples: Samples) -> Array:
    return samples[some_of(np.arange(len(samples)), math.prod(samples.shape))]


def _is_on(space: Space | None, mesh: Mesh) -> bool:
    """Whether a space came from a file with that very mesh, in any order."""
    if space is None or space.mesh is None:
        return False
    owns = [Mesh(**state) for state in space.mesh["meshes"]]
    return any(renumbering(own, mesh, in_cells) is not None for own in owns for in_cells in (False, True))


def _guessed(samples: Samples, shape: tuple[int, ...], is_output: bool) -> Space:
    """Parameters, a grid, or a grid with a few channels, by the samples' shape and values."""
    source, size = samples.parts[0][0], math.prod(shape)
    axes = solid(shape)
    if len(axes) <= 1:
        rows = samples[np.arange(min(len(samples), 256))] if size <= MAX_PARAMETERS else None
        standard = None if rows is None else (rows - rows.mean(axis=0)) / np.maximum(rows.std(axis=0), 1e-300)
        unrelated = standard is not None and roughness(standard.T) > 0.6
        if size == 1 or (not is_output and (unrelated or size <= 12 or (source.columns and size <= MAX_PARAMETERS))):
            return replace(Space.parameters(source.columns or [f"p{i}" for i in range(size)]), shape=shape)
        return replace(Space.grid(size), shape=shape)
    first = axes[0] <= SURE_CHANNELS < axes[-1]
    if first or axes[-1] <= SURE_CHANNELS < axes[0]:
        count, grid = (axes[0], axes[1:]) if first else (axes[-1], axes[:-1])
        space = _grid(grid).with_components(count, first)
        whole = space.field()
        # Channels often differ in unit, so each is a field of its own.
        fields = {f"channel {i}": Field(whole.dofs[:, i : i + 1], whole.nodes) for i in range(count)}
        return replace(space, shape=shape, fields=fields)
    return replace(_grid(axes), shape=shape)


def _grid(counts: tuple[int, ...]) -> Space:
    return Space.grid(*counts) if len(counts) <= 3 else Space.vectors(math.prod(counts))
