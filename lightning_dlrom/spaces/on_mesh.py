"""The space of values at the points of a user's mesh, or in its cells."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from lightning_dlrom.spaces.elements import (
    POLYHEDRON,
    SPLITS,
    are_solid,
    local_masses,
    reference_nodes,
    shape_of,
    simplices_in,
    with_ends_first,
)
from lightning_dlrom.spaces.mesh import Mesh
from lightning_dlrom.spaces.meshes import tiled
from lightning_dlrom.spaces.space import Field, Space, volumes

# Points that no cell uses, and ghosts, are no part of the domain. This share of the largest weight keeps the norm
# definite there.
TINY_WEIGHT = 1e-12
# Nodes within this share of a cell's size of their places on a straight cell lie there but for single precision.
STRAIGHT = 1e-4


def scalar_space(mesh: Mesh, in_cells: bool) -> Space:
    """One value at each point of a mesh, or in each cell of its domain, with the L² norm."""
    ordered = with_ends_first(mesh) if mesh.dimension == 1 else mesh
    space = _in_cells(ordered) if in_cells else _at_points(ordered)
    weights = space.gram.diagonal()
    gram = sp.csr_array(space.gram + sp.diags_array(TINY_WEIGHT * weights.max() * (weights == 0)))
    return replace(space, gram=gram, mesh={"meshes": [mesh.state()], "arrays": []})


def space_of_arrays(state: dict[str, Any]) -> Space:
    """The space of a file's arrays, end to end, with a field for each.

    Args:
        state: What becomes `Space.mesh`. Under "meshes" it has each `Mesh.state`. Under "arrays" it has each array's
            "name" in the file, the name of its "field", the number of its "mesh", whether it lies "in_cells", and the
            "shape" of one value.
    """
    places = {(array["mesh"], array["in_cells"]) for array in state["arrays"]}
    scalars = {(mesh, in_cells): scalar_space(Mesh(**state["meshes"][mesh]), in_cells) for mesh, in_cells in places}
    parts = {}
    for array in state["arrays"]:
        scalar = scalars[array["mesh"], array["in_cells"]]
        parts[array["field"]] = tiled(scalar, (scalar.size, *array["shape"]))
    first, *others = parts.values()
    space = Space.product(parts)
    return replace(space, shape=space.shape if others else first.shape, mesh=state)


def _in_cells(mesh: Mesh) -> Space:
    simplices, parents = simplices_in(mesh, mesh.domain)
    corners, places, count = mesh.vertices[simplices], np.searchsorted(mesh.domain, parents), len(mesh.domain)
    weights = np.bincount(places, volumes(corners), count)
    if mesh.faces is not None:
        # A polyhedron's simplices fill its convex hull, but VTK has its true volume too.
        grid, polyhedra = mesh.grid(), mesh.kinds[mesh.domain] == POLYHEDRON
        weights[polyhedra] = [abs(grid.GetCell(number).ComputeVolume()) for number in mesh.domain[polyhedra]]
    weights *= np.isin(mesh.domain, mesh.owned)
    pieces = np.bincount(places, minlength=count).clip(1)
    centres = np.column_stack([np.bincount(places, x, count) / pieces for x in corners.mean(axis=1).T])
    solid = are_solid(mesh, simplices, parents) & np.isin(parents, mesh.owned)
    field = Field.scalar(centres, places[solid, None], corners[solid], 0)
    return Space(sp.diags_array(weights, format="csr"), (count,), {"u": field}, "DG0")


def _at_points(mesh: Mesh) -> Space:
    vertices = mesh.vertices
    simplices, parents = simplices_in(mesh, mesh.owned)
    gram, is_linear, degrees = sp.csr_array((len(vertices),) * 2), np.ones(len(parents), bool), {1}
    for block in mesh.blocks(mesh.owned):
        shape, count = shape_of(block.kind), block.nodes.shape[1]
        if shape is None:
            continue
        # The cells with no Lagrange degree are quadratic ones that lack some nodes.
        degrees.add(shape.degree(count) or 2)
        if block.kind not in SPLITS:
            places = np.repeat(block.nodes, count, axis=1).ravel(), np.tile(block.nodes, count).ravel()
            gram += sp.csr_array((local_masses(shape, block, vertices).ravel(), places), shape=gram.shape)
            is_linear &= ~np.isin(parents, block.numbers)
    gram += Space.p1(vertices, simplices[is_linear]).gram
    solid = simplices[are_solid(mesh, simplices, parents)]
    field = _on_straight_simplices(mesh) or Field.scalar(vertices, solid, vertices[solid])
    return Space(gram, (len(vertices),), {"u": field}, f"P{max(degrees)}")


def _on_straight_simplices(mesh: Mesh) -> Field | None:
    """A field of the cells' own degree, if all are straight Lagrange simplices of one degree above 1."""
    block, *others = mesh.blocks(mesh.owned)
    shape, count = shape_of(block.kind), block.nodes.shape[1]
    degree = shape.degree(count) if shape is not None and len(shape.simplices) == 1 else None
    if others or degree in (None, 1):
        return None
    positions = mesh.vertices[block.nodes]
    corners = positions[:, : mesh.dimension + 1]
    edges = corners[:, 1:] - corners[:, :1]
    straight = corners[:, :1] + reference_nodes(block.kind, count)[:, : mesh.dimension] @ edges
    if (np.abs(positions - straight).max(axis=(1, 2)) > STRAIGHT * np.abs(edges).max(axis=(1, 2))).any():
        return None
    return Field.scalar(mesh.vertices, block.nodes, corners, degree)
