"""Where the nodes and cells of a Firedrake function space lie, also on extruded and periodic meshes."""

from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from lightning_dlrom.problems.lazy import fd
from lightning_dlrom.spaces import Array, Field, Indices, sorted_order
from lightning_dlrom.spaces.domains import PRINTED

# The families whose dofs are values at points, and the labels of our spaces.
NODAL = {"Lagrange": "P", "Discontinuous Lagrange": "DG", "Q": "Q", "DQ": "DQ"}
# The corners of Firedrake's reference prism, and three tetrahedra that fill it.
PRISM = np.array([(*base, height) for base in ((0, 0), (1, 0), (0, 1)) for height in (0, 1)])
PRISM_PIECES = np.array([[0, 2, 4, 5], [0, 2, 3, 5], [0, 1, 3, 5]])


def label_of(element: Any) -> str:
    """Such as "P2", or "P2*DG1" for the product of a base's element and a vertical one."""
    return "*".join(f"{NODAL.get(each.family(), each.family())}{each.degree()}" for each in _factors(element))


def sorted_nodes(function_space: Any, settle_seam: bool) -> tuple[Field, Indices]:
    """A scalar field with its nodes in the order of their coordinates, and Firedrake's node behind each.

    A node on a periodic seam lies at both ends of its axis. With `settle_seam` it is put at the low end, so that the
    nodes of a regular mesh are a grid. Without, it stays where Firedrake's numbering has put it.
    """
    mesh, element = function_space.mesh(), function_space.ufl_element()
    cells, count, corners = _cell_nodes(function_space), function_space.node_count, _corners(mesh)
    # The middle of a node's cells breaks ties, and stands for the position of a dof that has none.
    middles = np.zeros((count, corners.shape[2]))
    np.add.at(middles, cells, corners.mean(axis=1, keepdims=True))
    middles /= np.bincount(cells.ravel(), minlength=count)[:, None]

    nodes, degree, periods = middles, None, _periods(mesh, corners) if settle_seam else None
    families = {each.family() for each in _factors(element)}
    if families <= {*NODAL, "Real"}:
        positions = fd.Function(fd.VectorFunctionSpace(mesh, _scalar(element))).interpolate(fd.SpatialCoordinate(mesh))
        nodes = positions.dat.data_ro.reshape(count, -1).copy()
        # A function that is constant along the layers has its nodes in one of them, so they span no cells.
        degree = None if "Real" in families else int(np.max(element.degree()))
        nodes = nodes if periods is None else _at_low_ends(nodes, cells, corners, periods)
    order = sorted_order(np.hstack([nodes, middles]))
    field = Field.scalar(nodes[order], np.argsort(order)[cells], None, degree)
    return _with_corners(replace(field, periods=periods), corners, function_space), order


def _scalar(element: Any) -> Any:
    return element.sub_elements[0] if element.sub_elements else element


def _factors(element: Any) -> tuple[Any, ...]:
    """The elements on the base and along the layers of an extruded mesh; on any other, the element itself."""
    return getattr(_scalar(element), "factor_elements", (element,))


def _cell_nodes(function_space: Any) -> Indices:
    """The nodes of each cell. On an extruded mesh Firedrake lists the lowest cells, and the step to the next layer."""
    lowest, mesh = function_space.cell_node_list, function_space.mesh()
    if not mesh.extruded:
        return lowest
    heights = np.broadcast_to(np.ptp(mesh.cell_set.layers_array, axis=1) - 1, len(lowest))
    columns, layers = np.nonzero(np.arange(heights.max()) < heights[:, None])
    steps = layers[:, None]
    if (upper := function_space.offset_quotient) is not None:  # The top is joined to the bottom.
        steps = (steps + upper) % heights.max() - upper % heights.max()
    return lowest[columns] + steps * function_space.offset


def _corners(mesh: Any) -> Array:
    """The points that give each cell its shape."""
    points = mesh.coordinates.dat.data_ro.reshape(-1, mesh.geometric_dimension)
    return points[_cell_nodes(mesh.coordinates.function_space())]


def _periods(mesh: Any, corners: Array) -> Array | None:
    """The length after which each axis repeats, or inf; None unless opposite ends of the mesh are joined."""
    linear = fd.FunctionSpace(mesh, "CG", 1)
    vertices = _cell_nodes(linear)
    if vertices.shape != corners.shape[:2] or linear.node_count == mesh.coordinates.function_space().node_count:
        return None
    extent = np.ptp(corners, axis=(0, 1))
    jumps = corners - least_positions(vertices, corners, linear.node_count)[vertices]
    is_joined, is_across = jumps <= PRINTED * extent, jumps > (1 - PRINTED) * extent
    if is_joined.all() or not (is_joined | is_across).all():
        return None
    return np.where(is_across.any(axis=(0, 1)), extent, np.inf)


def _at_low_ends(nodes: Array, cells: Indices, corners: Array, periods: Array) -> Array:
    """Move each node that lies a whole period beyond the low side of one of its cells."""
    low_sides = least_positions(cells, corners.min(axis=1, keepdims=True), len(nodes))
    return np.where(nodes - low_sides > (1 - PRINTED) * periods, low_sides, nodes)


def least_positions(cells: Indices, positions: Array, count: int) -> Array:
    """Each node's position, given one for each of its cells. They differ across a periodic seam."""
    least = np.full((count, positions.shape[-1]), np.inf)
    np.minimum.at(least, cells, positions)
    return least


def _with_corners(field: Field, corners: Array, function_space: Any) -> Field:
    """The field with the shapes of its cells. Without them, it is evaluated on a triangulation of its nodes.

    That is left to curved cells, and to elements whose degree along the layers is not that on the base.
    """
    mesh = function_space.mesh()
    if corners.shape[1] != mesh.ufl_cell().num_vertices:
        return field
    if corners.shape[1] == mesh.topological_dimension + 1:
        return replace(field, corners=corners)
    if field.degree is None or np.ptp(function_space.ufl_element().degree()):
        return field
    if corners.shape[1] == 2**mesh.topological_dimension:
        return replace(field, box_corners=corners)
    assert field.cells is not None
    pieces = field.cells[:, _nodes_of_pieces(function_space, field.degree)]
    return replace(field, cells=np.concatenate(pieces), corners=np.concatenate(corners[:, PRISM_PIECES]))


def _nodes_of_pieces(function_space: Any, degree: int) -> Indices:
    """For each tetrahedron of a prism, the prism's nodes that make it an element of the same degree."""
    element = function_space.finat_element
    dofs = getattr(element, "base_element", element).fiat_equivalent.dual_basis()
    places = np.array([next(iter(dof.get_point_dict())) for dof in dofs])
    lattice = np.array([each for each in product(range(degree + 1), repeat=4) if sum(each) == degree]) / max(degree, 1)
    return np.array(
        [linear_sum_assignment(cdist(lattice @ PRISM[piece], places, "sqeuclidean"))[1] for piece in PRISM_PIECES]
    )
