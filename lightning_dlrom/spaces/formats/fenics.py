"""Legacy FEniCS's own layouts: the functions of `write_checkpoint`, and meshes in DOLFIN's XML."""

from itertools import combinations, product
from pathlib import Path
from typing import Any

import numpy as np

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces.elements import SHAPES, as_vtk_block
from lightning_dlrom.spaces.formats.markup import parse
from lightning_dlrom.spaces.mesh import Mesh
from lightning_dlrom.spaces.space import Array, Indices

# For each of DOLFIN's cells: its shape, and the order between DOLFIN's corners and VTK's, which is its own inverse.
_CELLS = {
    "interval": ("line", [0, 1]),
    "triangle": ("triangle", [0, 1, 2]),
    "tetrahedron": ("tetra", [0, 1, 2, 3]),
    "quadrilateral": ("quad", [0, 1, 3, 2]),
    "hexahedron": ("hexahedron", [0, 1, 3, 2, 4, 5, 7, 6]),
}
_LAGRANGE_FAMILIES = ("CG", "DG", "Q", "DQ")


def read_xml_mesh(path: Path) -> Mesh:
    """A mesh in DOLFIN's XML. meshio would also take the files of facet markers beside it for cell data, and fail."""
    mesh = parse(path).find("mesh")
    if mesh is None:
        raise InputError(f"{path} holds no mesh in DOLFIN's XML. Give the mesh's own file, not that of its markers.")
    name, corners = _CELLS[mesh.get("celltype")]

    def table(tag: str, columns: list[str], kind: type) -> Any:
        rows = sorted(mesh.find(tag), key=lambda row: int(row.get("index")))
        return np.array([[row.get(column) for column in columns] for row in rows], kind)

    points = table("vertices", list("xyz")[: int(mesh.get("dim"))], np.float64)
    return Mesh.of_blocks(points, [as_vtk_block(name, table("cells", [f"v{i}" for i in corners], int), points, path)])


def nodal_values(mesh: Mesh, element: dict[str, str], dofs: Indices, vector: Array, path: Path) -> tuple[Mesh, Array]:
    """A checkpointed function as values at the nodes of a mesh, or in its cells.

    Args:
        mesh: The mesh that it was written with.
        element: The attributes of its XML element, which name the finite element.
        dofs: The dofs of all cells, end to end. Within a cell they go by component, and then by node.
        vector: The value of each dof.
        path: The file, for messages.

    Returns:
        That mesh, or for an element with other nodes than its vertices a mesh through those; and the values.
    """
    family, degree = element["ElementFamily"], int(element["ElementDegree"])
    name, corners = _CELLS[element["ElementCell"]]
    is_simplex = len(SHAPES[name].simplices) == 1
    if family not in _LAGRANGE_FAMILIES or (degree > 1 and not is_simplex):
        raise InputError(
            f"{element['Name']} in {path} is of the element {family}{degree}, whose dofs are not read. "
            "Interpolate it to Lagrange elements (of degree 1 on quadrilaterals and hexahedra), or use XDMFFile.write."
        )
    vertices = mesh.connectivity.reshape(len(mesh.kinds), -1)[:, : len(corners)]
    weights = _lattice(len(corners), degree) if degree > 1 else np.eye(len(corners) if degree else 1)
    dofs = dofs.astype(np.int64).reshape(len(vertices), -1, len(weights))
    dofs = dofs[..., corners] if degree == 1 else dofs
    values = vector.ravel()[dofs].transpose(0, 2, 1).reshape(-1, dofs.shape[1])
    values = values[:, 0] if dofs.shape[1] == 1 else values
    if degree == 0:
        return mesh, values
    if degree == 1 and family in ("CG", "Q"):
        at_vertices = np.zeros((len(mesh.points), *values.shape[1:]))
        at_vertices[vertices.ravel()] = values
        return mesh, at_vertices
    _, firsts, nodes = np.unique(dofs[:, 0].ravel(), return_index=True, return_inverse=True)
    points = (weights @ mesh.points[vertices]).reshape(-1, 3)[firsts]
    kind, cells = as_vtk_block(name, nodes.reshape(len(vertices), -1), points, path)
    # VTK's quadratic simplices have the order of its Lagrange ones, whose norm is exact.
    return Mesh.of_blocks(points, [(SHAPES[name].lagrange if degree > 1 else kind, cells)]), values[firsts]


def _lattice(corners: int, degree: int) -> Array:
    """The barycentric coordinates of a simplex's Lagrange nodes in FIAT's order: vertices, edges, faces, interior.

    >>> (2 * _lattice(3, 2)).astype(int).tolist()
    [[2, 0, 0], [0, 2, 0], [0, 0, 2], [0, 1, 1], [1, 0, 1], [1, 1, 0]]
    """
    rows = []
    for size in range(1, corners + 1):
        entities = list(combinations(range(corners), size))
        # All but the vertices are numbered by the vertices that they lack.
        for entity in entities if size == 1 else entities[::-1]:
            for steps in product(range(1, degree), repeat=size - 1):
                if sum(steps) < degree:
                    row = np.zeros(corners)
                    row[list(entity)] = degree - sum(steps), *steps[::-1]
                    rows.append(row)
    return np.array(rows) / degree
