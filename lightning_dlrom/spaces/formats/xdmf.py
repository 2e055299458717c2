"""XDMF, as DOLFINx, FEniCS and meshio write it.

VTK's reader ends the process on DOLFINx's files, and meshio's sees only one function and the first step's mesh. So
lxml follows the references and h5py reads the arrays.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces.formats.fenics import nodal_values
from lightning_dlrom.spaces.formats.markup import named_file, parse
from lightning_dlrom.spaces.formats.others import vtk_blocks
from lightning_dlrom.spaces.formats.steps import Step, Stored, by_step
from lightning_dlrom.spaces.mesh import Mesh
from lightning_dlrom.spaces.space import Array
from lightning_dlrom.storage.hdf5 import opened_to_read

# How the names of topologies begin, as in "Triangle_6" or "Tri_6": the shape, and its number of corners.
_SHAPES = {
    "polyvertex": ("vertex", 1),
    "polyline": ("line", 2),
    "edge": ("line", 2),
    "tri": ("triangle", 3),
    "quad": ("quad", 4),
    "polygon": ("polygon", 3),
    "tet": ("tetra", 4),
    "pyramid": ("pyramid", 5),
    "wedge": ("wedge", 6),
    "hex": ("hexahedron", 8),
}
# Each function of a step may have its own copy of the mesh. So many are kept for the next step.
KEPT_MESHES = 8


def read_mesh(path: Path) -> Mesh:
    """The first mesh of the highest dimension. Others hold the facets that are marked."""
    with _File(path) as file:
        outside_series = [grid for grid in file.grids if not _is_in_series(grid)]
        return max(map(file.mesh, outside_series + file.grids[:1]), key=lambda mesh: mesh.dimension)


def read_steps(path: Path) -> Iterator[Step]:
    """The arrays of all grids, gathered by time. Beside a series, other grids hold markers, and come last."""
    with _File(path) as file:
        has_series = any(map(_is_in_series, file.grids))
        entries = []
        for grid in sorted(file.grids, key=_is_in_series, reverse=True):
            for attribute in grid.iterfind("Attribute"):
                name, is_marker = attribute.get("Name", ""), has_series and not _is_in_series(grid)
                if (in_cells := _is_in_cells(attribute)) is not None:
                    stored = Stored(name, in_cells, partial(file.values, grid, attribute), is_marker)
                    entries.append((file.time(grid), (name, in_cells), stored))
        for number, (time, arrays) in enumerate(by_step(entries)):
            yield Step(f"step {number} of {path}" if has_series else str(path), time, arrays)


def _is_in_series(grid: Any) -> bool:
    return grid.getparent().get("CollectionType", "").lower() == "temporal"


def _is_function(attribute: Any) -> bool:
    return attribute.get("ItemType") == "FiniteElementFunction"


def _is_in_cells(attribute: Any) -> bool | None:
    """None for values on faces, on edges or for the whole grid."""
    if _is_function(attribute):
        return attribute.get("ElementDegree") == "0"
    return {"node": False, "cell": True}.get(attribute.get("Center", "Node").lower())


class _File(ExitStack):
    """An XDMF file, and the HDF5 files that it has opened."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path, self.root = path, parse(path)
        self.grids = [grid for grid in self.root.iter("Grid") if grid.get("GridType", "Uniform").lower() == "uniform"]
        if not self.grids:
            raise InputError(f"{path} holds no grid. Check that the solver wrote any.")
        if any(grid.getparent().tag == "Grid" and not _is_in_series(grid) for grid in self.grids):
            raise InputError(f"{path} holds its mesh in several blocks. Merge them, or save it as .pvd or .vtm.")
        # All steps of a series usually point to the same elements and datasets.
        self._found = lru_cache(None)(self.root.xpath)
        self._hdf5 = lru_cache(None)(self._open)
        self._mesh = lru_cache(KEPT_MESHES)(self._read_mesh)
        self._times = lru_cache(None)(self._listed_times)

    def mesh(self, grid: Any) -> Mesh:
        """The mesh of a grid."""
        return self._mesh(self._part(grid, "Topology"), self._part(grid, "Geometry"))

    def time(self, grid: Any) -> float | None:
        """The time of a grid, which it states itself or its series lists."""
        if (own := grid.find("Time")) is not None and "Value" in own.attrib:
            return float(own.get("Value"))
        return self._times(grid.getparent()).get(grid)

    def values(self, grid: Any, attribute: Any) -> tuple[Mesh, Array]:
        """The mesh and the values of an attribute."""
        arrays = [self._array(item) for item in attribute.iterfind("DataItem")]
        if _is_function(attribute):
            return nodal_values(self.mesh(grid), dict(attribute.attrib), arrays[0], arrays[1], self.path)
        return self.mesh(grid), arrays[0]

    def _listed_times(self, series: Any) -> dict[Any, float]:
        listed = series.find("Time[@TimeType='List']/DataItem")
        return {} if listed is None else dict(zip(series.iterfind("Grid"), self._array(listed).flat, strict=False))

    def _part(self, grid: Any, tag: str) -> Any:
        """A grid's own topology or geometry, or the one that it includes, or else the file's first."""
        if (own := grid.find(tag)) is not None:
            return self._referred(own)
        for include in grid.iterfind("{*}include"):
            if include.get("href"):
                raise InputError(f"{self.path} includes {include.get('href')}. Write the mesh into the same file.")
            for found in self._found(include.get("xpointer").strip().removeprefix("xpointer(")[:-1]):
                if found.tag == tag:
                    return self._referred(found)
        return self._found(f"//{tag}")[0]

    def _referred(self, element: Any) -> Any:
        reference = element.get("Reference")
        return element if reference is None else self._found(element.text if reference == "XML" else reference)[0]

    def _read_mesh(self, topology: Any, geometry: Any) -> Mesh:
        name = (topology.get("TopologyType") or topology.get("Type")).lower()
        shape = next((shape for start, shape in _SHAPES.items() if name.startswith(start)), None)
        if shape is None and name != "mixed":
            raise InputError(f"{self.path} has a {name} topology, which is not read. Give its arrays as FILE.h5:KEY.")
        columns = [self._array(item) for item in geometry.iterfind("DataItem")]
        width = len((geometry.get("GeometryType") or geometry.get("Type") or "XYZ").replace("_", ""))
        points = np.stack([column.ravel() for column in columns], axis=1).reshape(-1, width)
        nodes = self._array(topology.find("DataItem")).astype(np.int64)
        if shape is None:
            from meshio.xdmf.common import translate_mixed_cells

            blocks = [(block.type, block.data) for block in translate_mixed_cells(nodes.ravel())]
            return Mesh.of_blocks(points, vtk_blocks(blocks, points, self.path))
        stated = topology.get("NodesPerElement") or re.sub(r"\D", "", name)
        count = nodes.shape[1] if nodes.ndim == 2 and nodes.shape[1] > 1 else int(stated or shape[1])
        nodes = nodes.reshape(-1, count) - int(topology.get("BaseOffset", 0))
        return Mesh.of_blocks(points, vtk_blocks([(shape[0], nodes)], points, self.path))

    def _array(self, item: Any) -> Any:
        item = self._referred(item)
        if (kind := item.get("ItemType", "Uniform")).lower() != "uniform":
            raise InputError(f"{self.path} holds {kind} data, which is not read. Give its arrays as FILE.h5:KEY.")
        shape, text = [int(length) for length in item.get("Dimensions").split()], item.text.strip()
        storage = item.get("Format", "XML")
        if storage == "XML":
            return np.array(text.split(), np.float64).reshape(shape)
        if storage == "HDF":
            name, _, dataset = text.rpartition(":/") if ":/" in text else text.rpartition(":")
            return self._hdf5(name)[dataset][()].reshape(shape)
        order = ">" if item.get("Endian") == "Big" else "<"
        letter = (item.get("NumberType") or item.get("DataType") or "Float")[0].lower()
        dtype = f"{order}{letter}{item.get('Precision', 4)}"
        values = np.fromfile(named_file(self.path, text), dtype, np.prod(shape), offset=int(item.get("Seek", 0)))
        return values.reshape(shape)

    def _open(self, name: str) -> Any:
        return self.enter_context(opened_to_read(named_file(self.path, name)))
