"""The variables of a mesh file: each is one array through all steps, in the numbering of one mesh."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Array, Indices, Space
from lightning_dlrom.spaces.formats import check
from lightning_dlrom.spaces.formats.steps import Step, Stored
from lightning_dlrom.spaces.matching import are_identical, have_same_cells, renumbering
from lightning_dlrom.spaces.mesh import Mesh
from lightning_dlrom.spaces.on_mesh import space_of_arrays

# Before a name, these choose between two arrays that share it.
PREFIXES = {True: "cells/", False: "points/"}


class Variable:
    """One array through all steps, on the mesh that it was first seen on.

    Args:
        name: Its name in the file.
        in_cells: Whether it has a value in each cell, rather than at each point.
        shape: That of one value.
        mesh: The mesh whose numbering all steps are brought into.
        origin: What messages call the file of that mesh.

    Attributes:
        moved_points: Those of the step that was read last; None if they lie where the mesh has them.
    """

    def __init__(self, name: str, in_cells: bool, shape: Iterable[int], mesh: Mesh, origin: str) -> None:
        self.name, self.in_cells, self.shape, self.mesh, self.origin = name, in_cells, tuple(shape), mesh, origin
        self.was_renumbered = False
        self.moved_points: Array | None = None
        self._last_mesh = mesh
        self._order: Indices | slice = slice(None)
        if in_cells and np.ptp(mesh.kinds):
            self._order = mesh.domain

    @classmethod
    def first_seen(cls, stored: Stored, step: Step) -> "Variable":
        """The variable of an array, on that array's mesh."""
        mesh, values = stored.load()
        check(mesh, step.name)
        return cls(stored.name, stored.in_cells, values.shape[1:], mesh, step.name)

    def read(self, stored: Stored, step: Step) -> Array:
        """A step's values, flat and in this variable's numbering."""
        mesh, values = stored.load()
        count, places = (len(mesh.kinds), "cells") if stored.in_cells else (len(mesh.points), "points")
        if len(values) != count:
            raise InputError(
                f"{step.name} has {len(values)} values of {stored.name} for {count} {places}. Write it again."
            )
        if stored.in_cells != self.in_cells or values.size != count * np.prod(self.shape):
            raise InputError(
                f"{stored.name} has values of shape {values.shape[1:]} in the {places} of {step.name}, unlike in "
                f"{self.origin}. Write all snapshots alike."
            )
        if not are_identical(mesh, self._last_mesh):
            self._order, self._last_mesh = self._renumbering(mesh, step), mesh
        return values[self._order].ravel()

    def _renumbering(self, mesh: Mesh, step: Step) -> Indices:
        check(mesh, step.name)
        order = renumbering(mesh, self.mesh, self.in_cells)
        self.moved_points = None
        if order is not None:
            self.was_renumbered |= bool((np.diff(order) < 0).any())
            return order
        if have_same_cells(mesh, self.mesh):
            self.moved_points = mesh.points.copy()
            return self.mesh.domain if self.in_cells else np.arange(len(mesh.points))
        raise InputError(
            f"{step.name} is on another mesh ({len(mesh.points)} points, {len(mesh.domain)} cells) than {self.origin} "
            f"({len(self.mesh.points)}, {len(self.mesh.domain)}). Interpolate all snapshots to one mesh."
        )


def space_of(variables: list[Variable]) -> Space:
    """The space of variables that lie end to end. It remembers them and their meshes."""
    meshes: list[Mesh] = []
    arrays = []
    for variable in variables:
        number = next((i for i, mesh in enumerate(meshes) if are_identical(mesh, variable.mesh)), len(meshes))
        if number == len(meshes):
            meshes.append(variable.mesh)
        name, in_cells = variable.name, variable.in_cells
        is_twice = sum(other.name == name for other in variables) > 1
        field = PREFIXES[in_cells] + name if is_twice else name
        arrays.append({"field": field, "name": name, "in_cells": in_cells, "shape": [*variable.shape], "mesh": number})
    return space_of_arrays({"meshes": [mesh.state() for mesh in meshes], "arrays": arrays})


def variables_of(state: dict[str, Any], origin: str) -> list[Variable]:
    """The variables that `space_of` has put into a space's `mesh`."""
    meshes = [Mesh(**arrays) for arrays in state["meshes"]]
    return [Variable(a["name"], a["in_cells"], a["shape"], meshes[a["mesh"]], origin) for a in state["arrays"]]
