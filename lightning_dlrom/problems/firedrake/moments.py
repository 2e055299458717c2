"""Dofs of RT, BDM and Nédélec elements that depend on the mesh's geometry alone.

These dofs are moments over edges, faces and cells. Their signs, and how those of one edge or face combine,
follow the order of each cell's vertices, which Firedrake takes from its own numbering. Ours are the same
moments for vertices in the order of their coordinates.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from lightning_dlrom.problems.firedrake.nodes import least_positions
from lightning_dlrom.problems.lazy import fd
from lightning_dlrom.spaces import Array, Indices, sorted_order

# Firedrake's names, and the labels of our spaces.
FAMILIES = {
    "Raviart-Thomas": "RT",
    "Brezzi-Douglas-Marini": "BDM",
    "Nedelec 1st kind H(curl)": "N1curl",
    "Nedelec 2nd kind H(curl)": "N2curl",
}
# Entries of a change of basis are of order 1; what lies below this is round-off from tabulating the element.
ROUND_OFF = 1e-9


class Moments(NamedTuple):
    """The dofs of one space, in the order of their positions.

    Attributes:
        nodes: The middle of each dof's edge, face or cell.
        cells: The dofs of each cell.
        corners: The vertices of each cell, in the order of their coordinates.
        from_firedrake: The matrix from Firedrake's dofs to these.
        to_firedrake: Its inverse.
    """

    nodes: Array
    cells: Indices
    corners: Array
    from_firedrake: sp.csr_array
    to_firedrake: sp.csr_array


def geometric_moments(function_space: Any) -> Moments:
    """The dofs of a space of one of `FAMILIES`, on simplices."""
    element, count = function_space.finat_element, function_space.node_count
    element = getattr(element, "base_element", element).fiat_equivalent
    theirs = function_space.cell_node_list
    corners, ranks = _ranked_corners(function_space.mesh())
    orders = np.argsort(ranks, axis=1)
    corners = np.take_along_axis(corners, orders[:, :, None], axis=1)

    # Until they are sorted, our dofs borrow the numbers of Firedrake's on the same edge, face or cell.
    ours, inverses = np.empty_like(theirs), np.empty((*theirs.shape, theirs.shape[1]))
    for order in np.unique(orders, axis=0):
        alike = (orders == order).all(axis=1)
        ours[alike] = theirs[alike][:, _counterparts(element, order)]
        inverses[alike] = _change_of_basis(element, order)
    middles, slots = _middles_and_slots(element)
    nodes = least_positions(ours, middles @ corners, count)
    slot_of = np.empty(count)
    slot_of[ours] = slots
    order = np.argsort(slot_of, kind="stable")
    order = order[sorted_order(nodes[order])]
    ours = np.argsort(order)[ours]
    return Moments(
        nodes[order],
        ours,
        corners,
        _gathered(np.linalg.inv(inverses), ours, theirs),
        _gathered(inverses, theirs, ours),
    )


def _ranked_corners(mesh: Any) -> tuple[Array, Indices]:
    """The vertices of each cell, and the rank of each among all vertices by its coordinates."""
    broken = fd.VectorFunctionSpace(mesh, "DG", 1, variant="equispaced")
    corners = fd.Function(broken).interpolate(fd.SpatialCoordinate(mesh)).dat.data_ro[broken.cell_node_list]
    linear = fd.FunctionSpace(mesh, "CG", 1)
    vertices = least_positions(linear.cell_node_list, corners, linear.node_count)
    return corners, np.argsort(sorted_order(vertices))[linear.cell_node_list]


def _entities(element: Any) -> dict[frozenset[int], list[int]]:
    """The reference cell's dofs, by the vertices of their edge, face or cell."""
    topology = element.get_reference_element().get_topology()
    return {
        frozenset(topology[dimension][number]): dofs
        for dimension, entities in element.entity_dofs().items()
        for number, dofs in entities.items()
    }


def _middles_and_slots(element: Any) -> tuple[Array, Indices]:
    """For each dof, the barycentric coordinates of its entity's middle, and its place among that entity's dofs."""
    size, vertices = element.space_dimension(), len(element.get_reference_element().get_vertices())
    middles, slots = np.zeros((size, vertices)), np.zeros(size, int)
    for entity, dofs in _entities(element).items():
        middles[np.ix_(dofs, list(entity))] = 1 / len(entity)
        slots[dofs] = range(len(dofs))
    return middles, slots


def _counterparts(element: Any, order: Indices) -> Indices:
    """For each dof of a cell whose vertex i is Firedrake's vertex order[i], Firedrake's dof in the same place."""
    entities, counterparts = _entities(element), np.empty(element.space_dimension(), int)
    for entity, dofs in entities.items():
        counterparts[dofs] = entities[frozenset(order[list(entity)].tolist())]
    return counterparts


def _change_of_basis(element: Any, order: Indices) -> Array:
    """Firedrake's dofs (rows) of our shape functions (columns), if our vertex i is its vertex order[i].

    With x = Jx̂ + b from our reference cell to Firedrake's, a shape function φ̂ appears there as Jφ̂ / det J in
    H(div), and as J⁻ᵀφ̂ in H(curl).
    """
    vertices = np.array(element.get_reference_element().get_vertices())
    size, dimension = element.space_dimension(), vertices.shape[1]
    weights = np.random.default_rng(0).dirichlet(np.ones(dimension + 1), 4 * size)
    ours, theirs = (element.tabulate(0, weights @ v)[(0,) * dimension] for v in (vertices, vertices[order]))
    jacobian = np.linalg.solve(vertices[1:] - vertices[0], vertices[order[1:]] - vertices[order[0]]).T
    in_h_div = element.mapping()[0] == "contravariant piola"
    piola = jacobian / np.linalg.det(jacobian) if in_h_div else np.linalg.inv(jacobian).T
    return np.linalg.lstsq(theirs.reshape(size, -1).T, (piola @ ours).reshape(size, -1).T, rcond=None)[0]


def _gathered(blocks: Array, rows: Indices, columns: Indices) -> sp.csr_array:
    """The matrix of which each cell holds a block. Cells that share a dof agree on its row, so one gives it."""
    distinct, firsts = np.unique(rows, return_index=True)
    cells, places = np.divmod(firsts, rows.shape[1])
    values = blocks[cells, places]
    values[np.abs(values) < ROUND_OFF] = 0
    pointers = rows.shape[1] * np.arange(len(distinct) + 1)
    matrix = sp.csr_array((values.ravel(), columns[cells].ravel(), pointers), shape=(len(distinct),) * 2)
    matrix.eliminate_zeros()
    return matrix
