"""Exodus II, through netCDF4. meshio reads only its first step, and few of the names that meshers give to cells."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np

from lightning_dlrom.spaces.elements import as_vtk_block
from lightning_dlrom.spaces.formats.steps import Step, Stored
from lightning_dlrom.spaces.mesh import Mesh
from lightning_dlrom.spaces.space import Array

# By the first three letters of an element type, which is all that the format's own library reads.
_SHAPES = {
    **dict.fromkeys(("sph", "cir"), "vertex"),
    **dict.fromkeys(("bar", "bea", "tru", "edg"), "line"),
    "tri": "triangle",
    "qua": "quad",
    "tet": "tetra",
    "pyr": "pyramid",
    "wed": "wedge",
    "hex": "hexahedron",
}
# A "shell" has the shape that its number of nodes shows.
_SHELLS = {2: "line", 3: "triangle", 6: "triangle"}


def read_mesh(path: Path) -> Mesh:
    """The mesh, with its blocks end to end."""
    with _open(path) as file:
        return _mesh(file, path)


def read_steps(path: Path) -> Iterator[Step]:
    """The nodal variables at each time, and the element variables that all blocks have."""
    with _open(path) as file:
        mesh, variables = _mesh(file, path), file.variables
        places = {(name, False): [f"vals_nod_var{i}"] for i, name in _names(file, "name_nod_var")}
        for i, name in _names(file, "name_elem_var"):
            places[name, True] = [f"vals_elem_var{i}eb{block}" for block in _blocks(file)]
        whole = {key: parts for key, parts in places.items() if all(part in variables for part in parts)}

        def load(parts: list[str], step: int) -> tuple[Mesh, Array]:
            return mesh, np.concatenate([variables[part][step] for part in parts])

        for step, time in enumerate(variables["time_whole"][:] if "time_whole" in variables else []):
            arrays = [Stored(*key, partial(load, parts, step)) for key, parts in whole.items()]
            yield Step(f"step {step} of {path}", float(time), arrays)


def _open(path: Path) -> Any:
    # An absolute path cannot be taken for a URL.
    file = netCDF4.Dataset(path.absolute())
    file.set_auto_mask(False)
    file.set_auto_chartostring(False)
    return file


def _blocks(file: Any) -> list[int]:
    return sorted(int(found[1]) for name in file.variables if (found := re.fullmatch(r"connect(\d+)", name)))


def _names(file: Any, variable: str) -> Iterator[tuple[int, str]]:
    """Each name in a table of characters, with its number from 1."""
    rows = file[variable][:] if variable in file.variables else []
    return enumerate((row.tobytes().partition(b"\0")[0].decode().strip() for row in rows), start=1)


def _mesh(file: Any, path: Path) -> Mesh:
    axes = [file[name][:] for name in ("coordx", "coordy", "coordz") if name in file.variables]
    points = np.transpose(axes or file["coord"][:]).astype(np.float64)
    blocks = []
    for cells in (file[f"connect{block}"] for block in _blocks(file)):
        start = cells.elem_type[:3].lower()
        shape = _SHELLS.get(cells.shape[1], "quad") if start == "she" else _SHAPES.get(start, cells.elem_type)
        blocks.append(as_vtk_block(shape, cells[:] - 1, points, path))
    return Mesh.of_blocks(points, blocks)
