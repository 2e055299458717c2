"""The meshes of all other formats, such as Gmsh's and Abaqus's, through meshio."""

import contextlib
import io
import string
from dataclasses import replace
from pathlib import Path

import numpy as np

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces.elements import as_vtk_block
from lightning_dlrom.spaces.formats.fenics import read_xml_mesh
from lightning_dlrom.spaces.mesh import DUPLICATE_CELL, Mesh
from lightning_dlrom.spaces.space import Array, Indices

# meshio lists the corners of a wedge's triangles the other way round than its own VTK files do.
_VTK_WEDGE = [0, 2, 1, 3, 5, 4]


def read_mesh(path: Path) -> Mesh:
    """The mesh of a file."""
    if path.name.lower().endswith((".xml", ".xml.gz")):
        return read_xml_mesh(path)
    import meshio

    # When no reader takes a file, meshio prints its reasons and exits the process.
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        try:
            read = meshio.read(path)
        except SystemExit as error:
            raise InputError(
                f"Cannot read the mesh {path}: it is not in the format that its suffix stands for. Save it as .vtu."
            ) from error
    blocks = vtk_blocks([(block.type, block.data) for block in read.cells], read.points, path)
    return _with_repeats_as_ghosts(Mesh.of_blocks(read.points, blocks))


def vtk_blocks(cells: list[tuple[str, Indices]], points: Array, path: Path) -> list[tuple[int, Indices]]:
    """VTK's kinds and nodes for blocks of cells with meshio's names, such as "quad9", and its order of corners."""
    blocks = []
    for name, nodes in (block for block in cells if len(block[1])):
        is_linear_wedge = name == "wedge" and nodes.shape[1] == len(_VTK_WEDGE)
        ordered = nodes[:, _VTK_WEDGE] if is_linear_wedge else nodes
        blocks.append(as_vtk_block(name.rstrip(string.digits), ordered, points, path))
    return blocks


def _with_repeats_as_ghosts(mesh: Mesh) -> Mesh:
    """Gmsh's format 2.2 lists a cell once for each physical group that it is in. It must count once."""
    ghosts = np.full(len(mesh.kinds), DUPLICATE_CELL, np.uint8)
    for block in mesh.blocks(np.arange(len(mesh.kinds))):
        ghosts[block.numbers[np.unique(block.nodes, axis=0, return_index=True)[1]]] = 0
    return replace(mesh, ghosts=ghosts) if ghosts.any() else mesh
