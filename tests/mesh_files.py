"""Small meshes, and files that hold them."""

from pathlib import Path

import numpy as np
import pyvista as pv

from lightning_dlrom.data.readers.meshes import read_mesh_file

SOLVERS = Path(__file__).parent / "fixtures" / "solvers"
MU = np.random.default_rng(0).uniform(size=(24, 2))


def read(path, key=None, like=None):
    return read_mesh_file(Path(path), key, str(path), like)


def quads(cells=4):
    """Points and quadrilaterals of the unit square, with x running fastest."""
    grid = pv.ImageData(dimensions=(cells + 1, cells + 1, 1), spacing=(1 / cells,) * 3).cast_to_unstructured_grid()
    return np.array(grid.points, float), grid.cell_connectivity.reshape(-1, 4)[:, [0, 1, 3, 2]]


def grid_of(points, cells, kind=pv.CellType.QUAD, **at_points):
    grid = pv.UnstructuredGrid(np.c_[np.full(len(cells), cells.shape[1]), cells].ravel(), [kind] * len(cells), points)
    grid.point_data.update(at_points)
    return grid


def smooth(points, mu=MU):
    """A row of values for each row of parameters."""
    return 1 + np.sin(3 * mu[:, :1] * points[:, 0] + mu[:, 1:] * points[:, 1])


def write_pvd(path, grids, times=None):
    entries = []
    for number, grid in enumerate(grids):
        name = f"{Path(path).stem}_{number}.vtu"
        grid.save(name)
        entries.append(f'<DataSet timestep="{number if times is None else times[number]}" file="{name}"/>')
    Path(path).write_text(f'<VTKFile type="Collection"><Collection>{"".join(entries)}</Collection></VTKFile>')
    return str(path)
