"""VTK's formats, through PyVista."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyvista as pv
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkCommonCore import VTK_DOUBLE, VTK_FLOAT, vtkOutputWindow, vtkStringOutputWindow
from vtkmodules.vtkFiltersCore import vtkAppendFilter

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces.formats.markup import named_file, parse
from lightning_dlrom.spaces.formats.steps import Step, Stored, by_step
from lightning_dlrom.spaces.mesh import Mesh
from lightning_dlrom.spaces.space import Array


def read_mesh(path: Path) -> Mesh:
    """The mesh of a file, or of the first step of a .pvd."""
    return Mesh.of_grid(_read_grid(_files(path)[0][1]))


def read_steps(path: Path) -> Iterator[Step]:
    """One step, or those that a .pvd lists."""
    for time, files in _files(path):
        grid = _read_grid(files)
        mesh, arrays = Mesh.of_grid(grid), []
        for in_cells, data in ((False, grid.GetPointData()), (True, grid.GetCellData())):
            for array in map(data.GetArray, range(data.GetNumberOfArrays())):
                # Arrays of text come as None, and VTK's own bookkeeping is named "vtk…".
                if array is not None and not (name := array.GetName() or "").startswith("vtk"):
                    is_whole = array.GetDataType() not in (VTK_FLOAT, VTK_DOUBLE)
                    arrays.append(Stored(name, in_cells, partial(_load, mesh, array), is_whole))
        yield Step(str(files[0]), time, arrays)


def write_grid(path: Path, grid: Any) -> None:
    """Write a .vtu file."""
    with _complaints() as window:
        grid.save(path)
    if window.GetOutput():
        raise OSError("VTK could not write it")


def _load(mesh: Mesh, array: Any) -> tuple[Mesh, Array]:
    return mesh, vtk_to_numpy(array)


def _files(path: Path) -> list[tuple[float | None, list[Path]]]:
    """The time of each step, and the files that hold its parts."""
    if path.suffix.lower() != ".pvd":
        return [(None, [path])]
    # PyVista would sort the steps by time, and merge those of one time. Tables follow the order of writing.
    steps = by_step(
        (float(entry.get("timestep", 0)), entry.get("part"), named_file(path, entry.get("file")))
        for entry in parse(path).iter("DataSet")
    )
    if not steps:
        raise InputError(f"{path} lists no steps. Check that the solver wrote any.")
    return steps


@contextmanager
def _complaints() -> Iterator[Any]:
    """VTK raises nothing: it prints, and returns what it has got so far. This window takes what it would print."""
    usual, window = vtkOutputWindow.GetInstance(), vtkStringOutputWindow()
    vtkOutputWindow.SetInstance(window)
    try:
        with pv.vtk_verbosity("off"):
            yield window
    finally:
        vtkOutputWindow.SetInstance(usual)


def _read_grid(files: list[Path]) -> Any:
    """One `vtkUnstructuredGrid` with all pieces of some files, end to end."""
    pieces = [piece for path in files for piece in _read_pieces(path) if piece.GetNumberOfCells()]
    if not pieces:
        raise InputError(f"{files[0]} holds no cells. If it was cut short, write it again.")
    if len(pieces) == 1 and pieces[0].IsA("vtkUnstructuredGrid"):
        return pieces[0]
    # Boundary patches, which OpenFOAM writes beside the domain, lack some of its arrays.
    dimensions = [piece.GetMaxSpatialDimension() for piece in pieces]
    joined = vtkAppendFilter()
    for number in np.flatnonzero(np.equal(dimensions, max(dimensions))):
        joined.AddInputData(pieces[number])
    joined.Update()
    return joined.GetOutput()


def _guard_end_of_text(reader: Any, file: BinaryIO) -> None:
    """Where legacy text ends within an array, VTK silently leaves the rest unset. If a word follows, it complains."""
    header = [file.readline() for _ in range(3)]
    if header[2].strip().upper() == b"ASCII":
        reader.SetInputString(b"".join([*header, file.read(), b"\nFIELD empty 0\n"]))
        reader.ReadFromInputStringOn()


def _read_pieces(path: Path) -> list[Any]:
    with _complaints() as window:
        reader = pv.get_reader(path).reader
        # Opening it in Python also lets the cache see that a solver reads this file.
        with path.open("rb") as file:
            if path.suffix.lower() == ".vtk":
                _guard_end_of_text(reader, file)
        reader.Update()
    if window.GetOutput():
        # The first line says where in VTK's source it complained, and the second starts with the object's address.
        cause = window.GetOutput().split("\n")[1].split("): ", 1)[-1].rstrip(". ")
        raise InputError(f"Cannot read {path}: it is damaged or incomplete ({cause}). Copy or write it again.")
    data = reader.GetOutputDataObject(0)
    return list(pv.wrap(data).recursive_iterator(skip_none=True)) if data.IsA("vtkMultiBlockDataSet") else [data]
